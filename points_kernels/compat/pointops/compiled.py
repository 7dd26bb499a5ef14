"""`pointops_cuda`, under the wrappers of Point Transformer or openpoints. It fills the caller's tensors.

The leading sizes repeat the tensors' shapes. Sums add to what is there.
"""

from functools import partial

import torch
from torch import Tensor

from ..._core.checks import Checker
from ...ops.interpolate import spread_slots, three_interpolate
from ...ops.search import ball_query_op, nearest
from .._common.results import write
from ._attention import aggregation, subtraction
from ._grouping import grouping2
from ._search import Clouds, farthest_point_sampling

_MISSING_DIST2 = 1e10


def furthestsampling_cuda(
    b: int, n: int, xyz: Tensor, offset: Tensor, new_offset: Tensor, tmp: Tensor, idx: Tensor
) -> None:
    write("furthestsampling_cuda", (idx, farthest_point_sampling(xyz, offset, new_offset)))


def knnquery_cuda(m: int, nsample: int, *tensors: Tensor) -> None:
    """A cloud with too few points pads the neighbours with its first row."""
    check = Checker("knnquery_cuda")
    xyz, new_xyz, offset, new_offset, idx, dist2 = tensors
    clouds = Clouds.of(check, xyz, offset, new_xyz, new_offset)
    found = nearest(check, clouds.checked(check), nsample)
    first_rows, missing = clouds.batch.offsets()[clouds.new_batch.ids(), None], found.idx < 0
    rows = torch.where(missing, first_rows, found.idx)
    write(check.op, (idx, rows), (dist2, found.dist2.masked_fill_(missing, _MISSING_DIST2)))


def ballquery_cuda(m: int, radius: float, nsample: int, *tensors: Tensor) -> None:
    """Only openpoints has it. Spare slots repeat a ball's first point, and an empty ball holds row 0."""
    check = Checker("ballquery_cuda")
    xyz, new_xyz, offset, new_offset, idx = tensors
    clouds = Clouds.of(check, xyz, offset, new_xyz, new_offset).checked(check)
    rows, _ = ball_query_op(*clouds, check.radius("radius", radius), nsample, False, False)
    write(check.op, (idx, torch.where(rows < 0, rows[:, :1], rows).clamp_min_(0)))


def grouping_forward_cuda(m: int, k: int, c: int, input: Tensor, idx: Tensor, out: Tensor) -> None:
    write("grouping_forward_cuda", (out, grouping2(input, idx)))


def grouping_backward_cuda(m: int, k: int, c: int, grad: Tensor, idx: Tensor, out: Tensor) -> None:
    write("grouping_backward_cuda", (out, spread_slots(grad, idx.long(), len(out))), add=True)


def interpolation_forward_cuda(
    n: int, c: int, k: int, input: Tensor, idx: Tensor, weight: Tensor, out: Tensor
) -> None:
    write("interpolation_forward_cuda", (out, three_interpolate(input, idx, weight)), add=True)


def interpolation_backward_cuda(
    n: int, c: int, k: int, grad: Tensor, idx: Tensor, weight: Tensor, out: Tensor
) -> None:
    grouping_backward_cuda(n, k, c, grad[:, None] * weight[..., None], idx, out)


def subtraction_forward_cuda(
    n: int, k: int, c: int, input1: Tensor, input2: Tensor, idx: Tensor, out: Tensor
) -> None:
    write("subtraction_forward_cuda", (out, subtraction(input1, input2, idx)))


def subtraction_backward_cuda(
    n: int, k: int, c: int, idx: Tensor, grad: Tensor, out1: Tensor, out2: Tensor
) -> None:
    write("subtraction_backward_cuda", (out1, grad.sum(1)), add=True)
    grouping_backward_cuda(n, k, c, -grad, idx, out2)


def aggregation_forward_cuda(
    n: int, k: int, c: int, w: int, input: Tensor, position: Tensor, weight: Tensor, idx: Tensor, out: Tensor
) -> None:
    write("aggregation_forward_cuda", (out, aggregation(input, position, weight, idx)), add=True)


def aggregation_backward_cuda(n: int, k: int, c: int, w: int, *tensors: Tensor) -> None:
    """`tensors` are the forward call's four inputs, the result's gradient, and three to fill."""
    input, position, weight, idx, grad, *outs = tensors
    pull_back = torch.func.vjp(partial(aggregation, idx=idx), input, position, weight)[1]
    write("aggregation_backward_cuda", *zip(outs, pull_back(grad), strict=True), add=True)
