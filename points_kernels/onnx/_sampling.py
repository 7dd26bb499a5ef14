"""Farthest point sampling, of all the clouds at once."""

import math

from ._arrays import (
    append,
    arange,
    counts_of,
    full,
    greatest,
    is_finite,
    look_up,
    positions,
    squared_distance,
    where,
)
from ._graph import DOUBLE, INT64, Value, branch, loop, op, scalar
from ._guards import forbid
from ._sampling_rounds import sample_in_rounds
from ._tiles import planes_of

_OP = "furthest_point_sample"

# With fewer picks or points, cutting tiles and testing them costs more than it saves.
_ROUNDS_FROM_PICKS, _ROUNDS_FROM_POINTS = 512, 2048


def _sample_in_turn(planes: list[Value], gaps: Value, first: Value, steps: Value) -> Value:
    """One loop over the picks, each of which measures every point."""
    clouds = first.size()
    taken = full(-1, gaps.dtype, clouds, 1)

    def pick_next(_: Value, gaps: Value, pick: Value) -> list[Value]:
        picked = [op.GatherElements(plane, pick, axis=1) for plane in planes]
        gaps = op.ScatterElements(gaps.minimum(squared_distance(planes, picked)), pick, taken, axis=1)
        return [gaps, op.ArgMax(gaps, axis=1), op.Identity(pick)]

    return op.Transpose(loop(steps, pick_next, gaps, first)[2].reshape(steps, clouds))


def _sample(planes: list[Value], start: Value, steps: Value) -> Value:
    """`[B, steps]` picks among `[B, N]` points, with -1 once a cloud's finite ones run out."""
    finite = is_finite(planes)
    planes = [where(finite, plane, 0) for plane in planes]
    counts = op.ReduceSum(finite.to(INT64), [1], keepdims=0)
    # Each point's distance from the picks so far, or -1 if it cannot be picked.
    gaps = where(finite, planes[0].like(math.inf), -1)
    start = start.unsqueeze(1)
    first = where(op.GatherElements(finite, start, axis=1), start, op.ArgMax(gaps, axis=1))
    picks = branch(
        (steps >= _ROUNDS_FROM_PICKS) & (greatest(counts) >= steps.maximum(_ROUNDS_FROM_POINTS)),
        lambda: sample_in_rounds(planes, finite, counts, first, steps),
        lambda: _sample_in_turn(planes, gaps, first, steps),
    )
    return where(arange(steps) < counts.unsqueeze(1), picks, -1)


def furthest_point_sample(
    xyz: Value,
    offsets: Value | None,
    start: Value,
    npoint: int | Value,
    ratio: float | None,
    pick_offsets: Value | None = None,
) -> Value:
    dense = offsets is None
    if offsets is None:
        offsets = arange(xyz.size() + 1) * xyz.size(1)
    sizes, first_rows = counts_of(offsets), offsets.slice(0, -1).unsqueeze(1)
    if pick_offsets is not None:
        wanted = counts_of(pick_offsets)
    elif ratio is not None:  # as `picks_at_ratio` in include/args/sampling.h
        share = sizes.to(DOUBLE) * ratio
        wanted = op.Ceil(share - share * 2**-50).to(INT64)  # the optimiser takes 1 - 2**-50 for 1
    else:
        wanted = op.Expand(scalar(npoint), op.Shape(sizes))
    has_points = sizes > 0
    start = start + forbid(has_points & (wanted > sizes), f"{_OP}: npoint must be at most each cloud's size")
    start = start + forbid(has_points & ((start < 0) | (start >= sizes)), f"{_OP}: start is out of range")

    # Every cloud is padded with NaN to the size of the largest.
    places = arange(greatest(sizes).maximum(1))
    rows = where(places < sizes.unsqueeze(1), first_rows + places, -1)
    planes = [look_up(append(plane, math.nan), rows) for plane in planes_of(xyz, _OP)]
    picks = _sample(planes, where(has_points, start, 0), scalar(npoint) if dense else greatest(wanted))
    if dense:
        return picks
    is_wanted = arange(picks.size(1)) < wanted.unsqueeze(1)
    return where(picks >= 0, picks + first_rows, -1).reshape(-1).at(positions(is_wanted.reshape(-1)))
