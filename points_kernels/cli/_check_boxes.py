"""`check`'s calls of the ops for detection."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..boxes import iou_3d, iou_bev, nms, points_in_boxes
from ..ops.box_points import box_members
from ..ops.voxel_query import voxel_query

Call = tuple[str, Callable[..., Any], tuple[Tensor, ...]]  # a name, an op and its inputs


def _boxes(*shape: int, side: int, dtype: torch.dtype) -> Tensor:
    """On a lattice and at eighths of a turn, so that rounding decides many ties. A few are not finite."""
    centres = torch.randint(side, (*shape, 3)) * torch.tensor([0.5, 0.5, 1 / side])
    headings = torch.randint(-40, 40, (*shape, 1)).double() * torch.pi / 4
    boxes = torch.cat([centres, torch.randint(4, (*shape, 3)), headings], -1)
    boxes[..., 5::97, 6] = torch.nan
    return boxes.to(dtype)


def _points(*shape: int, dtype: torch.dtype) -> Tensor:
    return (torch.randint(12, (*shape, 3)) * torch.tensor([0.5, 0.5, 0.25])).to(dtype)


@torch.no_grad()
def _ious(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return iou_bev(a, b), iou_3d(a, b)


def _packed_nms(boxes: Tensor, scores: Tensor, batch: Tensor) -> Tensor:
    return nms(boxes, scores, 1 / 3, batch=batch)


def exact_calls(dtype: torch.dtype) -> Iterator[Call]:
    """Even their float results must be identical."""
    yield "IoU of boxes", _ious, (_boxes(20, side=8, dtype=dtype), _boxes(45, side=8, dtype=dtype))

    batch = torch.repeat_interleave(torch.tensor([60, 0, 1040]))
    proposals = _boxes(len(batch), side=40, dtype=dtype), torch.randint(99, batch.shape).to(dtype), batch
    yield "NMS of boxes", _packed_nms, proposals

    scenes = _points(2, 1100, dtype=dtype), _boxes(2, 7, side=12, dtype=dtype)
    yield "points in boxes", points_in_boxes, scenes
    yield "members of boxes", partial(box_members, margin=1e-5, grid=(4, 3, 2)), scenes

    cells = torch.randint(-1, 7, (30, 4))
    cells[:, 0] %= 2
    table = torch.randint(-1, 50, (2, 4, 5, 6), dtype=torch.int32)
    query = partial(voxel_query, reach=(1, 2, 2), radius=2.5, nsample=9)
    yield "voxel query", query, (_points(50, dtype=dtype), _points(30, dtype=dtype), cells, table)


def summing_calls(dtype: torch.dtype) -> Iterator[Call]:
    """Their gradients are sums, whose order is each device's own."""
    a, b = _boxes(45, side=8, dtype=dtype), _boxes(45, side=8, dtype=dtype)
    yield "IoU of boxes, with gradients", iou_bev, (a[:6], b)
    yield "IoU of boxes, row by row", partial(iou_3d, aligned=True), (a, b)
