from torch import Tensor

from ..._torchsparse.functional import global_avg_pool, global_max_pool, leaky_relu, relu, silu, spcrop
from ..._torchsparse.points import corner_weights, hash_sites, spcount, spdevoxelize, sphashquery, spvoxelize
from ._conv import conv3d, spdownsample

__all__ = [
    "calc_ti_weights",
    "conv3d",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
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
    """A 60-bit hash of each site: `[N]`, or `[K, N]` with each of the `[K, 3]` offsets added.

    Example:
        >>> import torch
        >>> sphash(torch.tensor([[1, 2, 3, 0]]))
        tensor([1043245732202901914])
    """
    hashes = hash_sites(coords, offsets, batch_first=False)
    return (hashes >> 60 & 0xF) ^ (hashes & 2**60 - 1)


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """Trilinear weights `[8, N]` of the corners that `idx_query`, also `[8, N]`, has found."""
    return corner_weights(coords, idx_query, scale, corner_dim=0)
