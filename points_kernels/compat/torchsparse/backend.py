"""The one compiled class that downstream code uses directly."""

import math

import torch
from torch import Tensor

from ..._core.checks import Checker
from .._torchsparse.nn_utils import get_kernel_offsets
from .._torchsparse.points import hash_sites, sphashquery

__all__ = ["GPUHashTable"]


class GPUHashTable:
    """Finds rows by their (x, y, z, batch) coordinates, on any device. It needs no scratch tensors."""

    def __init__(self, keys: Tensor, vals: Tensor) -> None:
        self._hashes: Tensor | None = None

    def insert_coords(self, coords: Tensor) -> None:
        if self._hashes is not None:
            raise NotImplementedError("GPUHashTable: insert_coords can be called only once")
        self._hashes = hash_sites(coords, None, batch_first=False)

    def lookup_coords(self, coords: Tensor, kernel_size: Tensor, stride: Tensor, volume: int) -> Tensor:
        """int32 `[N, K]`: one more than the row at `coords * stride + offset`, or 0."""
        check = Checker("GPUHashTable.lookup_coords")
        if self._hashes is None:
            raise check.error("the table is empty; call insert_coords on this object first")
        size = check.integers("kernel_size", kernel_size, 1)
        if volume != math.prod(size):
            raise check.error(f"volume must be that of kernel_size, {math.prod(size)}, got {volume}")
        coords = check.indices("coords", coords, ("N", 4))
        coords = coords * coords.new_tensor((*check.integers("stride", stride, 1), 1))
        queries = hash_sites(coords, get_kernel_offsets(size, device=coords.device), batch_first=False)
        return sphashquery(queries.T, self._hashes).to(torch.int32) + 1
