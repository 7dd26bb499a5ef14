"""Exact farthest point sampling of large clouds, in rounds that each make several picks.

A point's gap is its squared distance from the picks so far. Points rank by gap, and then by lowest index. A
cloud is cut into tiles, and each tile's best point is a candidate. It touches a tile if it is nearer to that
tile's box than the tile's greatest gap; picking it changes no other tile.

A candidate that touches no better candidate's tile is safe. No earlier pick can shrink its gap, nor can it
shrink theirs, so it may be picked out of turn. Sorting the picks by their gaps then restores their order.
"""

import math

from ._arrays import append, arange, look_up, offsets_of, positions, squared_distance, top, where
from ._graph import FLOAT, Value, constant, loop_while, op, vector

# The fan-out at each level of a k-d tree. More tiles need fewer rounds, but a round tests every pair of them.
_SPLITS = 4, 4, 3
_TILES = math.prod(_SPLITS)


def _kd_tiles(planes: list[Value]) -> Value:
    """`[B, tiles, size]` indices into `[B, tiles * size]` points. They ascend within a tile."""
    clouds = planes[0].size()
    order, parts = op.Expand(arange(planes[0].size(1)), op.Shape(planes[0])), clouds
    for split in _SPLITS:
        axes = [op.GatherElements(plane, order, axis=1).reshape(parts, 1, -1) for plane in planes]
        points = op.Concat(*axes, axis=1)
        extents = op.ReduceMax(points, [2], keepdims=0) - op.ReduceMin(points, [2], keepdims=0)
        widest = op.GatherND(points, op.ArgMax(extents, axis=1), batch_dims=1)
        along = top(widest, widest.size(1))[1]
        order = op.GatherElements(order.reshape(parts, -1), along, axis=1).reshape(clouds, -1)
        parts = parts * split
    order = order.reshape(clouds, _TILES, -1)
    return top(order, order.size(2))[0]


def _merits(gaps: Value, indices: Value) -> Value:
    """Numbers each cloud's `[B, tiles, 1]` candidates from 1 for the worst."""
    by_index = top(indices, _TILES, axis=1)[1]
    by_gap = top(op.GatherElements(gaps, by_index, axis=1), _TILES, largest=True, axis=1)[1]
    merits = op.Expand(constant([[merit] for merit in range(_TILES, 0, -1)], FLOAT), op.Shape(gaps))
    return op.ScatterElements(merits, op.GatherElements(by_index, by_gap, axis=1), merits, axis=1)


def _pick(planes: list[Value], indices: Value, gaps: Value, wanted: Value) -> Value:
    """Runs the rounds on `[B, tiles, size]` points. Returns the gaps, with those of the picks negated."""
    shape, size, by_tile = op.Shape(gaps), gaps.size(2), vector(-1, 1, _TILES)
    lows = [op.Reshape(op.ReduceMin(plane, [2]), by_tile) for plane in planes]
    highs = [op.Reshape(op.ReduceMax(plane, [2]), by_tile) for plane in planes]
    tiles, slots = [plane.reshape(-1, size) for plane in planes], arange(op.Size(gaps)).reshape(-1, size)
    enough = wanted.to(FLOAT)

    def pick_safe(gaps: Value) -> list[Value]:
        slot = op.ArgMax(gaps, axis=2)
        gap, index, *candidate = (op.GatherElements(of, slot, axis=2) for of in (gaps, indices, *planes))
        on_box = [at.maximum(low).minimum(high) for at, low, high in zip(candidate, lows, highs, strict=True)]
        touches = squared_distance(on_box, candidate) < op.Reshape(gap, by_tile)
        merit = _merits(gap, index)
        is_safe = op.ReduceMax(touches.to(FLOAT) * op.Reshape(merit, by_tile), [2]).equals(merit)

        safe = positions(is_safe.reshape(-1))
        pairs = op.NonZero(touches.reshape(-1, _TILES).rows(safe))
        picked = safe.at(pairs.rows(0))
        touched = picked / _TILES * _TILES + pairs.rows(1)
        picks = [at.reshape(-1, 1).rows(picked) for at in candidate]
        dist2 = squared_distance([tile.rows(touched) for tile in tiles], picks)
        flat = [part.reshape(-1) for part in (gaps, slots.rows(touched), dist2)]
        gaps = op.Reshape(op.ScatterElements(*flat, reduction="min"), shape)
        gaps = op.ScatterElements(gaps, slot, where(is_safe, -gap, math.inf), axis=2, reduction="min")

        # A pick's turn has come once its gap exceeds every gap that is left.
        best = op.ReduceMax(gap, [1])
        in_turn = op.ReduceSum((gaps < -best).to(FLOAT), [1, 2])
        is_short = (in_turn < enough) & (best > 0)
        return [op.ReduceMax(is_short.to(FLOAT), keepdims=0) > 0, gaps]

    return loop_while(wanted, pick_safe, gaps)[0]  # the best candidate is always safe


def sample_in_rounds(planes: list[Value], finite: Value, counts: Value, first: Value, steps: Value) -> Value:
    """`[B, steps]` picks among the `counts[B]` finite points of `[B, N]`, from `first[B, 1]` on.

    Some cloud must have `steps` finite points. One with fewer ends in picks that mean nothing.
    """
    clouds, points = finite.size(), finite.size(1)
    # Each cloud repeats its finite points to fill all the tiles. A repeat has no gap, and is never picked.
    places, sizes = arange((points + _TILES - 1) / _TILES * _TILES), counts.unsqueeze(1)
    ranks = offsets_of(counts).slice(0, -1).unsqueeze(1) + places % sizes.maximum(1)
    rows = look_up(append(positions(finite.reshape(-1)), 0), ranks) % points
    is_open = (places < sizes) & ~rows.equals(first)
    start = [op.GatherElements(plane, first, axis=1) for plane in planes]
    planes = [op.GatherElements(plane, rows, axis=1) for plane in planes]
    gaps = where(is_open, squared_distance(planes, start), 0)

    tiles = _kd_tiles(planes)
    order = tiles.reshape(clouds, -1)
    *planes, tiled_gaps = (
        op.Reshape(op.GatherElements(values, order, axis=1), op.Shape(tiles)) for values in (*planes, gaps)
    )
    tiled_gaps = _pick(planes, tiles, tiled_gaps, steps)
    gaps = op.ScatterElements(gaps, order, tiled_gaps.reshape(clouds, -1), axis=1)

    # After the picks come the points that coincide with one, which have no gap.
    later = top(where(is_open, gaps, math.inf), steps - 1)[1]
    return op.Concat(first, op.GatherElements(rows, later, axis=1), axis=1)
