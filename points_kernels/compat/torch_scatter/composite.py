"""Softmax, log-sum-exp and standard deviation within groups. They compute in at least float32."""

import math

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import acc_dtype
from ...ops.scatter import scatter
from ._groups import Groups, by_index
from ._reduce import extreme_rows, mean, sum_rows

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]

_STD_EPSILON = 1e-6


def _wide_rows(groups: Groups, src: Tensor) -> Tensor:
    if not src.is_floating_point():
        raise groups.check.error(f"src must be floating point, got {src.dtype}")
    return groups.rows(src).to(acc_dtype(src.dtype))


def _less_their_maximum(groups: Groups, src: Tensor) -> Tensor:
    """The shift cancels in a softmax, so it needs no gradient."""
    rows = _wide_rows(groups, src)
    return rows - groups.spread(extreme_rows(groups, rows.detach(), "max").values)


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """The softmax over each group, in the shape of `src`."""
    groups = by_index(Checker("scatter_softmax"), src, index, dim, None, dim_size)
    powers = _less_their_maximum(groups, src).exp()
    return groups.per_member((powers / groups.spread(sum_rows(groups, powers))).to(src.dtype))


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`, with `eps` added to each group's sum."""
    groups = by_index(Checker("scatter_log_softmax"), src, index, dim, None, dim_size)
    shifted = _less_their_maximum(groups, src)
    normaliser = (sum_rows(groups, shifted.exp()) + eps).log()
    return groups.per_member((shifted - groups.spread(normaliser)).to(src.dtype))


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """`log(sum(exp(src)))` of each group. What `out` holds is one more term; without it, -inf becomes 0."""
    groups = by_index(Checker("scatter_logsumexp"), src, index, dim, out, dim_size)
    rows = _wide_rows(groups, src)
    peak = scatter(rows.detach(), groups.ids, groups.count, "max").masked_fill(
        groups.members() == 0, -math.inf
    )
    old = torch.full_like(peak, -math.inf) if out is None else _wide_rows(groups, out)
    peak = torch.maximum(peak, old.detach())
    shift = peak.masked_fill(peak.isinf(), 0)
    sums = sum_rows(groups, (rows - groups.spread(shift)).exp()) + (old - shift).exp()
    logs = ((sums + eps).log() + shift).masked_fill(peak == -math.inf, 0 if out is None else -math.inf)
    result = groups.per_group(logs.to(src.dtype))
    return result if out is None else out.copy_(result)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each group's standard deviation. What `out` holds joins the sum of squares."""
    groups = by_index(Checker("scatter_std"), src, index, dim, out, dim_size)
    wide = src.to(acc_dtype(src.dtype))
    deviations = groups.rows(wide) - groups.spread(groups.rows(mean(groups, wide, None, "floor")))
    squares = sum_rows(groups, deviations.square())
    if out is not None:
        squares = squares + groups.rows(out)
    divisor = (groups.members() - int(unbiased)).clamp(min=1).to(wide.dtype) + _STD_EPSILON
    # The root's slope at 0 is infinite, which would make the gradient of a group of one NaN.
    flat = squares == 0
    result = groups.per_group((squares.masked_fill(flat, 1) / divisor).sqrt().masked_fill(flat, 0))
    if out is not None:
        return out.copy_(result)
    return result.to(src.dtype) if src.is_floating_point() else result
