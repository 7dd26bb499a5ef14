"""Runs a shared MLP a layer at a time, with torch's matrix products, on any device.

Each norm and its ReLU are one step. After the last layer, only the winning neighbours take that step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.grouped import group_linear
from ..ops.norm import Epilogue, Recipe, batch_norm_grad, batch_norm_op, batch_statistics, normalise
from ..ops.norm_max import normalise_max, normalise_max_grad
from .mlp_parts import (
    Balls,
    Settings,
    by_layer,
    cast,
    needs_plain_gradients,
    plain_gradients,
    product,
    project,
    split_like,
    unproject,
)
from .norm import running_of

# In evaluation, a tile of centres goes through all the layers while its rows are still in a CPU's cache.
_CPU_TILE_VALUES = 2**19


def evaluate(weights: list[Tensor], epilogues: list[Epilogue], x: Any, balls: Balls | None) -> Tensor:
    if balls is None:
        for weight, epilogue in zip(weights, epilogues, strict=True):
            x = normalise.kernel(product(x, weight.T), *epilogue)
        return x

    def pooled(tile: Balls) -> Tensor:
        first = epilogues[0] if len(weights) > 1 else Epilogue()
        rows, _ = group_linear.kernel(*tile, projected, weights[0], *first)
        if len(weights) > 1:
            rows = product(evaluate(weights[1:-1], epilogues[1:-1], rows, None), weights[-1].T)
        return normalise_max.kernel(rows.view(*tile.idx.shape, -1), *epilogues[-1])[0]

    projected = project(x, weights[0])
    values_each = balls.idx.shape[1] * max(len(weight) for weight in weights)
    tiles = balls.tiles(max(1, _CPU_TILE_VALUES // values_each)) if balls.idx.is_cpu else [balls]
    return torch.cat([pooled(tile) for tile in tiles]) if len(tiles) > 1 else pooled(balls)


class Training(torch.autograd.Function):
    """Takes `Settings` and the input; then all the weights, all the norms' weights, and all their biases."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, x: Any, *parameters: Any) -> Tensor:
        norms, dtype, balls = settings
        weights = cast(parameters[: len(norms)], dtype)
        projected, winners, rows = None, None, x
        inputs: list[Tensor | None] = []
        statistics = []
        for at, (weight, norm) in enumerate(zip(weights, norms, strict=True)):
            if at == 0 and balls is not None:
                projected = project(x, weight)
                rows, _ = group_linear.kernel(*balls, projected, weight, *Epilogue())
                inputs.append(None)
            else:
                rows = product(rows, weight.T)
                inputs.append(rows)
            terms = norm.weight, norm.bias, norm.eps, None, True
            if at == len(norms) - 1 and balls is not None:
                mean, variance = batch_statistics.kernel(rows, *running_of(norm))
                rows, winners = normalise_max.kernel(rows.view(*balls.idx.shape, -1), mean, variance, *terms)
            else:
                rows, mean, variance = batch_norm_op.kernel(rows, *running_of(norm), *terms)
            statistics.append((mean, variance))

        means, variances = zip(*statistics, strict=True)
        grouping = settings.note_in(ctx)
        ctx.save_for_backward(
            x, projected, winners, *grouping, *parameters, *weights, *inputs, *means, *variances
        )
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, projected, winners, xyz, centres, idx, *rest = ctx.saved_tensors
        parameters, scales, shifts, weights, inputs, means, variances = by_layer(rest, len(ctx.eps))
        balls = None if idx is None else Balls(xyz, centres, idx, ctx.unit)
        if needs_plain_gradients(grad):
            return None, *plain_gradients(ctx, grad, balls, [x, *parameters, *scales, *shifts])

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
        weight_grads, last = split_like(self._weight_grads, self._weights), len(self._weights) - 1
        recipe = self._recipe(last)
        grad = self._through_norm(last, recipe, grad, winners)
        for at in range(last, 0, -1):
            recipe = self._recipe(at - 1)
            rows = recipe.make()
            product(grad.T, rows, out=weight_grads[at])
            grad = self._through_norm(at - 1, recipe, product(grad, self._weights[at], out=rows), None)

        x, weight, weight_grad = self._x, self._weights[0], weight_grads[0]
        if self._balls is not None:
            product(grad.T, self._offsets, out=weight_grad[:, :3])
            if x is None:
                return None
            return unproject(grad, self._balls.idx.view(-1, 1), x, weight, weight_grad, wants_grad_x)
        product(grad.T, x, out=weight_grad)
        return product(grad, weight) if wants_grad_x else None

    def parameter_gradients(self, dtype: torch.dtype) -> list[Tensor | None]:
        scales, shifts = zip(*self._norm_grads, strict=True)
        return [*split_like(self._weight_grads.to(dtype), self._weights), *scales, *shifts]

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
