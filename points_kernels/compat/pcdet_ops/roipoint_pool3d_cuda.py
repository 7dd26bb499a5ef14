"""`pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda`: a fixed number of points from each box."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES, POSITIONS
from ...ops.box_points import box_members
from ...ops.gather import grouping_operation
from ._margins import MARGIN


@torch.no_grad()
def forward(points: Tensor, boxes: Tensor, features: Tensor, out: Tensor, empty: Tensor) -> None:
    """Each box's lowest points, as positions and then features. A box with too few goes round them again."""
    check = Checker("roipoint_pool3d_cuda.forward")
    check.tensor("points", points, POSITIONS, ("B", "N", 3))
    check.tensor("boxes", boxes, POSITIONS, (len(points), "R", 7))
    check.tensor("features", features, FLOATS, (*points.shape[:2], "C"))
    check.tensor("out", out, FLOATS, (*boxes.shape[:2], "S", 3 + features.shape[2]))
    check.tensor("empty", empty, INDICES, boxes.shape[:2])

    found = box_members(points, boxes, MARGIN)
    counts = found.counts[:, None]
    places = counts.cumsum(0) - counts + torch.arange(out.shape[2], device=out.device) % counts.clamp(min=1)
    rows = torch.nn.functional.pad(found.rows, (0, 1), value=-1)[places.masked_fill_(counts == 0, -1)]
    columns = torch.cat([points.to(out.dtype), features.to(out.dtype)], 2).flatten(0, 1)
    out.copy_(grouping_operation(columns, rows).view(out.shape))
    empty.copy_(found.counts.view(empty.shape) == 0)
