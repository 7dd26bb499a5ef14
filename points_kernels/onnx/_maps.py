"""Kernel maps, by a hash table that settles nearly every tap with one read."""

from itertools import product

from ._arrays import arange, full, positions, search_sorted
from ._graph import INT32, INT64, Value, constant, op
from ._sites import Box, as_moves, corners

_SLOTS_PER_SITE = 16  # with fewer, more taps meet a stranger; with more, the table leaves the cache
_MAX_SLOTS = 2**30  # so that a sum of two fits int32


def _find(keys: Value, bases: Value, shifts: Value) -> tuple[Value, Value, Value]:
    """Every `keys[found] == shifts[tap] + bases[base]`, as (found, base, where each tap starts).

    They are sorted by tap and then base. Of equal keys it finds the first.
    """
    # A slot holds the rank of its key plus one, or 0 if it has no key, or -1 if it has several.
    slots = (keys.size() * _SLOTS_PER_SITE).minimum(_MAX_SLOTS) + 1
    homes, marks = keys % slots, (arange(keys.size()) + 1).to(INT32)
    table = op.ScatterElements(full(0, INT32, slots), homes, marks)
    shared = homes.at(positions(~table.at(homes).equals(marks)))
    table = op.ScatterElements(table, shared, full(-1, INT32, shared.size()))

    # The hash is linear, and a negative index wraps, so no probe needs a division of its own.
    probes = (shifts % slots).to(INT32).unsqueeze(1) + (bases % slots - slots).to(INT32)
    marks = table.at(probes.reshape(-1))
    wanted = (shifts.unsqueeze(1) + bases).reshape(-1)
    unsure = positions(marks < 0)
    marks = op.ScatterElements(marks, unsure, (search_sorted(keys, wanted.at(unsure)) + 1).to(INT32))

    hits = positions(op.Concat([-1], keys, [-1], axis=0).at(marks).equals(wanted))
    tap_starts = search_sorted(hits, arange(shifts.size() + 1) * bases.size())
    return marks.at(hits) - 1, (hits % bases.size().maximum(1)).to(INT32), tap_starts


def kernel_map(
    fine: Value, coarse: Value, offsets: Value, stride: list[int], transposed: bool
) -> tuple[Value, Value, Value]:
    moves, anchors = as_moves(offsets), coarse.to(INT64) * [1, *stride]
    # The box holds every site that is looked for, in either direction, so that no two share a key.
    (fine_low, fine_high), (anchor_low, anchor_high) = corners(fine), corners(anchors)
    margin = op.ReduceMax(op.Abs(moves), [0], keepdims=0)
    box = Box.between(fine_low.minimum(anchor_low) - margin, fine_high.maximum(anchor_high) + margin)

    fine_keys, anchor_keys, shifts = box.keys(fine), box.keys(anchors), box.shifts(moves)
    if transposed:
        in_coarse, in_fine, tap_starts = _find(anchor_keys, fine_keys, op.Neg(shifts))
    else:
        in_fine, in_coarse, tap_starts = _find(fine_keys, anchor_keys, shifts)
    return in_fine, in_coarse, tap_starts


def window_map(
    fine: Value,
    fine_rows: Value,
    coarse: Value,
    coarse_rows: Value,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> tuple[Value, ...]:
    axes = (
        range(-pad, step * taps - pad, step) for taps, pad, step in zip(size, padding, dilation, strict=True)
    )
    offsets = constant(list(product(*axes)))
    return *kernel_map(fine, coarse, offsets, stride, False), plan_conv()


def plan_conv(*lists: Value) -> Value:
    """The graph's convolution reads no plan."""
    return constant([], INT32)
