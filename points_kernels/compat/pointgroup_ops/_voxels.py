"""Voxels, and the map from them to their points. A row of the map is a count, and then that many points."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INTEGERS
from ...ops.gather import take_rows
from ...ops.scatter import scatter
from ...ops.voxelize import voxelize
from .._common.runs import places_in_runs

_LAST, _SUM, MEAN = 2, 3, 4  # modes 0 and 1 keep a voxel's first point


def voxelization_idx(coords: Tensor, batchsize: int, mode: int = MEAN) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct rows of `coords` in order of first appearance, each point's voxel, and the map."""
    check = Checker("voxelization_idx")
    check.tensor("coords", coords, INTEGERS, ("N", 4), ("N", 3))
    if check.integer("mode", mode, 0) > MEAN:
        raise check.error(f"mode must be from 0 to {MEAN}, got {mode}")
    clouds = coords[:, 0] if coords.shape[1] == 4 else coords.new_zeros(len(coords))
    clouds, rows = clouds.sort(stable=True)
    voxels = voxelize(coords[rows, -3:], 1, batch=clouds.long())
    firsts, order = rows[voxels.first].sort()
    voxel_of = torch.empty_like(rows).scatter_(0, rows, order.argsort()[voxels.inverse])

    counts, (owners, members) = voxels.counts[order], voxel_of.sort(stable=True)
    if mode < _SUM:
        chosen = members[counts.cumsum(0) - 1] if mode == _LAST else firsts
        return coords[firsts], voxel_of.int(), torch.stack([torch.ones_like(chosen), chosen], 1).int()
    table = coords.new_zeros(len(counts), 1 + int(counts.max()) if len(counts) else 2, dtype=torch.int32)
    table[:, 0] = counts
    table[owners, 1 + places_in_runs(owners)] = members.int()
    return coords[firsts], voxel_of.int(), table


def _pairs(check: Checker, table: Tensor, voxels: int | str) -> tuple[Tensor, Tensor]:
    """The voxel and the point of each entry of the map."""
    check.tensor("map_rule", table, INTEGERS, (voxels, "1 + K"))
    owners, slots = (torch.arange(table.shape[1] - 1, device=table.device) < table[:, :1]).nonzero().unbind(1)
    return owners, table[owners, slots + 1].long()


def voxelization(feats: Tensor, map_rule: Tensor, mode: int = MEAN) -> Tensor:
    """`[M, C]`: the mean of each voxel's points in mode 4, and otherwise their sum."""
    check = Checker("voxelization")
    check.tensor("feats", feats, FLOATS, ("N", "C"))
    owners, points = _pairs(check, map_rule, "M")
    members = take_rows(feats, points, check.op)
    return scatter(members, owners, len(map_rule), "mean" if mode == MEAN else "sum")


def point_recover(feats: Tensor, map_rule: Tensor, points: int) -> Tensor:
    """`[points, C]`: each point gets its voxel's features, or zeros if the map does not list it."""
    check = Checker("point_recover")
    owners, members = _pairs(check, map_rule, len(check.tensor("feats", feats, FLOATS, ("M", "C"))))
    return scatter(take_rows(feats, owners, check.op), members, points, "sum")
