"""Hashing, and moving features between points and voxels."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES, POSITIONS, acc_dtype
from ...ops.grid import trilinear_weights
from ...ops.interpolate import three_interpolate
from ...ops.scatter import scatter

_FNV_BASIS = 14695981039346656037 - 2**64  # as int64, whose products wrap like uint64's
_FNV_PRIME = 1099511628211


def hash_sites(coords: Tensor, offsets: Tensor | None, *, batch_first: bool) -> Tensor:
    """64-bit FNV-1a over the columns: `[N]`, or `[K, N]` with each offset added."""
    check = Checker("sphash")
    columns = list(check.indices("coords", coords, ("N", 4)).T)
    if offsets is not None:
        for axis, offset in enumerate(check.indices("offsets", offsets, ("K", 3)).T, start=batch_first):
            columns[axis] = columns[axis] + offset[:, None]
    hashes = torch.full_like(columns[0], _FNV_BASIS)
    for column in columns:
        hashes = (hashes ^ (column & 0xFFFFFFFF)) * _FNV_PRIME
    return hashes


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """The first position of each query among the `[N]` references, or -1."""
    check = Checker("sphashquery")
    keys, rows = check.indices("references", references, ("N",)).sort(stable=True)
    queries = check.indices("queries", queries, getattr(queries, "shape", ())).contiguous()
    if not len(keys):
        return torch.full_like(queries, -1)
    ranks = torch.searchsorted(keys, queries).clamp_(max=len(keys) - 1)
    return rows[ranks].where(keys[ranks] == queries, -1)


def spcount(idx: Tensor, num: int) -> Tensor:
    """int32 `[num]`: how often each index occurs. Negatives are skipped."""
    check = Checker("spcount")
    slots = check.indices("idx", idx, ("N",)).clamp(min=-1) + 1
    counts = slots.new_zeros(check.integer("num", num, 0) + 1, dtype=torch.int32)
    return counts.index_add_(0, slots, torch.ones_like(slots, dtype=torch.int32))[1:]


def spvoxelize(feats: Tensor, idx: Tensor, counts: Tensor) -> Tensor:
    """`[V, C]`: the sum of each voxel's rows, divided by its count. Negative indices are skipped."""
    check = Checker("spvoxelize")
    check.tensor("feats", feats, FLOATS, ("N", "C"))
    idx = check.tensor("idx", idx, POSITIONS, feats.shape[:1]).long().clamp(min=-1)
    counts = check.tensor("counts", counts, INDICES, ("V",))[:, None]
    sums = scatter(feats.to(acc_dtype(feats.dtype)), idx, counts.shape[0], "sum")  # a half sum could overflow
    return (sums / counts.clamp(min=1)).masked_fill(counts == 0, 0).to(feats.dtype)


def spdevoxelize(feats: Tensor, idx: Tensor, weights: Tensor) -> Tensor:
    """`[N, C]`: the weighted sum of each point's `[N, 8]` voxels. Only `feats` get a gradient."""
    idx = Checker("spdevoxelize").tensor("idx", idx, POSITIONS, ("N", "K")).long()
    return three_interpolate(feats, idx, weights.detach())


def corner_weights(coords: Tensor, idx_query: Tensor, scale: float, *, corner_dim: int) -> Tensor:
    """The weights of each point's 8 corners, z fastest, renormalised over those present."""
    check = Checker("calc_ti_weights")
    points = check.tensor("coords", coords, POSITIONS, ("N", 3), ("N", 4))[:, :3].detach()
    rows = points.shape[0]
    idx_query = check.indices("idx_query", idx_query, (rows, 8) if corner_dim else (8, rows))
    weights = trilinear_weights(points.to(acc_dtype(points.dtype)) / check.lengths("scale", scale)[0])
    weights = weights.movedim(1, corner_dim).masked_fill(idx_query == -1, 0)
    return (weights / (weights.sum(corner_dim, keepdim=True) + 1e-8)).contiguous()
