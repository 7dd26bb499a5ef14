"""Reduction of rows into groups."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.checks import Checker
from .._core.dtypes import FLOATS, acc_dtype
from .._core.library import define, derivative_of
from .gather import take_rows

REDUCTIONS = ("sum", "mean", "max", "min")
_EXTREMES = ("max", "min")


@define("scatter(Tensor features, Tensor index, SymInt size, str reduce) -> (Tensor, Tensor)")
def _scatter(features: Tensor, index: Tensor, size: int, reduce: str) -> tuple[Tensor, Tensor]:
    """The result, and what backward needs: the row of each extreme, or how many rows met."""
    channels = features.shape[1]
    return features.new_empty(size, channels), index.new_empty(size, channels if reduce in _EXTREMES else 1)


@derivative_of(_scatter)
class Scatter(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _, index, _, ctx.reduce = inputs
        ctx.save_for_backward(index, output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        index, arg_or_count = ctx.saved_tensors
        if ctx.reduce in _EXTREMES:  # empty groups name row -1, and land in a row that is dropped
            rows = grad.new_zeros(index.shape[0] + 1, grad.shape[1]).scatter(0, arg_or_count + 1, grad)
            return rows[1:], None, None, None
        if ctx.reduce == "mean":  # counts need more digits than half has
            grad = (grad / arg_or_count.clamp(min=1).to(acc_dtype(grad.dtype))).to(grad.dtype)
        return take_rows(grad, index, "scatter"), None, None, None

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        _, index, size, reduce = inputs
        if reduce in _EXTREMES:  # row -1 becomes a row of zeros
            return pad(tangents[0], (0, 0, 1, 0)).gather(0, output[1] + 1), None
        return _scatter(tangents[0], index, size, reduce)[0], None


@overload
def scatter(
    features: Tensor, index: Tensor, size: int, reduce: str = ..., *, return_arg: Literal[False] = ...
) -> Tensor: ...
@overload
def scatter(
    features: Tensor, index: Tensor, size: int, reduce: str = ..., *, return_arg: Literal[True]
) -> tuple[Tensor, Tensor]: ...
@overload
def scatter(
    features: Tensor, index: Tensor, size: int, reduce: str = ..., *, return_arg: bool
) -> Tensor | tuple[Tensor, Tensor]: ...
def scatter(
    features: Tensor, index: Tensor, size: int, reduce: str = "mean", *, return_arg: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Reduces the rows that share an index. Index -1 is skipped, and an empty group gives zeros.

    Args:
        features: `[N]`, `[N, C]` or `[N, ...]`.
        index: `[N]`, each row's group, in any order.
        size: The number of groups.
        reduce: `"sum"`, `"mean"`, `"max"` or `"min"`. A tied extreme sends its gradient to the lowest row.
        return_arg: With `"max"` or `"min"`, also returns the row that each extreme came from.

    Returns:
        `[size, ...]`, in the features' dtype. With `return_arg`, that and int64 rows of the same shape: the
        lowest among equals, the first NaN if there is one, and -1 for an empty group.

    Example:
        >>> scatter(torch.tensor([[1.0], [5], [3]]), torch.tensor([0, -1, 0]), 2).tolist()
        [[2.0], [0.0]]
        >>> _, rows = scatter(torch.tensor([[1.0], [5]]), torch.tensor([0, 0]), 2, "max", return_arg=True)
        >>> rows.tolist()
        [[1], [-1]]
    """
    check = Checker("scatter")
    row_shape = features.shape[1:] if isinstance(features, Tensor) else ()
    check.tensor("features", features, FLOATS, ("N", *row_shape))
    index = check.indices("index", index, features.shape[:1])
    size = check.integer("size", size, 0)
    check.choice("reduce", reduce, REDUCTIONS)
    if return_arg and reduce not in _EXTREMES:
        raise check.error(f"return_arg needs reduce to be 'max' or 'min', got {reduce!r}")
    if len(row_shape) == 1:
        out, arg = _scatter(features, index, size, reduce)
    else:
        out, arg = _scatter(features.reshape(features.shape[0], math.prod(row_shape)), index, size, reduce)
        out = out.reshape(size, *row_shape)
    return (out, arg.reshape(out.shape)) if return_arg else out
