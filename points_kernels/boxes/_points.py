"""Which box holds each point."""

from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import POSITIONS
from ..ops.box_points import lowest_boxes
from ._checks import check_sizes


def points_in_boxes(
    points: Tensor, boxes: Tensor, *, batch_points: Tensor | None = None, batch_boxes: Tensor | None = None
) -> Tensor:
    """Finds the first box that holds each point, or -1 if none does. A point on a face is inside.

    Args:
        points: Packed `[N, 3]`, or dense `[B, N, 3]`.
        boxes: Packed `[T, 7]`, or dense `[B, T, 7]`.
        batch_points, batch_boxes: The ascending scene ids of packed points and boxes. Give both or neither.

    Returns:
        int64 `[N]` rows of `boxes`, or `[B, N]` within each scene.

    Example:
        >>> import torch
        >>> car = torch.tensor([[0.0, 0, 0, 4, 2, 1.5, torch.pi / 2]])
        >>> points_in_boxes(torch.tensor([[1.5, 0, 0], [0, 1.5, 0]]), car)
        tensor([-1,  0])
    """
    check = Checker("points_in_boxes")
    check.tensor("points", points, POSITIONS, ("N", 3), ("B", "N", 3))
    check.tensor("boxes", boxes, POSITIONS, (*points.shape[:-2], "T", 7))
    batch_points = check.batch("batch_points", batch_points, points)
    batch_boxes = check.batch("batch_boxes", batch_boxes, boxes)
    check_sizes(check, "boxes", boxes)
    return lowest_boxes(points, boxes, batch_points, batch_boxes)
