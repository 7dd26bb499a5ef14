from .._install import alias_submodules
from .._torchsparse import utils as _shared
from .._torchsparse.utils import *  # noqa: F403

__all__ = _shared.__all__

alias_submodules(__name__, _shared.SUBMODULES)
