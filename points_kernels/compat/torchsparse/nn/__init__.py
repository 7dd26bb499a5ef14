from ..._install import alias_submodules
from ..._torchsparse import layers as _shared
from ..._torchsparse.layers import *  # noqa: F403
from . import functional, utils
from ._conv import Conv3d

__all__ = ["Conv3d", "functional", "utils"]
__all__ += _shared.__all__

alias_submodules(__name__, _shared.SUBMODULES)
