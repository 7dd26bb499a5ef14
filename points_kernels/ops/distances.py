"""Distances to known neighbours, and the derivatives of those that a search returns."""

from typing import Any

import torch
from torch import Tensor

from .._core.library import define, derivative_of
from .batch import packed_rows
from .gather import gather
from .interpolate import spread_slots
from .search import ball_query_op, knn_op, radius_search_op


@define("neighbour_dist2(Tensor x, Tensor y, Tensor idx) -> Tensor")
def neighbour_dist2(x: Tensor, y: Tensor, idx: Tensor) -> Tensor:
    """Packed `[M, K]` squared distances from `y` to `x[idx]`. -1 gives 0, or NaN for a non-finite `y`."""
    return y.new_empty(idx.shape)


def _differences(x: Tensor, y: Tensor, idx: Tensor) -> Tensor:
    return (y[:, None] - gather(x, idx, "neighbour_dist2")) * (idx >= 0)[:, :, None]


def _or_zeros(inputs: list[Any], tangents: list[Any]) -> list[Tensor]:
    """The tangents of `x` and `y`."""
    return [torch.zeros_like(p) if t is None else t for p, t in zip(inputs[:2], tangents[:2], strict=True)]


@derivative_of(neighbour_dist2)
class NeighbourDist2(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, idx = ctx.saved_tensors
        pulls = 2 * grad[:, :, None] * _differences(x, y, idx)
        grad_x = -spread_slots(pulls, idx, x.shape[0]) if ctx.needs_input_grad[0] else None
        return grad_x, pulls.sum(1) if ctx.needs_input_grad[1] else None, None

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        x, y, idx = inputs
        dx, dy = _or_zeros(inputs, tangents)
        return 2 * (_differences(x, y, idx) * _differences(dx, dy, idx)).sum(2)


def _packed(values: Tensor) -> Tensor:
    return values.reshape(values.shape[0] * values.shape[1], values.shape[2]) if values.dim() == 3 else values


def _rows_found(x: Tensor, idx: Tensor) -> Tensor:
    """Packed `[M, K]` rows of `x`, with -1 in each spare slot. A dense ball's repeat its first point."""
    if idx.dim() == 3:
        later = torch.arange(idx.shape[2], device=idx.device) > 0
        idx = idx.masked_fill((idx == idx[..., :1]) & later, -1)
    return packed_rows(idx, x, "search")


def _offsets(x: Tensor, y: Tensor, rows: Tensor) -> Tensor:
    """`[M, K, D]`, from each neighbour to its centre. A spare slot's is zero, even if the centre is NaN."""
    return torch.where(rows[:, :, None] < 0, 0, _packed(y)[:, None] - gather(_packed(x), rows, "search"))


def _pulls(offsets: Tensor, grad: Tensor) -> Tensor:
    """Each slot's part of its centre's gradient.

    The root of a distance of 0 or -1 sends back infinity or NaN. Those count as 0, as in `torch.cdist`.
    """
    undefined = (offsets == 0).all(2) & ~grad.isfinite()
    return 2 * torch.where(undefined, 0, grad)[:, :, None] * offsets


@derivative_of(knn_op, in_backward=False)
@derivative_of(ball_query_op, in_backward=False)
class SlotDistances(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:2], output[0])

    @staticmethod
    def backward(ctx: Any, _: None, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, idx = ctx.saved_tensors
        needs_x, needs_y, *others, _ = ctx.needs_input_grad
        rows = _rows_found(x, idx)
        pulls = _pulls(_offsets(x, y, rows), _packed(grad))
        grad_x = -spread_slots(pulls, rows, _packed(x).shape[0]).reshape(x.shape) if needs_x else None
        return grad_x, pulls.sum(1).reshape(y.shape) if needs_y else None, *[None] * len(others)

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: tuple[Tensor, Tensor]) -> tuple[None, Tensor]:
        (x, y), (dx, dy), idx = inputs[:2], _or_zeros(inputs, tangents), output[0]
        rows = _rows_found(x, idx)
        return None, 2 * (_offsets(x, y, rows) * _offsets(dx, dy, rows)).sum(2).reshape(idx.shape)


def _centres_of_hits(offsets: Tensor, idx: Tensor) -> Tensor:
    return torch.searchsorted(offsets, torch.arange(idx.shape[0], device=idx.device), right=True) - 1


def _hit_offsets(x: Tensor, y: Tensor, centres: Tensor, idx: Tensor) -> Tensor:
    """`[E, 1, D]`, from each hit to its centre."""
    return gather(y, centres[:, None], "radius_search") - gather(x, idx[:, None], "radius_search")


@derivative_of(radius_search_op, in_backward=False)
class ListDistances(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[:2], *output[:2])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        x, y, offsets, idx = ctx.saved_tensors
        needs_x, needs_y, *others, _ = ctx.needs_input_grad
        centres = _centres_of_hits(offsets, idx)
        pulls = _pulls(_hit_offsets(x, y, centres, idx), grads[2][:, None])
        grad_x = -spread_slots(pulls, idx[:, None], x.shape[0]) if needs_x else None
        grad_y = spread_slots(pulls, centres[:, None], y.shape[0]) if needs_y else None
        return grad_x, grad_y, *[None] * len(others)

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: tuple[Tensor, ...]) -> tuple[Any, ...]:
        (x, y), (dx, dy), (offsets, idx, _) = inputs[:2], _or_zeros(inputs, tangents), output
        centres = _centres_of_hits(offsets, idx)
        return (
            None,
            None,
            2 * (_hit_offsets(x, y, centres, idx) * _hit_offsets(dx, dy, centres, idx)).sum((1, 2)),
        )
