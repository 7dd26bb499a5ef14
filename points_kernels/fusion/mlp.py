"""Runs a shared MLP, with the grouping before it and the maximum after it, in few passes over its rows.

- The first layer commutes with grouping, so it multiplies each point's features once, not once a neighbour.
- Each norm and its ReLU are one step. After the last layer, only the winning neighbours take that step.
- Training keeps each norm's input alone, and not even that for the first layer of a grouping. Backward makes
  the rest again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.dtypes import autocast_dtype
from .._core.library import empty_result
from .._core.torch_internals import can_bypass, is_batched_gradient, is_eager
from ..ops.gather import gather
from ..ops.grouped import group_linear
from ..ops.interpolate import spread
from ..ops.norm import (
    Epilogue,
    Recipe,
    batch_norm_grad,
    batch_norm_op,
    batch_statistics,
    composed_norm,
    normalise,
)
from ..ops.norm_max import normalise_max, normalise_max_grad
from .norm import can_fuse, frozen_epilogue, running_of, uses_running_statistics

# In evaluation, a tile of centres goes through all the layers while its rows are still in a CPU's cache.
_CPU_TILE_VALUES = 2**19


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


def _serves(mlp: Any, x: Tensor | None, balls: Balls | None) -> bool:
    layers = list(zip(mlp.linears, mlp.norms, strict=True))
    for linear, norm in layers:
        is_stock = type(linear) is nn.Linear and linear.bias is None and type(norm) is nn.BatchNorm1d
        if not (is_stock and can_bypass(linear) and can_bypass(norm)):
            return False
    if balls is not None and torch.is_grad_enabled() and balls.xyz.requires_grad:
        return False
    slots: Any = x if balls is None else balls.idx
    rows = slots.shape[0] if balls is None else slots.numel()
    like = slots.new_empty((rows, 0), dtype=autocast_dtype(layers[0][0].weight))
    return (
        rows > 0
        and len({uses_running_statistics(norm) for _, norm in layers}) == 1
        and all(can_fuse(norm, like, linear.out_features) for linear, norm in layers)
    )


def fused_mlp(mlp: Any, x: Tensor | None, balls: Balls | None) -> Tensor | None:
    """The MLP of rows `x`; or with `balls`, its maximum over each one's offsets and rows of `x`.

    It gives None where the plain layers must run, or must say what is wrong with the call.
    """
    if not (is_eager() and _serves(mlp, x, balls)):
        return None
    norms, dtype = list(mlp.norms), autocast_dtype(mlp.linears[0].weight)
    x = None if x is None else x.to(dtype)
    if uses_running_statistics(norms[0]):
        weights = _cast([linear.weight for linear in mlp.linears], dtype)
        return _evaluate(weights, [frozen_epilogue(norm, dtype, None, True) for norm in norms], x, balls)
    parameters = [linear.weight for linear in mlp.linears]
    parameters += [norm.weight for norm in norms] + [norm.bias for norm in norms]
    return _Training.apply(_Settings(norms, dtype, balls), x, *parameters)


def _split_like(joined: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    parts = joined.split([weight.numel() for weight in weights])
    return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


def _cast(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Joined, any number of them take two launches."""
    if len(weights) <= 2 or weights[0].dtype == dtype:
        return [weight.to(dtype) for weight in weights]
    return _split_like(torch.cat([weight.flatten() for weight in weights]).to(dtype), weights)


def _product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """With `out`, autocast leaves the dtype alone."""
    return torch.mm(a, b, out=empty_result(a, a.shape[0], b.shape[1]) if out is None else out)


def _project(features: Tensor | None, weight: Tensor) -> Tensor | None:
    return None if features is None else _product(features, weight[:, 3:].T)


