"""Intersection over union."""

from torch import Tensor

from .._core.checks import Checker
from ..ops.box_overlap import Measure, box_overlap, check_box_pair
from ._checks import check_sizes


def _iou(measure: Measure, a: Tensor, b: Tensor, aligned: bool) -> Tensor:
    check = Checker(measure)
    check_box_pair(check, a, b, aligned)
    check_sizes(check, "a", a)
    check_sizes(check, "b", b)
    return box_overlap(a, b, measure, aligned)


def iou_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """Computes the exact intersection over union of boxes as seen from above, with gradients for both.

    Args:
        a: `[N, 7]` boxes, or dense `[B, N, 7]`.
        b: The boxes to compare them with, `[M, 7]` or `[B, M, 7]`.
        aligned: Pairs each row of `a` with the same row of `b` alone.

    Returns:
        `[..., N, M]`, or `[..., N]` if aligned. It is float32, or float64 if an input is float64 or integer.

    Example:
        >>> import torch
        >>> car = torch.tensor([[0.0, 0, 0, 4, 2, 1.5, 0]])
        >>> iou_bev(car, torch.tensor([[1.0, 0, 9, 4, 2, 1.5, 0], [0, 0, 0, 4, 2, 1.5, torch.pi / 2]]))
        tensor([[0.6000, 0.3333]])
    """
    return _iou("iou_bev", a, b, aligned)


def iou_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """Computes the exact intersection over union of boxes' volumes, with gradients for both.

    Args:
        a: `[N, 7]` boxes, or dense `[B, N, 7]`.
        b: The boxes to compare them with, `[M, 7]` or `[B, M, 7]`.
        aligned: Pairs each row of `a` with the same row of `b` alone.

    Returns:
        `[..., N, M]`, or `[..., N]` if aligned. It is float32, or float64 if an input is float64 or integer.

    Example:
        >>> import torch
        >>> car = torch.tensor([[0.0, 0, 0, 4, 2, 1.5, 0]])
        >>> iou_3d(car, torch.tensor([[0.0, 0, 0.5, 4, 2, 1.5, 0]]), aligned=True)
        tensor([0.5000])
    """
    return _iou("iou_3d", a, b, aligned)
