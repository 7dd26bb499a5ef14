"""Reference networks."""

from ._pointnet2 import PointNet2Segmenter
from ._sparse_unet import SparseUNet

__all__ = ["PointNet2Segmenter", "SparseUNet"]
