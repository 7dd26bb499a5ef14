"""What the two ways of running a shared MLP have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.library import empty_result
from .._core.torch_internals import is_batched_gradient, is_eager
from ..ops.gather import gather
from ..ops.interpolate import spread
from ..ops.norm import composed_norm


class Balls(NamedTuple):
    """The neighbourhoods over which a set abstraction pools."""

    xyz: Tensor
    """Packed `[N, 3]`."""
    centres: Tensor
    """`[M, 3]`, in the same dtype."""
    idx: Tensor
    """`[M, K]` rows of `xyz`. Spare slots repeat a hit, so only an empty ball holds -1."""
    unit: float

    def group(self, features: Tensor | None) -> list[Tensor]:
        """Each neighbour's offset from its centre in units, `[M, K, 3]`; then any features, `[M, K, C]`."""
        parts = [(gather(self.xyz, self.idx, "SetAbstraction") - self.centres[:, None]) / self.unit]
        if features is not None:
            parts.append(gather(features, self.idx, "SetAbstraction"))
        return parts

    def tiles(self, centres_each: int) -> list["Balls"]:
        pairs = zip(self.centres.split(centres_each), self.idx.split(centres_each), strict=True)
        return [Balls(self.xyz, centres, idx, self.unit) for centres, idx in pairs]


class Settings(NamedTuple):
    norms: list[Any]
    dtype: torch.dtype
    balls: Balls | None

    def note_in(self, ctx: Any) -> tuple[Any, ...]:
        """Gives `ctx` what `plain_gradients` reads, and returns the balls' three tensors, for it to save."""
        norms, ctx.dtype, balls = self
        ctx.eps, ctx.unit = [norm.eps for norm in norms], balls and balls.unit
        return (None,) * 3 if balls is None else balls[:3]


def by_layer(tensors: Sequence[Any], layers: int) -> list[Sequence[Any]]:
    """Splits tensors that come kind by kind, with one for each layer."""
    return [tensors[first : first + layers] for first in range(0, len(tensors), layers)]


def split_like(joined: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    parts = joined.split([weight.numel() for weight in weights])
    return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


def cast(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Joined, any number of them take two launches."""
    if len(weights) <= 2 or weights[0].dtype == dtype:
        return [weight.to(dtype) for weight in weights]
    return split_like(torch.cat([weight.flatten() for weight in weights]).to(dtype), weights)


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """With `out`, autocast leaves the dtype alone."""
    return torch.mm(a, b, out=empty_result(a, a.shape[0], b.shape[1]) if out is None else out)


def project(features: Tensor | None, weight: Tensor) -> Tensor | None:
    return None if features is None else product(features, weight[:, 3:].T)


def unproject(
    grad: Tensor, points: Tensor, x: Tensor, weight: Tensor, weight_grad: Tensor, wants_grad_x: bool
) -> Tensor | None:
    """The backward pass of `project` and the grouping after it. `grad` has a row for each of `points`.

    It writes the features' columns of `weight_grad`, and returns the gradient of `x`.
    """
    grad = spread(grad, points, None, x.shape[0])
    # A point in no ball has a gradient of zero, which must not meet its NaN. Had a ball held a feature that
    # is not finite, the norm would have made all of `grad` NaN.
    product(grad.T, x.nan_to_num(0, 0, 0), out=weight_grad[:, 3:])
    return product(grad, weight[:, 3:]) if wants_grad_x else None


def needs_plain_gradients(grad: Tensor) -> bool:
    return torch.is_grad_enabled() or not is_eager() or is_batched_gradient(grad)


def plain_gradients(ctx: Any, grad: Tensor, balls: Balls | None, inputs: list[Any]) -> list[Tensor | None]:
    """By running the layers again in torch's ops, so that the gradients can be transformed in their turn."""
    create_graph, wanted = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views, so that a weight that also made the input is not counted twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        rows = inputs[0]
        if balls is not None:
            rows = torch.cat([part.to(ctx.dtype) for part in balls.group(rows)], dim=2).flatten(0, 1)
        for weight, scale, shift, eps in zip(*by_layer(inputs[1:], len(ctx.eps)), ctx.eps, strict=True):
            rows = composed_norm(rows @ weight.to(ctx.dtype).T, scale, shift, eps).relu()
        if balls is not None:
            rows = rows.view(*balls.idx.shape, -1).max(1).values
    sources = [tensor for tensor, needed in zip(inputs, wanted, strict=True) if needed]
    grads = iter(torch.autograd.grad(rows, sources, grad, create_graph=create_graph))
    return [next(grads) if needed else None for needed in wanted]
