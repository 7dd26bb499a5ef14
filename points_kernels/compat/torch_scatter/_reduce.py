"""The reductions, with the original's rules for integers, NaN, empty groups and `out`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import MAX_ROWS
from ..._core.dtypes import FLOATS, POSITIONS, acc_dtype
from ..._core.torch_internals import in_forward_mode, is_transformed
from ...ops.scatter import scatter
from .._common.shortcuts import can_look_at, surely
from ._groups import Groups, check_any_rank

SEGMENT_REDUCTIONS = ("sum", "add", "mean", "min", "max")


def _reduce_in_torch(groups: Groups, rows: Tensor, reduce: str, start: int | float) -> Tensor:
    """For dtypes and reductions that the native op lacks. Id -1 goes to an extra row, which is dropped."""
    ids = (groups.ids + 1)[:, None].expand_as(rows)
    result = rows.new_full((groups.count + 1, rows.shape[1]), start)
    if reduce == "sum":
        return result.scatter_add(0, ids, rows)[1:]
    return result.scatter_reduce(0, ids, rows, reduce)[1:]


def sum_rows(groups: Groups, rows: Tensor) -> Tensor:
    if rows.dtype in FLOATS:
        return scatter(rows, groups.ids, groups.count, "sum")
    return _reduce_in_torch(groups, rows, "sum", 0)


class Extremes(NamedTuple):
    values: Tensor
    winners: Tensor
    """The row that each value came from."""
    no_winner: Tensor
    """Where there is no such row. It broadcasts to the others."""


def extreme_rows(groups: Groups, rows: Tensor, reduce: str) -> Extremes:
    """Each group's extreme, which is 0 if it has no winner.

    A member must beat the dtype's finite limit to win, so NaN never does, nor the infinity past that limit.
    """
    check_any_rank(groups.check, "src", rows, POSITIONS)
    limits = torch.finfo(rows.dtype) if rows.is_floating_point() else torch.iinfo(rows.dtype)
    limit, beats, worst = (
        (limits.min, torch.gt, torch.amin) if reduce == "max" else (limits.max, torch.lt, torch.amax)
    )
    if not rows.is_floating_point():
        values = _reduce_in_torch(groups, rows, f"a{reduce}", limit)
        places = torch.arange(rows.shape[0], device=rows.device)[:, None]
        winners = _reduce_in_torch(
            groups, torch.where(rows == groups.spread(values), places, MAX_ROWS), "amin", MAX_ROWS
        )
    else:
        if can_look_at(rows):  # the native op lets NaN win, so a clean result shows clean input
            values, winners = scatter(rows, groups.ids, groups.count, reduce, return_arg=True)
            if surely(values, lambda found: beats(worst(found), limit)):
                return Extremes(values, winners, winners[:, :1] < 0)
        eligible = torch.where(beats(rows, limit), rows, limit)
        values, winners = scatter(eligible, groups.ids, groups.count, reduce, return_arg=True)
    unbeaten = values == limit
    return Extremes(values.masked_fill(unbeaten, 0), winners, unbeaten | (winners < 0))


def total(groups: Groups, src: Tensor, out: Tensor | None) -> Tensor:
    result = groups.per_group(sum_rows(groups, groups.rows(src)))
    return result if out is None else out.add_(result)


def _product_by_scan(groups: Groups, rows: Tensor) -> Tensor:
    """Plain multiplications: after each step, a sorted row holds the product of twice as many members."""
    ids, order = groups.ids.sort(stable=True)
    rows, step = rows[order], 1
    while step < len(rows):
        earlier = torch.where((ids[step:] == ids[:-step])[:, None], rows[:-step], 1)
        rows, step = torch.cat([rows[:step], rows[step:] * earlier]), 2 * step
    members = groups.members()[:, 0]
    last_rows = (members.cumsum(0) - 1).masked_fill(members == 0, len(rows))
    return torch.cat([rows, rows.new_ones(1, rows.shape[1])])[last_rows]


def product(groups: Groups, src: Tensor, out: Tensor | None) -> Tensor:
    rows = groups.rows(src.to(acc_dtype(src.dtype)) if src.is_floating_point() else src)
    if is_transformed() or in_forward_mode():  # in which torch's scattered product has a tangent of zero
        result = groups.per_group(_product_by_scan(groups, rows))
    else:
        result = groups.per_group(_reduce_in_torch(groups, rows, "prod", 1))
    # The copy is for the gradient, which needs the product even if the caller edits the result.
    return result.to(src.dtype, copy=True) if out is None else out.mul_(result)


def mean(groups: Groups, src: Tensor, out: Tensor | None, rounding: str) -> Tensor:
    """Integers are divided with `rounding`. What `out` holds joins the sum, but not the count."""
    rows = groups.rows(src)
    if rows.dtype in FLOATS and out is None:
        return groups.per_group(scatter(rows, groups.ids, groups.count, "mean"))
    if rows.dtype in FLOATS:
        rows = rows.to(acc_dtype(rows.dtype))
    sums = sum_rows(groups, rows) if out is None else sum_rows(groups, rows) + groups.rows(out)
    exact = rows.is_floating_point() or rows.is_complex()
    means = sums.div(groups.members().clamp(min=1), rounding_mode=None if exact else rounding)
    result = groups.per_group(means.to(src.dtype))
    return result if out is None else out.copy_(result)


def _fold_extremes(groups: Groups, src: Tensor, out: Tensor | None, reduce: str) -> Extremes:
    """The values are in the caller's layout, and the rest still in rows."""
    values, winners, no_winner = extreme_rows(groups, groups.rows(src), reduce)
    if out is None:
        return Extremes(groups.per_group(values), winners, no_winner)
    old = groups.rows(out)
    wins = ~no_winner & (values > old if reduce == "max" else values < old)
    return Extremes(out.copy_(groups.per_group(torch.where(wins, values, old))), winners, ~wins)


def extreme(groups: Groups, src: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Tensor]:
    """With each winner's position along the axis, or the axis's length where there is none."""
    values, places, no_winner = _fold_extremes(groups, src, out, reduce)
    if groups.lanes > 1:
        places = places % max(groups.length, 1)
    if not surely(no_winner, lambda missing: ~missing.any()):
        places = places.masked_fill(no_winner, groups.length)
    return values, groups.per_group(places)


def by_name(groups: Groups, src: Tensor, out: Tensor | None, reduce: str, rounding: str) -> Tensor:
    if reduce in ("min", "max"):
        return _fold_extremes(groups, src, out, reduce).values
    if reduce == "mean":
        return mean(groups, src, out, rounding)
    return (product if reduce == "mul" else total)(groups, src, out)
