"""Sparse voxel tensors, and convolution over them."""

from ._conv import conv3d, conv_transpose3d
from ._conv_modules import Conv3d, ConvTranspose3d
from ._rowwise import BatchNorm, ReLU
from ._tensor import SparseTensor, cat

__all__ = [
    "BatchNorm",
    "Conv3d",
    "ConvTranspose3d",
    "ReLU",
    "SparseTensor",
    "cat",
    "conv3d",
    "conv_transpose3d",
]
