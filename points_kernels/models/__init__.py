"""Reference networks."""

from ._sparse_unet import SparseUNet

__all__ = ["SparseUNet"]
