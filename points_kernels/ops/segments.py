"""Reduction of runs of rows, and its reverse. Segment `s` is the rows from `indptr[s]` up to `indptr[s + 1]`.

Both ops take floats and int64 pointers, which must ascend within the rows but need not span them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.derivatives import product_rule
from .._core.library import define, derivative_of

_EXTREMES = ("max", "min")


@define("segment_csr(Tensor features, Tensor indptr, str reduce) -> (Tensor, Tensor)")
def segment_csr(features: Tensor, indptr: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """`[S, C]` of `[N, C]`, and either the row of each extreme or how many rows each segment has.

    Unlike in `scatter`, a row must beat the dtype's finite limit to be an extreme, so NaN never is. Where no
    row does, the result is 0 and its row is -1.
    """
    segments, channels = torch.sym_max(indptr.shape[0] - 1, 0), features.shape[1]
    traced = channels if reduce in _EXTREMES else 1
    return features.new_empty(segments, channels), indptr.new_empty(segments, traced)


@define(
    "gather_csr(Tensor values, Tensor indptr, SymInt rows, bool mean=False, Tensor? winners=None) -> Tensor"
)
def gather_csr(
    values: Tensor, indptr: Tensor, rows: int, mean: bool = False, winners: Tensor | None = None
) -> Tensor:
    """`[rows, C]` of `[S, C]`: each row gets its segment's values, or zeros if it has none.

    With `mean` they are divided among the segment's rows. With `winners`, each goes to that one row instead.
    """
    return values.new_empty(rows, values.shape[1])


def _reduce_again(features: Tensor, indptr: Tensor, mean: bool, winners: Tensor | None) -> Tensor:
    """A reduction whose winners are settled, which is the transpose of `gather_csr`."""
    if winners is None:
        return segment_csr(features, indptr, "mean" if mean else "sum")[0]
    return pad(features, (0, 0, 1, 0)).gather(0, winners + 1)  # row -1 becomes a row of zeros


@derivative_of(segment_csr)
class SegmentCsr(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        features, indptr, reduce = inputs
        ctx.rows, ctx.mean = features.shape[0], reduce == "mean"
        ctx.save_for_backward(indptr, output[1] if reduce in _EXTREMES else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        indptr, winners = ctx.saved_tensors
        return gather_csr(grad, indptr, ctx.rows, ctx.mean, winners), None, None

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        _, indptr, reduce = inputs
        winners = output[1] if reduce in _EXTREMES else None
        return _reduce_again(tangents[0], indptr, reduce == "mean", winners), None


@derivative_of(gather_csr)
class GatherCsr(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, indptr, _, ctx.mean, winners = inputs
        ctx.save_for_backward(indptr, winners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indptr, winners = ctx.saved_tensors
        return _reduce_again(grad, indptr, ctx.mean, winners), None, None, None, None

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        return product_rule(gather_csr, inputs, tangents)
