# ruff: noqa: F403
from ..core import ConvAlgo
from . import conv, core, functional, hash, modules, ops, pool, tables, utils
from .conv import *
from .core import *
from .modules import *
from .pool import *
from .tables import *

__all__ = ["ConvAlgo", "conv", "core", "functional", "hash", "modules", "ops", "pool", "tables", "utils"]
__all__ += conv.__all__
__all__ += core.__all__
__all__ += modules.__all__
__all__ += pool.__all__
__all__ += tables.__all__
