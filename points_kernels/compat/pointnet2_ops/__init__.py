"""pointnet2_ops 3.0, the library of Pointnet2_PyTorch."""

from .._aliases import bind_aliases
from . import _ext, pointnet2_modules, pointnet2_utils

__version__ = "3.0.0"

__all__ = ["_ext", "pointnet2_modules", "pointnet2_utils"]

bind_aliases("pointnet2_ops")