def _evaluate(weights: list[Tensor], epilogues: list[Epilogue], x: Any, balls: Balls | None) -> Tensor:
    if balls is None:
        for weight, epilogue in zip(weights, epilogues, strict=True):
            x = normalise.kernel(_product(x, weight.T), *epilogue)
        return x

    def pooled(tile: Balls) -> Tensor:
        first = epilogues[0] if len(weights) > 1 else Epilogue()
        rows, _ = group_linear.kernel(*tile, projected, weights[0], *first)
        if len(weights) > 1:
            rows = _product(_evaluate(weights[1:-1], epilogues[1:-1], rows, None), weights[-1].T)
        return normalise_max.kernel(rows.view(*tile.idx.shape, -1), *epilogues[-1])[0]

    projected = _project(x, weights[0])
    values_each = balls.idx.shape[1] * max(len(weight) for weight in weights)
    tiles = balls.tiles(max(1, _CPU_TILE_VALUES // values_each)) if balls.idx.is_cpu else [balls]
    return torch.cat([pooled(tile) for tile in tiles]) if len(tiles) > 1 else pooled(balls)


class _Settings(NamedTuple):
    norms: list[Any]
    dtype: torch.dtype
    balls: Balls | None


def _by_layer(tensors: Sequence[Any], layers: int) -> list[Sequence[Any]]:
    """Splits tensors that come kind by kind, with one for each layer."""
    return [tensors[first : first + layers] for first in range(0, len(tensors), layers)]


class _Training(torch.autograd.Function):
    """Takes `_Settings` and the input; then all the weights, all the norms' weights, and all their biases."""

    @staticmethod
    def forward(ctx: Any, settings: _Settings, x: Any, *parameters: Any) -> Tensor:
        norms, dtype, balls = settings
        weights = _cast(parameters[: len(norms)], dtype)
        projected, winners, rows = None, None, x
        inputs: list[Tensor | None] = []
        statistics = []
        for at, (weight, norm) in enumerate(zip(weights, norms, strict=True)):
            if at == 0 and balls is not None:
                projected = _project(x, weight)
                rows, _ = group_linear.kernel(*balls, projected, weight, *Epilogue())
                inputs.append(None)
            else:
                rows = _product(rows, weight.T)
                inputs.append(rows)
            terms = norm.weight, norm.bias, norm.eps, None, True
            if at == len(norms) - 1 and balls is not None:
                mean, variance = batch_statistics.kernel(rows, *running_of(norm))
                rows, winners = normalise_max.kernel(rows.view(*balls.idx.shape, -1), mean, variance, *terms)
            else:
                rows, mean, variance = batch_norm_op.kernel(rows, *running_of(norm), *terms)
            statistics.append((mean, variance))

        ctx.dtype, ctx.eps, ctx.unit = dtype, [norm.eps for norm in norms], balls and balls.unit
        means, variances = zip(*statistics, strict=True)
        grouping = (None,) * 3 if balls is None else balls[:3]
        ctx.save_for_backward(
            x, projected, winners, *grouping, *parameters, *weights, *inputs, *means, *variances
        )
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, projected, winners, xyz, centres, idx, *rest = ctx.saved_tensors
        parameters, scales, shifts, weights, inputs, means, variances = _by_layer(rest, len(ctx.eps))
        balls = None if idx is None else Balls(xyz, centres, idx, ctx.unit)
        if torch.is_grad_enabled() or not is_eager() or is_batched_gradient(grad):
            return None, *_plain_gradients(ctx, grad, balls, [x, *parameters, *scales, *shifts])

        fields = zip(inputs, scales, shifts, means, variances, ctx.eps, strict=True)
        recipes = [Recipe._make((*each, True)) for each in fields]
        backward = _Backward(x, projected, balls, weights, recipes)
        grad_x = backward.run(grad, winners, ctx.needs_input_grad[1])
        return None, grad_x, *backward.parameter_gradients(parameters[0].dtype)


class _Backward:
    """One pass from the last layer to the first. `recipes` make each layer's result again."""

    def __init__(
        self,
        x: Any,
        projected: Tensor | None,
        balls: Balls | None,
        weights: Sequence[Tensor],
        recipes: list[Recipe],
    ) -> None:
        self._x, self._projected, self._balls = x, projected, balls
        self._weights, self._recipes = weights, recipes
        # Joined, so that one cast serves them all.
        self._weight_grads = weights[0].new_empty(sum(weight.numel() for weight in weights))
        self._norm_grads: list[Any] = [None] * len(weights)

    def run(self, grad: Tensor, winners: Tensor | None, wants_grad_x: bool) -> Tensor | None:
        weight_grads, last = _split_like(self._weight_grads, self._weights), len(self._weights) - 1
        recipe = self._recipe(last)
        grad = self._through_norm(last, recipe, grad, winners)
        for at in range(last, 0, -1):
            recipe = self._recipe(at - 1)
            rows = recipe.make()
            _product(grad.T, rows, out=weight_grads[at])
            grad = self._through_norm(at - 1, recipe, _product(grad, self._weights[at], out=rows), None)

        x, weight, weight_grad = self._x, self._weights[0], weight_grads[0]
        if self._balls is not None:
            _product(grad.T, self._offsets, out=weight_grad[:, :3])
            if x is None:
                return None
            grad = spread(grad, self._balls.idx.view(-1, 1), None, x.shape[0])
            weight, weight_grad = weight[:, 3:], weight_grad[:, 3:]
            # A point in no ball has a gradient of zero, which must not meet its NaN. Had a ball held a
            # feature that is not finite, the norm would have made all of `grad` NaN.
            x = x.nan_to_num(0, 0, 0)
        _product(grad.T, x, out=weight_grad)
        return _product(grad, weight) if wants_grad_x else None

    def parameter_gradients(self, dtype: torch.dtype) -> list[Tensor | None]:
        scales, shifts = zip(*self._norm_grads, strict=True)
        return [*_split_like(self._weight_grads.to(dtype), self._weights), *scales, *shifts]

    def _recipe(self, at: int) -> Recipe:
        if at > 0 or self._balls is None:
            return self._recipes[at]
        rows, self._offsets = group_linear.kernel(
            *self._balls, self._projected, self._weights[0], *Epilogue()
        )
        return Recipe(rows, *self._recipes[0][1:])

    def _through_norm(self, at: int, recipe: Recipe, grad: Tensor, winners: Tensor | None) -> Tensor:
        x, scale, shift, mean, variance, eps, _ = recipe
        terms = mean, variance, scale, shift, eps
        grad_x, *sums, _ = batch_norm_grad.kernel(grad, x if winners is None else winners, *terms, None, True)
        self._norm_grads[at] = None if scale is None else sums[0], None if shift is None else sums[1]
        if winners is None:
            return grad_x
        grouped = x.view(winners.shape[0], -1, x.shape[1])
        return normalise_max_grad.kernel(grad, grouped, winners, *terms, *sums).view_as(x)


def _plain_gradients(ctx: Any, grad: Tensor, balls: Balls | None, inputs: list[Any]) -> list[Tensor | None]:
    """By running the layers again in torch's ops, so that the gradients can be transformed in their turn."""
    create_graph, wanted = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views, so that a weight that also made the input is not counted twice.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        rows = inputs[0]
        if balls is not None:
            rows = torch.cat([part.to(ctx.dtype) for part in balls.group(rows)], dim=2).flatten(0, 1)
        for weight, scale, shift, eps in zip(*_by_layer(inputs[1:], len(ctx.eps)), ctx.eps, strict=True):
            rows = composed_norm(rows @ weight.to(ctx.dtype).T, scale, shift, eps).relu()
        if balls is not None:
            rows = rows.view(*balls.idx.shape, -1).max(1).values
    sources = [tensor for tensor, needed in zip(inputs, wanted, strict=True) if needed]
    grads = iter(torch.autograd.grad(rows, sources, grad, create_graph=create_graph))
    return [next(grads) if needed else None for needed in wanted]
