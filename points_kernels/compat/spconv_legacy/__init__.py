"""spconv 1.2: the layers are at the top level, and weights are `[*kernel_size, Cin, Cout]`."""
# ruff: noqa: F403

from .._common.spconv.core import scatter_nd
from . import conv, functional, identity, modules, ops, pool, tables, utils
from ._tensor import SparseConvTensor
from .conv import *
from .modules import *
from .ops import ConvAlgo
from .pool import *
from .tables import *

__version__ = "1.2.1"

__all__ = ["ConvAlgo", "SparseConvTensor", "functional", "identity", "ops", "scatter_nd", "utils"]
__all__ += conv.__all__
__all__ += modules.__all__
__all__ += pool.__all__
__all__ += tables.__all__
