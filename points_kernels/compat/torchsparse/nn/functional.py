from torch import Tensor

from ..._install import alias_submodules
from ..._torchsparse import functional as _shared
from ..._torchsparse.functional import *  # noqa: F403
from ..._torchsparse.points import corner_weights, hash_sites
from . import _config
from ._config import *  # noqa: F403
from ._conv import conv3d, spdownsample

__all__ = ["calc_ti_weights", "conv3d", "spdownsample", "sphash"]
__all__ += _shared.__all__
__all__ += _config.__all__


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """A 64-bit hash of each site: `[N]`, or `[K, N]` with each of the `[K, 3]` offsets added."""
    return hash_sites(coords, offsets, batch_first=True)


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """Trilinear weights `[N, 8]` of the corners that `idx_query`, also `[N, 8]`, has found."""
    return corner_weights(coords, idx_query, scale, corner_dim=1)


alias_submodules(__name__, f"{_shared.SUBMODULES} conv_config conv_mode conv.conv_config conv.conv_mode")
