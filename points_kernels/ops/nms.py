"""Greedy suppression of boxes that are already ranked."""

import torch
from torch import Tensor

from .._core.library import define


@define("nms_mask(Tensor boxes, Tensor? batch, float threshold) -> Tensor")
def nms_mask(boxes: Tensor, batch: Tensor | None, threshold: float) -> Tensor:
    """Which of the packed `[N, 7]` boxes are kept. Each scene's come best first."""
    return boxes.new_empty(boxes.shape[0], dtype=torch.bool)
