"""The `rotate_iou.py` of KITTI's scoring code, which many projects vendor, and which needs numba on a GPU."""

import numpy as np
import torch

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...ops.box_overlap import box_overlap
from .footprints import boxes_on, share_of

_UNION, _QUERY_BOX, _BOX = -1, 0, 1


def rotate_iou_gpu_eval(
    boxes: np.ndarray, query_boxes: np.ndarray, criterion: int = _UNION, device_id: int = 0
) -> np.ndarray:
    """float32 `[N, K]` overlaps of rows `(x, y, dx, dy, clockwise angle)`, computed on the CPU.

    `criterion` says which area the shared one is divided by. Any other value leaves it undivided.
    """
    check = Checker("rotate_iou_gpu_eval")
    if len(boxes) == 0 or len(query_boxes) == 0:  # an empty array may have any shape
        return np.zeros((len(boxes), len(query_boxes)), np.float32)
    a, b = (
        boxes_on(
            check.tensor(name, torch.from_numpy(rows.astype(np.float32)), FLOATS, ("N", 5)), clockwise=True
        )
        for name, rows in (("boxes", boxes), ("query_boxes", query_boxes))
    )
    overlap = box_overlap(a, b, "iou_bev" if criterion == _UNION else "area", aligned=False)
    if criterion in (_QUERY_BOX, _BOX):
        overlap = share_of(overlap, a[:, None] if criterion == _BOX else b)
    return overlap.numpy()
