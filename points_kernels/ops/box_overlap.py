"""The overlap of upright boxes: the area that their footprints share, or an IoU."""

from typing import Any, Literal

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import POSITIONS, distance_dtype
from .._core.library import define, derivative_of
from .._core.torch_internals import in_forward_mode
from .box_slopes import overlap_slopes

Measure = Literal["area", "iou_bev", "iou_3d"]


@define("box_overlap(Tensor a, Tensor b, str measure) -> Tensor")
def _box_overlap(a: Tensor, b: Tensor, measure: str) -> Tensor:
    """`[S, N, M]`, from the `[S, N, 7]` and `[S, M, 7]` boxes of S scenes."""
    return a.new_empty(*a.shape[:2], b.shape[1])


@define("box_overlap_grad(Tensor grad, Tensor a, Tensor b, str measure) -> Tensor")
def _box_overlap_grad(grad: Tensor, a: Tensor, b: Tensor, measure: str) -> Tensor:
    """The gradient of `a`. Every measure is symmetric, so a swap gives that of `b`."""
    return a.new_empty(a.shape)


def _slopes(a: Tensor, b: Tensor, measure: str) -> Tensor:
    a, b = a.double(), b.double()
    return overlap_slopes(a, b, _box_overlap(a, b, "area"), measure)


def _gradient(grad: Tensor, a: Tensor, b: Tensor, measure: str) -> Tensor:
    if torch.is_grad_enabled() or in_forward_mode():  # for a higher derivative
        return (grad[..., None] * _slopes(a, b, measure)).sum(2).to(a.dtype)
    return _box_overlap_grad(grad, a, b, measure)


@derivative_of(_box_overlap)
class BoxOverlap(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, ctx.measure = inputs
        ctx.save_for_backward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad_a = _gradient(grad, a, b, ctx.measure) if ctx.needs_input_grad[0] else None
        grad_b = _gradient(grad.transpose(1, 2), b, a, ctx.measure) if ctx.needs_input_grad[1] else None
        return grad_a, grad_b, None

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        (a, b, measure), (da, db, _) = inputs, tangents
        total = torch.zeros_like(output)
        if da is not None:
            total = total + (_slopes(a, b, measure) * da[:, :, None]).sum(3)
        if db is not None:
            total = total + (_slopes(b, a, measure) * db[:, :, None]).sum(3).transpose(1, 2)
        return total.to(output.dtype)


def check_box_pair(check: Checker, a: Tensor, b: Tensor, aligned: bool) -> None:
    check.tensor("a", a, POSITIONS, ("N", 7), ("B", "N", 7))
    check.tensor("b", b, POSITIONS, a.shape if aligned else (*a.shape[:-2], "M", 7))


def box_overlap(a: Tensor, b: Tensor, measure: Measure, aligned: bool) -> Tensor:
    """Of boxes that have passed `check_box_pair`. A negative size overlaps nothing."""
    dtype = distance_dtype(a, b)
    a, b = a.to(dtype), b.to(dtype)
    if aligned:
        return _box_overlap(a.reshape(-1, 1, 7), b.reshape(-1, 1, 7), measure).view(a.shape[:-1])
    if a.dim() == 2:
        return _box_overlap(a[None], b[None], measure).squeeze(0)
    return _box_overlap(a, b, measure)
