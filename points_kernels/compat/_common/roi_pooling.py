"""Points in boxes, and Part-A²'s and PointRCNN's pooling, writing into tensors that the caller allocates.

`margin` says how far beyond a box's four sides a library still counts a point as inside.
"""

import math

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES, POSITIONS
from ...ops.box_points import box_members, lowest_boxes
from ...ops.gather import grouping_operation, take_rows
from ...ops.scatter import scatter
from .runs import places_in_runs

_MAX, _MEAN = 0, 1


def write_lowest_boxes(check: Checker, boxes: Tensor, points: Tensor, out: Tensor, margin: float) -> None:
    """`[B, M]`: the lowest box that holds each point, or -1."""
    check.tensor("boxes", boxes, POSITIONS, ("B", "T", 7))
    check.tensor("points", points, POSITIONS, (len(boxes), "M", 3))
    check.tensor("out", out, INDICES, points.shape[:2])
    out.copy_(lowest_boxes(points, boxes, margin=margin))


def write_membership(check: Checker, boxes: Tensor, points: Tensor, out: Tensor, margin: float) -> None:
    """`[T, M]`: 1 where a box holds a point, and otherwise 0."""
    check.tensor("boxes", boxes, POSITIONS, ("T", 7))
    check.tensor("points", points, POSITIONS, ("M", 3))
    check.tensor("out", out, INDICES, (len(boxes), len(points)))
    found = box_members(points[None], boxes[None], margin)
    out.zero_()
    out[found.boxes(), found.rows] = 1


def _check_pooling(check: Checker, pooled: Tensor, argmax: Tensor, members: Tensor, method: int) -> None:
    check.tensor("argmax", argmax, INDICES, pooled.shape)
    check.tensor("members", members, INDICES, (*pooled.shape[:4], "S"))
    if members.shape[4] == 0:
        raise check.error("members must have room for each cell's count, got a last axis of 0")
    if method not in (_MAX, _MEAN):
        raise check.error(f"method must be {_MAX} for the maximum or {_MEAN} for the mean, got {method!r}")


def _per_cell(grids: Tensor) -> Tensor:
    """A view of `[R, X, Y, Z, C]` with a row for each cell."""
    return grids.view(math.prod(grids.shape[:4]), grids.shape[4])


@torch.no_grad()
def pool_cells(
    check: Checker,
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    members: Tensor,
    out: Tensor,
    method: int,
    margin: float,
) -> None:
    """Pools the features in each cell of each box. `argmax`, `members` and `out` arrive as zeros.

    A cell's row of `members` gets its count and then its lowest points. Only those that fit there take part.
    """
    check.tensor("rois", rois, POSITIONS, ("R", 7))
    check.tensor("points", points, POSITIONS, ("P", 3))
    check.tensor("features", features, FLOATS, (len(points), "C"))
    check.tensor("out", out, FLOATS, (len(rois), "X", "Y", "Z", features.shape[1]))
    _check_pooling(check, out, argmax, members, method)
    grid, room = out.shape[1:4], members.shape[4] - 1

    # Nearly all cells are empty, so the work is on the occupied ones alone.
    found = box_members(points[None], rois[None], margin, grid)
    cells, order = (found.boxes() * math.prod(grid) + found.cells).sort(stable=True)
    places = places_in_runs(cells)
    [fitting] = (places < room).nonzero(as_tuple=True)
    cells, places, rows = cells[fitting], places[fitting], found.rows[order[fitting]]
    occupied, groups, counts = cells.unique_consecutive(return_inverse=True, return_counts=True)
    _per_cell(members)[occupied, 0] = counts.to(members.dtype)
    _per_cell(members)[cells, places + 1] = rows.to(members.dtype)

    values = take_rows(features, rows, check.op)
    if method == _MEAN:
        pooled = scatter(values, groups, len(occupied), "mean")
    else:
        pooled, winners = scatter(values, groups, len(occupied), "max", return_arg=True)
        argmax.fill_(-1)
        _per_cell(argmax)[occupied] = rows[winners].to(argmax.dtype)
    _per_cell(out)[occupied] = pooled.to(out.dtype)


@torch.no_grad()
def pool_cells_grad(
    check: Checker, members: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, method: int
) -> None:
    """Adds the features' gradient to `grad_in`."""
    check.tensor("grad_out", grad_out, FLOATS, ("R", "X", "Y", "Z", "C"))
    check.tensor("grad_in", grad_in, FLOATS, ("P", grad_out.shape[4]))
    _check_pooling(check, grad_out, argmax, members, method)

    members = _per_cell(members)
    [occupied] = members[:, 0].nonzero(as_tuple=True)
    counts = members[occupied, 0].long()
    groups = torch.repeat_interleave(counts)
    places = places_in_runs(groups)
    cells = occupied[groups]
    rows, grads = members[cells, places + 1], _per_cell(grad_out.contiguous())[cells]
    if method == _MEAN:
        shares = grads / counts[groups, None]
    else:
        shares = torch.where(_per_cell(argmax)[cells] == rows[:, None], grads, 0)
    grad_in.add_(scatter(shares, rows, len(grad_in), "sum"))


@torch.no_grad()
def pool_points(
    check: Checker, points: Tensor, boxes: Tensor, features: Tensor, out: Tensor, empty: Tensor, margin: float
) -> None:
    """Each box's lowest points, as positions and then features. A box with too few goes round them again."""
    check.tensor("points", points, POSITIONS, ("B", "N", 3))
    check.tensor("boxes", boxes, POSITIONS, (len(points), "R", 7))
    check.tensor("features", features, FLOATS, (*points.shape[:2], "C"))
    check.tensor("out", out, FLOATS, (*boxes.shape[:2], "S", 3 + features.shape[2]))
    check.tensor("empty", empty, INDICES, boxes.shape[:2])

    found = box_members(points, boxes, margin)
    counts = found.counts[:, None]
    places = counts.cumsum(0) - counts + torch.arange(out.shape[2], device=out.device) % counts.clamp(min=1)
    rows = torch.nn.functional.pad(found.rows, (0, 1), value=-1)[places.masked_fill_(counts == 0, -1)]
    columns = torch.cat([points.to(out.dtype), features.to(out.dtype)], 2).flatten(0, 1)
    out.copy_(grouping_operation(columns, rows).view(out.shape))
    empty.copy_(found.counts.view(empty.shape) == 0)
