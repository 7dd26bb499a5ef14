"""Interpolation.

`interpolate`, `spread` and `neighbour_dot` are the three partial derivatives of one form, linear in each of
features, weights and per-query values. So each one's gradients are the other two, to any order.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import Checker, Shape
from .._core.derivatives import product_rule
from .._core.dtypes import FLOATS, acc_dtype
from .._core.library import define, derivative_of
from .search import SearchInput, check_search, nearest

_LEAST_DIST2 = 1e-16  # as in include/args/distances.h


def feature_rows(features: Tensor) -> int:
    return features.shape[2 if features.dim() == 3 else 0]


def _with_rows(features: Tensor, rows: int) -> Tensor:
    shape = (*features.shape[:2], rows) if features.dim() == 3 else (rows, features.shape[1])
    return features.new_empty(shape)


@define("interpolate(Tensor features, Tensor idx, Tensor weight) -> Tensor")
def interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    return _with_rows(features, idx.shape[-2])


@define("spread(Tensor values, Tensor idx, Tensor? weight, SymInt size, bool ordered, bool narrow) -> Tensor")
def _spread(values: Tensor, idx: Tensor, weight: Tensor | None, size: int, *modes: bool) -> Tensor:
    """`ordered` means deterministic. Stored programs pass `narrow`, which does nothing."""
    return _with_rows(values, size)


def spread(values: Tensor, idx: Tensor, weight: Tensor | None, size: int) -> Tensor:
    """A scatter-add of each query's weighted values into its neighbours' rows."""
    return _spread(values, idx, weight, size, torch.are_deterministic_algorithms_enabled(), False)


def spread_slots(values: Tensor, idx: Tensor, size: int) -> Tensor:
    """Adds packed `[M, K, C]` values into the rows that `[M, K]` indices name."""
    slots = idx.shape[0] * idx.shape[1]
    return spread(values.reshape(slots, values.shape[2]), idx.reshape(slots, 1), None, size)


@define("neighbour_dot(Tensor features, Tensor idx, Tensor values) -> Tensor")
def neighbour_dot(features: Tensor, idx: Tensor, values: Tensor) -> Tensor:
    """Dots each query's values with each of its neighbours' features."""
    return features.new_empty(idx.shape, dtype=acc_dtype(features.dtype))


class _SavesInputs(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        # `first` serves only the gradient of `second`, so it is not kept unless that is wanted.
        first, idx, second = inputs[:3]
        ctx.save_for_backward(first if second is not None and second.requires_grad else None, idx, second)
        ctx.rows = feature_rows(first)


@derivative_of(interpolate)
class Interpolate(_SavesInputs):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, idx, weight = ctx.saved_tensors
        return (
            spread(grad, idx, weight, ctx.rows) if ctx.needs_input_grad[0] else None,
            None,
            None if features is None else neighbour_dot(features, idx, grad),
        )

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        return product_rule(interpolate, inputs, tangents)


@derivative_of(_spread)
class Spread(_SavesInputs):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, idx, weight = ctx.saved_tensors
        if weight is None:
            weight = torch.ones_like(idx, dtype=acc_dtype(grad.dtype))
        grad_values = interpolate(grad, idx, weight) if ctx.needs_input_grad[0] else None
        grad_weight = None if values is None else neighbour_dot(grad, idx, values)
        return grad_values, None, grad_weight, None, None, None

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        return product_rule(_spread, inputs, tangents)


@derivative_of(neighbour_dot)
class NeighbourDot(_SavesInputs):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, idx, values = ctx.saved_tensors
        return (
            spread(values, idx, grad, ctx.rows) if ctx.needs_input_grad[0] else None,
            None,
            None if features is None else interpolate(features, idx, grad),
        )

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        return product_rule(neighbour_dot, inputs, tangents)


def check_indexed(
    check: Checker, features: Tensor, dtypes: tuple[torch.dtype, ...], idx: Tensor, per_cloud: Shape
) -> Tensor:
    """Checks features in either layout and the indices into them, which it returns as int64."""
    check.tensor("features", features, dtypes, ("B", "C", "N"), ("N", "C"))
    return check.indices("idx", idx, (*features.shape[:-2], *per_cloud))


def weighted_sum(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float64 and features.dtype != torch.float64:  # weights never lose precision
        return interpolate(features.double(), idx, weight).to(features.dtype)
    return interpolate(features, idx, weight.to(acc_dtype(features.dtype)))


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """Sums the features of each centre's neighbours, with weights that you give.

    Despite the name, there may be any number of neighbours. Index -1 adds nothing.

    Args:
        features: Dense `[B, C, N]` or packed `[N, C]`.
        idx: The `K` neighbours of each of `M` centres, `[B, M, K]` or `[M, K]`.
        weight: Each neighbour's weight, shaped like `idx`, in any float dtype. The weights are used as they
            are, without normalising, and get a gradient.

    Returns:
        `[B, C, M]` or `[M, C]`, in the features' dtype.

    Example:
        >>> features, idx = torch.tensor([[4.0], [8]]), torch.tensor([[0, 1]])
        >>> three_interpolate(features, idx, torch.tensor([[0.75, 0.25]]))
        tensor([[5.]])
    """
    check = Checker("three_interpolate")
    idx = check_indexed(check, features, FLOATS, idx, ("M", "K"))
    return weighted_sum(features, idx, check.tensor("weight", weight, FLOATS, idx.shape))


@define("inverse_distance_weights(Tensor dist2) -> Tensor")
def _inverse_distance_weights(dist2: Tensor) -> Tensor:
    return dist2.new_empty(dist2.shape)


def _relative(changes: Tensor, dist2: Tensor) -> Tensor:
    """`changes / dist2`; but 0 in a spare slot, and where the kernel clamps the distance."""
    free = dist2 > _LEAST_DIST2
    return torch.where(free, changes / torch.where(free, dist2, 1), 0)


def _weighted_deviations(values: Tensor, weights: Tensor) -> Tensor:
    """The nearest point may have nearly all the weight. Measuring from its value avoids cancellation."""
    values = values - values[:, :1]
    return weights * (values - (weights * values).sum(1, keepdim=True))


@derivative_of(_inverse_distance_weights, in_backward=False)
class InverseDistanceWeights(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
        dist2, weights = ctx.saved_tensors
        return (-_relative(_weighted_deviations(grad, weights), dist2),)

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        [dist2] = inputs
        return -_weighted_deviations(_relative(tangents[0], dist2), _inverse_distance_weights(dist2))


def nearest_with_weights(
    check: Checker, clouds: SearchInput, k: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The `k` nearest, and weights for features of `dtype` that add up to 1, by inverse squared distance."""
    idx, dist2 = nearest(check, clouds, k)
    dist2 = dist2.to(torch.promote_types(dist2.dtype, dtype))
    return idx, _inverse_distance_weights(dist2.flatten(0, -2)).view(dist2.shape)


