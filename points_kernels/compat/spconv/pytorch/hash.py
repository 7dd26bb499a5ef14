"""Some programs import this, and use it only for options that are off."""

from ..._common.left_out import left_out

HashTable = left_out("spconv.pytorch.hash.HashTable", "sort the keys, and use torch.searchsorted")
