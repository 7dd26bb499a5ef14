# ruff: noqa: F403
from ..core import ConvAlgo
from . import conv, core, functional, modules, ops, pool, tables, utils
from . import hash as hash  # not in `__all__`, where it would hide the built-in
from .conv import *
from .core import *
from .modules import *
from .pool import *
from .tables import *

__all__ = ["ConvAlgo", "conv", "core", "functional", "modules", "ops", "pool", "tables", "utils"]
__all__ += conv.__all__
__all__ += core.__all__
__all__ += modules.__all__
__all__ += pool.__all__
__all__ += tables.__all__
