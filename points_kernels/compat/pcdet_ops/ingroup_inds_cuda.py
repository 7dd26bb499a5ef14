"""`pcdet.ops.ingroup_inds.ingroup_inds_cuda`, for DSVT's windows."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import INDICES
from .._common.runs import places_in_runs


def forward(groups: Tensor, out: Tensor) -> None:
    """Numbers the members of each group from 0, in the order of their rows."""
    check = Checker("ingroup_inds_cuda.forward")
    check.tensor("groups", groups, INDICES, ("N",))
    check.tensor("out", out, INDICES, groups.shape)
    ascending, order = torch.sort(groups, stable=True)
    out[order] = places_in_runs(ascending).to(out.dtype)
