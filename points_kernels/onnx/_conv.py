"""Convolution and pooling over a kernel map."""

from typing import Any, NamedTuple

from ._arrays import arange, bisect, counts_of, full, running_total, widened
from ._graph import INT32, INT64, Value, loop, op, vector
from ._guards import NotExportableError
from ._rows import reduce_rows

MAX_TAPS = 1000  # each takes five nodes
_TILE_VALUES = 2**18
_MIN_TILE_ROWS = 2048  # or reading the weights would cost more than multiplying by them

# Within these limits, multiplying the missing neighbours' zeros costs less than scattering the products.
_MAX_TABLE_TAPS = 27
_MAX_TABLE_CHANNELS = 64
_MAX_TABLE_ENTRIES_PER_PAIR = 4
_TABLE_TILE_ROWS = 512


class _Pairs(NamedTuple):
    """The lists of a `KernelMap`."""

    sources: Value
    targets: Value
    tap_starts: Value
    source_rows: Value
    target_rows: Value

    def only_if(self, condition: Value) -> "_Pairs":
        """Otherwise, a map with no pairs and no outputs."""
        kept = condition.to(INT64)
        sources, targets, target_rows = (
            part.slice(0, part.size() * kept) for part in (self.sources, self.targets, self.target_rows)
        )
        return _Pairs(sources, targets, self.tap_starts * kept, self.source_rows, target_rows)

    def reads(self) -> Value:
        return self.source_rows.to(INT64).at(self.sources)

    def writes(self) -> Value:
        return self.target_rows.to(INT64).at(self.targets)

    def taps(self) -> Value:
        """Each pair's."""
        ends = self.tap_starts.slice(1)
        blank, ones = full(0, INT64, self.sources.size() + 1), full(1, INT64, ends.size())
        return running_total(op.ScatterElements(blank, ends, ones, reduction="add")).slice(0, -1)

    def firsts(self, ranks: Value) -> Value:
        """`[ranks, taps]`: each tap's first pair whose target has at least that rank."""
        shape = vector(ranks.size(), self.tap_starts.size() - 1)
        parts = ranks.unsqueeze(1), self.tap_starts.slice(0, -1), counts_of(self.tap_starts)
        wanted, first, count = (op.Expand(part, shape).reshape(-1) for part in parts)
        return op.Reshape(bisect(self.targets.to(INT64), wanted, first, count), shape)


def _convolve_by_table(x: Value, weight: Value, pairs: _Pairs) -> Value:
    """Each tile of outputs gathers a row for every tap, and takes one matrix product."""
    taps, in_channels, channels = weight.shape
    outputs = pairs.target_rows.size()
    tiles = (outputs + (_TABLE_TILE_ROWS - 1)) / _TABLE_TILE_ROWS

    # Index -1 reads a last row of zeros. Layers on one map share the table, once the graph is optimised.
    table = full(-1, INT32, tiles * (_TABLE_TILE_ROWS * taps))
    table = op.ScatterElements(table, pairs.writes() * taps + pairs.taps(), pairs.reads().to(INT32))
    table = table.reshape(tiles, _TABLE_TILE_ROWS * taps)
    x = op.Concat(x, x.like([[0] * in_channels]), axis=0)
    matrix = weight.reshape(taps * in_channels, channels)

    def convolve_tile(tile: Value) -> list[Value]:
        return [op.MatMul(x.rows(table.rows(tile)).reshape(_TABLE_TILE_ROWS, taps * in_channels), matrix)]

    [out] = loop(tiles, convolve_tile)
    return out.reshape(tiles * _TABLE_TILE_ROWS, channels).slice(0, outputs)


def _convolve_by_pairs(x: Value, weight: Value, pairs: _Pairs, groups: int) -> Value:
    """Each tile of outputs gathers, multiplies and scatters tap by tap.

    A tap meets each output once, which matters: onnxruntime's `ScatterND` races when an index repeats.
    That operator also copies its whole output, so a tile is kept small.
    """
    taps, group_in, channels = weight.shape
    row_shape = [channels]
    if groups > 1:
        x, row_shape = x.reshape(-1, groups, group_in), [groups, channels // groups]
        weight = weight.reshape(taps, group_in, *row_shape)

    outputs, tile_rows = pairs.target_rows.size(), max(_MIN_TILE_ROWS, _TILE_VALUES // channels)
    tiles = (outputs + (tile_rows - 1)) / tile_rows
    reads, writes = pairs.reads(), (pairs.targets.to(INT64) % tile_rows).unsqueeze(1)
    bounds = pairs.firsts(arange(tiles + 1) * tile_rows)
    blank, matrices = op.Expand(x.like(0), [tile_rows, *row_shape]), [weight.rows(tap) for tap in range(taps)]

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
    rank_of_row = op.ScatterElements(full(0, INT64, outputs), pairs.target_rows, arange(outputs))
    return by_rank.reshape(tiles * tile_rows, channels).rows(rank_of_row)


def sparse_conv(features: Value, weight: Value, bias: Value | None, *arguments: Any) -> Value:
    *lists, _plan, _reversed_plan, groups, _tf32 = arguments
    x, pairs = widened(features), _Pairs(*lists)
    taps, group_in, channels = weight.shape
    if taps > MAX_TAPS:
        raise NotExportableError(f"a sparse convolution with {taps} taps", f"the limit is {MAX_TAPS}")

    is_identity = pairs.sources.raw is pairs.targets.raw is pairs.source_rows.raw is pairs.target_rows.raw
    if groups == 1 and is_identity:
        out = op.MatMul(x, weight.rows(0))
    elif groups == 1 and taps <= _MAX_TABLE_TAPS and max(group_in, channels) <= _MAX_TABLE_CHANNELS:
        # One of the two gets an empty map. Inside an `If`, layers could not share the work on their map.
        is_full = pairs.target_rows.size() * taps <= pairs.sources.size() * _MAX_TABLE_ENTRIES_PER_PAIR
        by_table = _convolve_by_table(x, weight, pairs.only_if(is_full))
        out = op.Concat(by_table, _convolve_by_pairs(x, weight, pairs.only_if(~is_full), 1), axis=0)
    else:
        out = _convolve_by_pairs(x, weight, pairs, groups)
    return (out if bias is None else out + bias).to(features.dtype)


def pool(features: Value, *arguments: Any) -> tuple[Value, Value]:
    *lists, _plan, _reversed_plan, maximum = arguments
    pairs = _Pairs(*lists)
    reads, reduce = pairs.reads(), "max" if maximum else "mean"
    out, trace = reduce_rows(features.rows(reads), pairs.writes(), pairs.target_rows.size(), reduce, reads)
    return out, trace.to(INT32)
