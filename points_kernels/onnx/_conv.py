"""Convolution and pooling over a kernel map."""

from typing import Any

from ._arrays import arange, bisect, counts_of, full, widened
from ._graph import INT32, INT64, Value, loop, op, vector
from ._guards import NotExportableError
from ._rows import reduce_rows

MAX_TAPS = 1000  # each takes five nodes
_TILE_VALUES = 2**16
_MIN_TILE_ROWS = 1024  # or reading the weights would cost more than multiplying by them


def _rows_of(ranks: Value, rows: Value) -> Value:
    return rows.to(INT64).at(ranks)


def _first_pairs(targets: Value, tap_starts: Value, ranks: Value) -> Value:
    """`[ranks, taps]`: each tap's first pair whose target has at least that rank."""
    shape = vector(ranks.size(), tap_starts.size() - 1)
    parts = ranks.unsqueeze(1), tap_starts.slice(0, -1), counts_of(tap_starts)
    wanted, first, count = (op.Expand(part, shape).reshape(-1) for part in parts)
    return op.Reshape(bisect(targets, wanted, first, count), shape)


def sparse_conv(
    features: Value,
    weight: Value,
    bias: Value | None,
    sources: Value,
    targets: Value,
    tap_starts: Value,
    source_rows: Value,
    target_rows: Value,
    plan: Value | None,
    reversed_plan: Value | None,
    groups: int,
    tf32: bool,
) -> Value:
    """A loop over tiles of outputs, which gathers, multiplies and scatters tap by tap.

    A tap meets each output once, which matters: onnxruntime's `ScatterND` races when an index repeats.
    That operator also copies its whole output, so a tile is small enough to stay in cache.
    """
    taps, group_in, channels = weight.shape
    if taps > MAX_TAPS:
        raise NotExportableError(f"a sparse convolution with {taps} taps", f"the limit is {MAX_TAPS}")
    x, row_shape = widened(features), [channels]
    if groups == 1 and sources.raw is targets.raw is source_rows.raw is target_rows.raw:  # the identity map
        out = op.MatMul(x, weight.rows(0))
        return (out if bias is None else out + bias).to(features.dtype)
    if groups > 1:
        x, row_shape = x.reshape(-1, groups, group_in), [groups, channels // groups]
        weight = weight.reshape(taps, group_in, *row_shape)

    outputs, tile_rows = target_rows.size(), max(_MIN_TILE_ROWS, _TILE_VALUES // channels)
    tiles = (outputs + (tile_rows - 1)) / tile_rows
    ranks = targets.to(INT64)
    reads, writes = _rows_of(sources, source_rows), (ranks % tile_rows).unsqueeze(1)
    bounds = _first_pairs(ranks, tap_starts, arange(tiles + 1) * tile_rows)
    start = x.like(0) if bias is None else bias.reshape(*row_shape)
    blank, matrices = op.Expand(start, [tile_rows, *row_shape]), [weight.rows(tap) for tap in range(taps)]

    def convolve_tile(tile: Value) -> list[Value]:
        begins, ends = (op.Split(bounds.rows(at), num_outputs=taps, outputs=taps) for at in (tile, tile + 1))
        out = blank
        for begin, end, matrix in zip(begins, ends, matrices, strict=True):
            rows = x.rows(op.Slice(reads, begin, end))
            products = (
                op.MatMul(rows, matrix) if groups == 1 else op.Einsum(rows, matrix, equation="pgi,igo->pgo")
            )
            out = op.ScatterND(out, op.Slice(writes, begin, end), products, reduction="add")
        return [out]

    [by_rank] = loop(tiles, convolve_tile)
    rank_of_row = op.ScatterElements(full(0, INT64, outputs), target_rows, arange(outputs))
    return by_rank.reshape(tiles * tile_rows, channels).rows(rank_of_row).to(features.dtype)


def pool(features: Value, *arguments: Any) -> tuple[Value, Value]:
    sources, targets, _, source_rows, target_rows, _, _, maximum = arguments
    reads, writes = _rows_of(sources, source_rows), _rows_of(targets, target_rows)
    reduce = "max" if maximum else "mean"
    out, trace = reduce_rows(features.rows(reads), writes, target_rows.size(), reduce, reads)
    return out, trace.to(INT32)
