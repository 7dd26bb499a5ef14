"""A whole MLP in one kernel, on the CPU. For eager mode: these ops have no derivatives of their own.

include/args/mlp.h describes the arguments that they share.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.dtypes import acc_dtype
from .._core.library import define, dynamic_size

_MLP_SCHEMA = (
    "Tensor? x, Tensor? xyz, Tensor? centres, Tensor? idx, float unit, Tensor[] weights, Tensor?[] norms,"
    " float[] eps"
)


class MlpArguments(NamedTuple):
    x: Any
    xyz: Tensor | None
    centres: Tensor | None
    idx: Tensor | None
    unit: float
    weights: Sequence[Tensor]
    norms: Sequence[Tensor | None]
    eps: Sequence[float]

    def result(self) -> Tensor:
        rows = self.x if self.idx is None else self.idx
        return self.weights[0].new_empty(rows.shape[0], self.weights[-1].shape[0])

    def sums(self, *shape: int) -> Tensor:
        return self.weights[0].new_empty(shape, dtype=acc_dtype(self.weights[0].dtype))

    def two_for_each_channel(self) -> Tensor:
        return self.sums(2, sum(weight.shape[0] for weight in self.weights))


@define(f"mlp({_MLP_SCHEMA}) -> Tensor")
def mlp(*arguments: Any) -> Tensor:
    """With the norms' given statistics."""
    return MlpArguments(*arguments).result()


@define(f"train_mlp({_MLP_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)")
def train_mlp(*arguments: Any) -> tuple[Tensor, ...]:
    """The result; the means and biased variances that it found; and the two tensors that `mlp_grad` needs."""
    given = MlpArguments(*arguments)
    result = given.result()
    winners = given.sums(0 if given.idx is None else result.shape[0], result.shape[1])
    return result, given.two_for_each_channel(), result.new_empty(dynamic_size()), winners


@define(
    f"mlp_grad(Tensor grad, Tensor kept, Tensor winners, bool wants_rows, {_MLP_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def mlp_grad(
    grad: Tensor, kept: Tensor, winners: Tensor, wants_rows: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    """Gives four things, of which the first two have no rows unless it `wants_rows`.

    1. The gradient of `x`; or with balls, that of the first product, with a row for each distinct neighbour.
    2. With balls, those neighbours' points.
    3. The weights' gradients, each transposed, and all joined.
    4. The gradients of all the norms' weights, and then of all their biases.
    """
    given = MlpArguments(*arguments)
    points: Any
    if given.idx is None:
        points, shape = 0, (given.x.shape[0] if wants_rows else 0, given.x.shape[1])
    else:
        points = dynamic_size() if wants_rows else 0
        shape = points, given.weights[0].shape[0]
    return (
        grad.new_empty(shape),
        grad.new_empty(points, 1, dtype=torch.int64),
        given.sums(sum(weight.numel() for weight in given.weights)),
        given.two_for_each_channel(),
    )