def knn_interpolate(
    features: Tensor,
    x: Tensor,
    y: Tensor,
    k: int = 3,
    *,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
) -> Tensor:
    """Carries features from `x` onto `y`, weighting the `k` nearest by inverse squared distance.

    A point of `y` that has no neighbour gets zeros. The features and both sets of positions get gradients.

    Args:
        features: Dense `[B, C, N]` or packed `[N, C]`.
        x: The positions that the features belong to, `[B, N, D]` or `[N, D]`.
        y: The positions at which features are wanted, `[B, M, D]` or `[M, D]`.
        k: The number of neighbours to blend.
        batch_x, batch_y: The ascending cloud ids of packed points, `[N]` and `[M]`. Give both or neither.

    Returns:
        `[B, C, M]` or `[M, C]`, in the features' dtype.

    Example:
        >>> knn_interpolate(torch.tensor([[4.0], [8]]), torch.tensor([[0.0], [2]]), torch.tensor([[1.0]]))
        tensor([[6.]])
    """
    check = Checker("knn_interpolate")
    clouds = check_search(check, x, y, batch_x, batch_y, "D", detach=False)
    check.tensor(
        "features", features, FLOATS, (x.shape[0], "C", x.shape[1]) if x.dim() == 3 else (x.shape[0], "C")
    )
    return weighted_sum(features, *nearest_with_weights(check, clouds, k, features.dtype))
