"""Non-maximum suppression."""

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import POSITIONS, widen_positions
from ..ops.box_points import dense_ids
from ..ops.nms import nms_mask
from ._checks import check_sizes


def _best_first(scores: Tensor) -> Tensor:
    """An ascending sort puts NaN last, which is why the scores are reversed rather than the sort."""
    reversed_scores = -scores if scores.is_floating_point() else ~scores
    return reversed_scores.argsort(dim=-1, stable=True)


def _dense_nms(boxes: Tensor, order: Tensor, threshold: float) -> Tensor:
    ranked = boxes.gather(1, order[..., None].expand(-1, -1, 7))
    keep = nms_mask(ranked.flatten(0, 1), dense_ids(boxes), threshold).view(order.shape)
    return order.masked_fill(~keep, -1).gather(1, (~keep).to(torch.uint8).argsort(dim=1, stable=True))


def nms(boxes: Tensor, scores: Tensor, threshold: float, *, batch: Tensor | None = None) -> Tensor:
    """Removes each box that overlaps a better one, which is called non-maximum suppression.

    It goes through the boxes from the best score down, and keeps each unless it overlaps one that is already
    kept. A tie goes to the lowest row, and a score of NaN ranks last. Height plays no part.

    Args:
        boxes: Packed `[N, 7]`, or dense `[B, N, 7]`.
        scores: Each box's score, `[N]` or `[B, N]`. Higher is better.
        threshold: Two boxes overlap if their `iou_bev` is above this, which must be at least 0.
        batch: The ids `[N]` of packed boxes' scenes or classes, from 0 up and in any order. Only boxes that
            share one compete.

    Returns:
        The int64 rows that are kept, best first. For dense input they are `[B, N]`, count within each scene,
        and are padded with -1.

    Example:
        >>> cars = torch.tensor([[x, 0, 0, 4, 2, 1.5, 0] for x in (0.0, 1.0, 9.0)])
        >>> nms(cars, torch.tensor([0.7, 0.8, 0.9]), 0.5)
        tensor([2, 1])
    """
    check = Checker("nms")
    check.tensor("boxes", boxes, POSITIONS, ("N", 7), ("B", "N", 7))
    check.tensor("scores", scores, POSITIONS, boxes.shape[:-1])
    threshold = check.radius("threshold", threshold)
    if boxes.dim() == 3 and batch is not None:
        raise check.error(f"batch is for packed boxes [N, 7], got dense ones, {list(boxes.shape)}")
    batch = check.batch("batch", batch, boxes)
    check_sizes(check, "boxes", boxes)

    [boxes] = widen_positions(boxes)
    order = _best_first(scores.detach())
    if boxes.dim() == 3:
        return _dense_nms(boxes, order, threshold)
    if batch is None:
        return order[nms_mask(boxes.index_select(0, order), None, threshold)]
    ids, by_scene = batch[order].sort(stable=True)
    keep = nms_mask(boxes.index_select(0, order[by_scene]), ids, threshold)
    return order[keep.scatter(0, by_scene, keep)]
