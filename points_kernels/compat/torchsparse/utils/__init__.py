from ..._install import alias_submodules
from ..._torchsparse import utils as _shared
from ..._torchsparse.utils import *  # noqa: F403
from . import tensor_cache
from ._dense import to_dense

__all__ = ["tensor_cache", "to_dense"]
__all__ += _shared.__all__

alias_submodules(__name__, f"{_shared.SUBMODULES} to_dense")
