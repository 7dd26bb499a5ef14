"""Voxelisation, with a limit on each voxel's points or without."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES
from ...ops.gather import take_rows
from ...ops.scatter import scatter
from ...topology.sites import Sites
from .._common.voxel_grid import VoxelGrid

__all__ = [
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize_forward",
    "hard_voxelize_forward",
]

_REDUCTIONS = ("sum", "mean", "max")


def _grid(check: Checker, points: Tensor, voxel_size: Tensor, coors_range: Tensor, ndim: int) -> VoxelGrid:
    grid = VoxelGrid.checked(check, voxel_size=voxel_size.tolist(), coors_range=coors_range.tolist())
    if len(grid.size) != ndim:
        raise check.error(f"voxel_size must be {ndim} numbers, got {grid.size}")
    if check.tensor("points", points, FLOATS, ("N", "C")).shape[1] < ndim:
        raise check.error(f"points must have at least {ndim} columns, got {points.shape[1]}")
    return grid


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    """Each point's (z, y, x), which are all -1 outside the grid."""
    check = Checker("dynamic_voxelize_forward")
    cells = _grid(check, points, voxel_size, coors_range, NDim).cells(points)[:, :NDim]
    check.tensor("coors", coors, INDICES, cells.shape)
    coors.copy_(cells.masked_fill(cells.isnan().any(1, keepdim=True), -1).flip(1))


@torch.no_grad()
def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    """Fills the first `voxel_num` rows. The earliest voxels and points are kept, `deterministic` or not."""
    check = Checker("hard_voxelize_forward")
    grid = _grid(check, points, voxel_size, coors_range, NDim)
    outs = (
        check.tensor("voxels", voxels, FLOATS, (max_voxels, max_points, points.shape[1])),
        check.tensor("coors", coors, INDICES, (max_voxels, NDim)),
        check.tensor("num_points_per_voxel", num_points_per_voxel, INDICES, (max_voxels,)),
    )
    results = grid.voxels(points, grid.cells(points), max_points, max_voxels)
    for out, result in zip(outs, results, strict=True):
        out[: len(result)] = result
    voxel_num.fill_(len(results[0]))


@torch.no_grad()
def dynamic_point_to_voxel_forward(feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    """The sorted voxels' features and coordinates, each point's voxel, and each voxel's number of points.

    A point with a negative coordinate is in voxel -1, and takes no part.
    """
    check = Checker("dynamic_point_to_voxel_forward")
    rows = len(check.tensor("feats", feats, FLOATS, ("N", "C")))
    width = check.tensor("coors", coors, INDICES, *((rows, columns) for columns in (2, 3, 4))).shape[1]
    check.choice("reduce_type", reduce_type, _REDUCTIONS)
    [kept] = (coors >= 0).all(1).nonzero(as_tuple=True)
    sites, places = Sites.from_coords(check, torch.nn.functional.pad(coors[kept], (4 - width, 0))).merged()
    voxel_of_point = places.new_full((rows,), -1).index_copy_(0, kept, places)
    voxel_coors = sites.coords[:, -width:].to(coors.dtype).contiguous()
    reduced = scatter(feats, voxel_of_point, len(voxel_coors), reduce_type)
    counts = places.new_zeros(len(voxel_coors)).index_add_(0, places, torch.ones_like(places))
    return [reduced, voxel_coors, voxel_of_point.int(), counts.int()]


@torch.no_grad()
def dynamic_point_to_voxel_backward(
    grad_feats: Tensor,
    grad_reduced_feats: Tensor,
    feats: Tensor,
    reduced_feats: Tensor,
    coors_idx: Tensor,
    reduce_count: Tensor,
    reduce_type: str,
) -> None:
    """Overwrites `grad_feats`. Of the points that tie for a maximum, the first gets its gradient."""
    check = Checker("dynamic_point_to_voxel_backward")
    check.tensor("feats", feats, FLOATS, ("N", "C"))
    check.tensor("grad_feats", grad_feats, FLOATS, feats.shape)
    grad = check.tensor("grad_reduced_feats", grad_reduced_feats, FLOATS, (len(reduce_count), feats.shape[1]))
    voxel_of_point = check.indices("coors_idx", coors_idx, feats.shape[:1])
    if check.choice("reduce_type", reduce_type, _REDUCTIONS) == "max":
        _, winners = scatter(feats, voxel_of_point, len(grad), "max", return_arg=True)
        grad_feats.zero_().scatter_(0, winners, grad.to(grad_feats.dtype))
    else:
        shares = grad / reduce_count[:, None] if reduce_type == "mean" else grad
        grad_feats.copy_(take_rows(shares, voxel_of_point, check.op))
