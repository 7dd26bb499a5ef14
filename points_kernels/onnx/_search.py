"""Exact neighbour searches.

A loop takes one tile of centres at a time, and compares it with the points that are near enough to its
bounding box. Rounding is monotonic, so a point's distance from the box is at most that from any centre in it.
The points keep their order throughout, which sends each tie to the lowest index.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ._arrays import (
    append,
    arange,
    full,
    is_finite,
    look_up,
    positions,
    search_sorted,
    squared_distance,
    top,
    where,
)
from ._graph import FLOAT, INT64, Value, loop, op, scalar, vector
from ._guards import checked_batch, forbid
from ._tiles import Tiles, planes_of

# A smaller tile has fewer points near it, and each tile costs some fifty nodes.
_BALL_TILE, _KNN_TILE = 64, 128


class _Tile(NamedTuple):
    """What one step of the loop sees."""

    centres: list[Value]
    """`[size, 1]` for each axis."""
    points: list[Value]
    """The whole support, and last a point at infinity."""
    first: Value
    """Where the tile's cloud starts in the support."""
    gaps: Value
    """The squared distance from each of the cloud's points to the tile's box."""
    filler: Value
    """-1 for each slot, so that there are always enough points to choose from."""

    def within(self, reach: Value) -> tuple[Value, Value]:
        """The points within that squared distance of the box, and `[size, points]` distances to them."""
        near = op.Concat(positions(self.gaps <= reach) + self.first, self.filler, axis=0)
        return near, squared_distance(self.centres, [plane.at(near) for plane in self.points])


def _batch_ids(points: Value, batch: Value | None, caller: str) -> Value:
    if len(points.shape) == 3:
        return op.Expand(arange(points.size()).unsqueeze(1), op.Shape(points, end=2)).reshape(-1)
    return full(0, INT64, points.size()) if batch is None else checked_batch(batch, caller)


def _search(
    clouds: tuple[Value, Value, Value | None, Value | None],
    slots: Value,
    tile_size: int,
    choose: Callable[[_Tile], Value],
    caller: str,
) -> tuple[Value, Value]:
    """`choose` gives a tile's `[size, slots]` neighbours. Spare slots come back as -1, in both results."""
    x, y, batch_x, batch_y = clouds
    ids_x, ids_y = _batch_ids(x, batch_x, caller), _batch_ids(y, batch_y, caller)
    if (batch_x is None) != (batch_y is None):
        lone = ids_y if batch_x is None else ids_x
        ids_y = ids_y + forbid(lone > 0, f"{caller}: batch ids above 0 need both batch vectors")

    points, centres = planes_of(x, caller), planes_of(y, caller)
    kept, is_centre = positions(is_finite(points)), is_finite(centres)
    points, ids_x = [append(plane.at(kept), math.inf) for plane in points], ids_x.at(kept)
    centres = [where(is_centre, plane, 0) for plane in centres]

    tiles = Tiles.of(centres, ids_y, tile_size)
    tiled = [look_up(plane, tiles.members).unsqueeze(2) for plane in centres]
    begins, ends = (search_sorted(ids_x, tiles.clouds, right=right).unsqueeze(1) for right in (False, True))
    filler = full(-1, INT64, slots)

    def search_tile(tile: Value) -> list[Value]:
        begin, end = begins.rows(tile), ends.rows(tile)
        own, cloud = [plane.rows(tile) for plane in tiled], [op.Slice(plane, begin, end) for plane in points]
        on_box = [
            plane.maximum(op.ReduceMin(side, keepdims=0)).minimum(op.ReduceMax(side, keepdims=0))
            for plane, side in zip(cloud, own, strict=True)
        ]
        return [choose(_Tile(own, points, begin, squared_distance(cloud, on_box), filler))]

    [found] = loop(begins.size(), search_tile)
    found = found.reshape(op.Size(tiles.members), slots).rows(tiles.places)
    found = (found + 1) * is_centre.to(INT64).unsqueeze(1) - 1
    dist2 = squared_distance([plane.unsqueeze(1) for plane in centres], [look_up(p, found) for p in points])
    rows = kept % x.size(1).maximum(1) if len(x.shape) == 3 else kept
    shape = op.Concat(op.Shape(y, end=-1), vector(slots), axis=0)
    idx, dist2 = look_up(append(rows, -1), found), where(found >= 0, dist2, -1)
    return op.Reshape(idx, shape, allowzero=1), op.Reshape(dist2, shape, allowzero=1)


def knn(
    x: Value, y: Value, batch_x: Value | None, batch_y: Value | None, k: int | Value, caller: str
) -> tuple[Value, Value]:
    endless = full(math.inf, x.dtype, k)

    def choose(tile: _Tile) -> Value:
        # The points in the box, or else the k nearest to it, bound how far any centre has to look.
        closest, _ = top(op.Concat(tile.gaps, endless, axis=0), k)
        _, dist2 = tile.within(op.ReduceMax(closest))
        near, dist2 = tile.within(op.ReduceMax(top(dist2, k)[0], keepdims=0))
        return near.rows(top(dist2, k)[1])

    return _search((x, y, batch_x, batch_y), scalar(k), _KNN_TILE, choose, caller)


def _greatest_dist2(radius: float, inclusive: bool, dtype: np.dtype) -> np.floating:
    """As in include/args/search.h."""
    with np.errstate(over="ignore"):
        reach = np.square(dtype.type(radius))
    if inclusive:
        return reach
    return np.nextafter(reach, dtype.type(0)) if reach > 0 else dtype.type(-1)


def ball_query(
    x: Value,
    y: Value,
    batch_x: Value | None,
    batch_y: Value | None,
    radius: float,
    nsample: int | Value,
    sort: bool,
    inclusive: bool = True,
) -> tuple[Value, Value]:
    reach = x.like(_greatest_dist2(radius, inclusive, x.dtype.numpy()))

    def choose(tile: _Tile) -> Value:
        near, dist2 = tile.within(reach)
        if sort:
            nearest, chosen = top(dist2, nsample)
            is_hit = nearest <= reach
        else:
            is_hit, chosen = top((dist2 <= reach).to(FLOAT), nsample, largest=True)
        return look_up(near + 1, chosen) * is_hit.to(INT64) - 1

    idx, dist2 = _search((x, y, batch_x, batch_y), scalar(nsample), _BALL_TILE, choose, "ball_query")
    if len(x.shape) == 3:
        idx = idx + (idx.slice(0, 1, axis=2) + 1) * (idx < 0).to(INT64)
    return idx, dist2
