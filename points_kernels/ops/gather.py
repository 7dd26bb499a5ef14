"""Gathering and grouping."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.derivatives import product_rule
from .._core.dtypes import POSITIONS
from .._core.library import define, derivative_of
from .batch import packed_rows
from .interpolate import check_indexed, feature_rows, spread


@define("gather(Tensor features, Tensor idx, str caller, bool low_precision_atomics=False) -> Tensor")
def gather(features: Tensor, idx: Tensor, caller: str, low_precision_atomics: bool = False) -> Tensor:
    """`caller` only labels errors. Stored programs pass `low_precision_atomics`, which does nothing."""
    if features.dim() == 3:
        return features.new_empty(*features.shape[:2], *idx.shape[1:])
    return features.new_empty(*idx.shape, features.shape[1])


@derivative_of(gather)
class Gather(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, idx, *_ = inputs
        ctx.save_for_backward(idx)
        ctx.rows = feature_rows(features)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [idx] = ctx.saved_tensors
        slots = idx.shape[-2] * idx.shape[-1]
        shape = (*grad.shape[:2], slots) if idx.dim() == 3 else (slots, grad.shape[2])
        idx = idx.reshape(*idx.shape[:-2], slots, 1)
        return spread(grad.reshape(shape), idx, None, ctx.rows), None, None, None

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        return product_rule(gather, inputs, tangents)


def take_rows(features: Tensor, rows: Tensor, caller: str) -> Tensor:
    """Packed `features[rows]`, with zeros for -1."""
    return gather(features, rows.long().unsqueeze(1), caller).squeeze(1)


def group_rows(points: Tensor, idx: Tensor, caller: str) -> Tensor:
    """Dense grouping with channels last: `[B, N, C]` and valid `[B, M, K]` indices give `[B, M, K, C]`."""
    rows = packed_rows(idx, points, caller)
    return gather(points.flatten(0, 1), rows, caller).view(*idx.shape, points.shape[2])


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """Collects the features of each centre's neighbours. Index -1 gives zeros.

    Args:
        features: Dense `[B, C, N]` or packed `[N, C]`, float or integer.
        idx: The `K` neighbours of each of `M` centres, as a search returns them: `[B, M, K]` or `[M, K]`.

    Returns:
        `[B, C, M, K]` or `[M, K, C]`, in the features' dtype.

    Example:
        >>> grouping_operation(torch.tensor([[[5.0, 6, 7]]]), torch.tensor([[[2, -1]]]))
        tensor([[[[7., 0.]]]])
    """
    check = Checker("grouping_operation")
    return gather(features, check_indexed(check, features, POSITIONS, idx, ("M", "K")), check.op)


def gather_operation(features: Tensor, idx: Tensor) -> Tensor:
    """Collects the features of chosen points. Index -1 gives zeros.

    Args:
        features: Dense `[B, C, N]` or packed `[N, C]`, float or integer.
        idx: The chosen points, `[B, M]` or `[M]`.

    Returns:
        `[B, C, M]` or `[M, C]`, in the features' dtype.

    Example:
        >>> gather_operation(torch.tensor([[[5.0, 6, 7]]]), torch.tensor([[2, -1]]))
        tensor([[[7., 0.]]])
    """
    check = Checker("gather_operation")
    idx = check_indexed(check, features, POSITIONS, idx, ("M",))
    groups = gather(features, idx.unsqueeze(-1), check.op)
    return groups.squeeze(3 if features.dim() == 3 else 1)
