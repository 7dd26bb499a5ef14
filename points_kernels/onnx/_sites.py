"""Sorted sets of voxel sites. A site's key numbers the cells of a box that is measured as the graph runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ._arrays import (
    columns,
    counts_of,
    full,
    is_finite,
    positions,
    run_starts,
    running_total,
    sort,
)
from ._graph import DOUBLE, INT32, INT64, Value, op
from ._guards import checked_batch, forbid

_MAX_CELLS = 2**62


def corners(sites: Value) -> tuple[Value, Value]:
    """The lowest value of each column and the highest, or zeros if there is no row."""
    filler = full(0, sites.dtype, (1 - sites.size()).maximum(0), sites.size(1))
    sites = op.Concat(sites, filler, axis=0)
    return op.ReduceMin(sites, [0], keepdims=0).to(INT64), op.ReduceMax(sites, [0], keepdims=0).to(INT64)


class Box(NamedTuple):
    low: Value
    steps: Value
    """What a step along each column adds to a key."""

    @staticmethod
    def between(low: Value, high: Value) -> "Box":
        extent = high - low + 1
        cells = op.ReduceProd(extent.to(DOUBLE), keepdims=0)
        extent = extent + forbid(cells >= _MAX_CELLS, "coords must fit a box of under 2^62 cells")
        _, x, y, z = op.Split(extent, [1, 1, 1, 1], outputs=4)
        return Box(low, op.Concat(x * y * z, y * z, z, [1], axis=0))

    def keys(self, sites: Value) -> Value:
        """They ascend with (batch, x, y, z)."""
        return self.shifts(sites.to(INT64) - self.low)

    def shifts(self, moves: Value) -> Value:
        """What each of the int64 `[N, 4]` moves adds to a key."""
        return op.MatMul(moves, self.steps.unsqueeze(1)).reshape(-1)


def as_moves(offsets: Value) -> Value:
    """`[taps, 3]` offsets, with a batch column of zeros."""
    return op.Pad(offsets.to(INT64), [0, 1, 0, 0])


def _exceeds_int32(values: Value) -> Value:
    return (values < -(2**31)) | (values > 2**31 - 1)


def sort_sites(coords: Value, box: Sequence[int] | None = None) -> tuple[Value, Value, Value]:
    low, high = corners(coords)
    low = low + forbid(low.rows(0) < 0, "coords must have batch ids of at least 0")
    keys, order = sort(Box.between(low, high).keys(coords))
    return coords.rows(order), order.to(INT32), op.Size(positions(~run_starts(keys)))


def reach_sites(
    coords: Value,
    offsets: Value,
    up: list[int],
    down: list[int],
    exact: bool,
    box: Sequence[int] | None = None,
) -> Value:
    # Offset by offset, which leaves long sorted runs for the sort. Column by column, which is faster.
    starts, moves = columns(coords.to(INT64), 4), columns(as_moves(offsets), 4)
    planes = [
        (start * factor + move.unsqueeze(1)).reshape(-1)
        for start, factor, move in zip(starts, [1, *up], moves, strict=True)
    ]
    for axis, step in enumerate(down, 1):
        if step == 1:
            continue
        remainders = planes[axis] % step
        planes[axis] = (planes[axis] - remainders) / step
        if exact:
            kept = positions(remainders.equals(0))
            planes = [plane.at(kept) for plane in planes]
    sites = op.Transpose(op.Concat(*(plane.unsqueeze(0) for plane in planes), axis=0))
    low, high = corners(sites)
    low = low + forbid(_exceeds_int32(low) | _exceeds_int32(high), "an output coordinate is beyond int32")
    keys, order = sort(Box.between(low, high).keys(sites))
    return sites.to(INT32).rows(order.at(positions(run_starts(keys))))


def voxelize(points: Value, batch: Value | None, size: Any, origin: Any) -> tuple[Value, ...]:
    """`size` and `origin` are lists or tensors."""
    kept = positions(is_finite(columns(points, 3)))
    cells = op.Floor((points.rows(kept).to(DOUBLE) - origin) / size)
    ids = full(0, INT64, kept.size()) if batch is None else checked_batch(batch, "voxelize").at(kept)
    ids = ids + forbid(_exceeds_int32(cells), "voxelize: a cell is beyond int32")
    ids = ids + forbid(_exceeds_int32(ids), "voxelize: a batch id is beyond int32")
    sites = op.Concat(ids.to(INT32).unsqueeze(1), cells.to(INT32), axis=1)

    keys, order = sort(Box.between(*corners(sites)).keys(sites))
    is_first, rows = run_starts(keys), kept.at(order)
    starts = positions(is_first)
    inverse = op.ScatterElements(full(-1, INT64, points.size()), rows, running_total(is_first) - 1)
    counts = counts_of(op.Concat(starts, op.Shape(rows), axis=0))
    return sites.rows(order.at(starts)), inverse, rows.at(starts), counts
