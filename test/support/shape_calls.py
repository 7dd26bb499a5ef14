"""The op table's sample calls of PointGroup's layer."""

from functools import partial

import torch

from points_kernels.compat import pointgroup_ops
from support.call_parts import floats

MAP = torch.tensor([[2, 0, 3], [1, 2, 0]], dtype=torch.int32)

SAMPLES = {
    "pointgroup voxelization": lambda: (partial(pointgroup_ops.voxelization, map_rule=MAP), floats(4, 2)),
    "pointgroup point_recover": lambda: (lambda x: pointgroup_ops.point_recover(x, MAP, 4), floats(2, 2)),
    "pointgroup roipool": lambda: (
        lambda x: pointgroup_ops.roipool(x, torch.tensor([0, 3, 5])),
        floats(5, 2),
    ),
}
