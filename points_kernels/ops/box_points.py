"""Points in boxes. A `margin` moves each box's four sides outwards, but not its top or bottom."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.dtypes import widen_positions
from .._core.library import define, dynamic_size


class BoxMembers(NamedTuple):
    """The points of box after box, each box's in ascending order."""

    counts: Tensor
    """`[B * T]`."""
    rows: Tensor
    """`[E]`, into the points once flattened."""
    cells: Tensor
    """`[E]`, numbered within the box, with x slowest."""

    def boxes(self) -> Tensor:
        """`[E]`: each member's box, counted through all scenes."""
        return torch.repeat_interleave(self.counts, output_size=self.rows.shape[0])


@define(
    "points_in_boxes(Tensor points, Tensor boxes, Tensor? batch_points, Tensor? batch_boxes, float margin)"
    " -> Tensor"
)
def _points_in_boxes(
    points: Tensor, boxes: Tensor, batch_points: Tensor | None, batch_boxes: Tensor | None, margin: float
) -> Tensor:
    return points.new_empty(points.shape[0], dtype=torch.int64)


@define("box_members(Tensor points, Tensor boxes, float margin, int[] grid) -> (Tensor, Tensor, Tensor)")
def _box_members(points: Tensor, boxes: Tensor, margin: float, grid: Sequence[int]) -> tuple[Tensor, ...]:
    members = dynamic_size()
    lengths = boxes.shape[0] * boxes.shape[1], members, members
    return tuple(points.new_empty(length, dtype=torch.int64) for length in lengths)


def dense_ids(rows: Tensor) -> Tensor:
    """The batch vector of a dense `[B, N, ...]` tensor, once flattened."""
    return torch.arange(rows.shape[0], device=rows.device)[:, None].expand(rows.shape[:2]).flatten()


def lowest_boxes(
    points: Tensor,
    boxes: Tensor,
    batch_points: Tensor | None = None,
    batch_boxes: Tensor | None = None,
    margin: float = 0.0,
) -> Tensor:
    """Each point's lowest box, or -1, for checked arguments in either layout."""
    points, boxes = widen_positions(points, boxes)
    if points.dim() == 2:
        return _points_in_boxes(points, boxes, batch_points, batch_boxes, margin)
    scenes = dense_ids(points)
    rows = _points_in_boxes(points.flatten(0, 1), boxes.flatten(0, 1), scenes, dense_ids(boxes), margin)
    return (rows - scenes * boxes.shape[1]).clamp(min=-1).view(points.shape[:2])


def box_members(
    points: Tensor, boxes: Tensor, margin: float = 0.0, grid: Sequence[int] = (1, 1, 1)
) -> BoxMembers:
    """Every one of `[B, N, 3]` points in each of `[B, T, 7]` boxes, and its cell of the box's `grid`."""
    return BoxMembers(*_box_members(*widen_positions(points, boxes), margin, list(grid)))
