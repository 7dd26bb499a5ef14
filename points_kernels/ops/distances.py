"""Distances to known neighbours, which unlike a search's own have a gradient."""

from typing import Any

import torch
from torch import Tensor

from .._core.library import define, derivative_of
from .gather import gather
from .interpolate import spread


@define("neighbour_dist2(Tensor x, Tensor y, Tensor idx) -> Tensor")
def neighbour_dist2(x: Tensor, y: Tensor, idx: Tensor) -> Tensor:
    """Packed `[M, K]` squared distances from `y` to `x[idx]`. -1 gives 0, or NaN for a non-finite `y`."""
    return y.new_empty(idx.shape)


def _differences(x: Tensor, y: Tensor, idx: Tensor) -> Tensor:
    return (y[:, None] - gather(x, idx, "neighbour_dist2")) * (idx >= 0)[:, :, None]


@derivative_of(neighbour_dist2)
class NeighbourDist2(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, idx = ctx.saved_tensors
        pulls, slots = 2 * grad[:, :, None] * _differences(x, y, idx), idx.shape[0] * idx.shape[1]
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = -spread(pulls.reshape(slots, x.shape[1]), idx.reshape(slots, 1), None, x.shape[0])
        return grad_x, pulls.sum(1) if ctx.needs_input_grad[1] else None, None

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        x, y, idx = inputs
        dx, dy = (torch.zeros_like(p) if t is None else t for p, t in zip((x, y), tangents[:2], strict=True))
        return 2 * (_differences(x, y, idx) * _differences(dx, dy, idx)).sum(2)
