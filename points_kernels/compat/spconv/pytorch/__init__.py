from ..core import ConvAlgo
from . import conv, core, modules, pool
from .conv import *  # noqa: F403
from .core import SparseConvTensor
from .modules import Identity, SparseModule, SparseSequential, ToDense
from .pool import SparseMaxPool2d, SparseMaxPool3d

__all__ = [
    "ConvAlgo",
    "Identity",
    "SparseConvTensor",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "ToDense",
    "conv",
    "core",
    "modules",
    "pool",
]
__all__ += conv.__all__
