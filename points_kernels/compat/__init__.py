"""Other libraries' names and conventions over the native ops, for their model files and checkpoints."""

from . import spconv, torch_points_kernels, torchsparse, torchsparse_legacy
from ._install import install
from ._weights import weight_from_minkowski, weight_from_spconv, weight_from_torchsparse

__all__ = [
    "install",
    "spconv",
    "torch_points_kernels",
    "torchsparse",
    "torchsparse_legacy",
    "weight_from_minkowski",
    "weight_from_spconv",
    "weight_from_torchsparse",
]
