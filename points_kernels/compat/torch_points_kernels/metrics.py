from collections.abc import Sequence

from torch import Tensor

from ...ops.instances import overlaps

__all__ = ["instance_iou"]


def instance_iou(instance_idx: Sequence[Tensor], gt_instances: Tensor, batch: Tensor | None = None) -> Tensor:
    """As the native call, but a row that a proposal lists twice counts twice."""
    return overlaps(instance_idx, gt_instances, batch, allow_repeats=True)
