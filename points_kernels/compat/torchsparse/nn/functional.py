from torch import Tensor

from ..._torchsparse.functional import global_avg_pool, global_max_pool, leaky_relu, relu, silu, spcrop
from ..._torchsparse.points import corner_weights, hash_sites, spcount, spdevoxelize, sphashquery, spvoxelize
from ._config import (
    ConvMode,
    Dataflow,
    clear_global_conv_config,
    get_conv_mode,
    get_default_conv_config,
    get_downsample_mode,
    get_global_conv_config,
    get_kmap_mode,
    set_conv_mode,
    set_downsample_mode,
    set_global_conv_config,
    set_kmap_mode,
)
from ._conv import conv3d, spdownsample

__all__ = [
    "ConvMode",
    "Dataflow",
    "calc_ti_weights",
    "clear_global_conv_config",
    "conv3d",
    "get_conv_mode",
    "get_default_conv_config",
    "get_downsample_mode",
    "get_global_conv_config",
    "get_kmap_mode",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "set_conv_mode",
    "set_downsample_mode",
    "set_global_conv_config",
    "set_kmap_mode",
    "silu",
    "spcount",
    "spcrop",
    "spdevoxelize",
    "spdownsample",
    "sphash",
    "sphashquery",
    "spvoxelize",
]


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """A 64-bit hash of each site: `[N]`, or `[K, N]` with each of the `[K, 3]` offsets added."""
    return hash_sites(coords, offsets, batch_first=True)


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """Trilinear weights `[N, 8]` of the corners that `idx_query`, also `[N, 8]`, has found."""
    return corner_weights(coords, idx_query, scale, corner_dim=1)
