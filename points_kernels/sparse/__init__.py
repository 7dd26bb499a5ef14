"""Sparse voxel tensors, and the layers that work on them."""

from .._core import moved as _moved
from ._conv import conv3d, conv_transpose3d
from ._conv_modules import Conv3d, ConvTranspose3d
from ._convert import devoxelize, to_dense
from ._fusion import Sequential
from ._norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm
from ._pool import AvgPool3d, MaxPool3d, global_pool
from ._rowwise import ELU, GELU, Dropout, LeakyReLU, Linear, ReLU, Sigmoid, SiLU, Tanh
from ._sets import collate, prune, union
from ._tensor import SparseTensor, cat

__all__ = [
    "ELU",
    "GELU",
    "AvgPool3d",
    "BatchNorm",
    "Conv3d",
    "ConvTranspose3d",
    "Dropout",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool3d",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SparseTensor",
    "Tanh",
    "cat",
    "collate",
    "conv3d",
    "conv_transpose3d",
    "devoxelize",
    "global_pool",
    "prune",
    "to_dense",
    "union",
]

_moved.keep_old_paths(__name__)
