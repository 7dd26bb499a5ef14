"""Gathering, interpolation and reduction of feature rows."""

import math

import numpy as np

from ._arrays import arange, counts_of, full, greatest, search_sorted, where, widened
from ._graph import DOUBLE, INT64, Value, op, scalar
from ._guards import NotExportableError, checked_batch, checked_index, forbid

_MAX_CLOUDS = 2**24  # as in include/args/batch.h
_NO_ROW = 2**31


def batch_offsets(batch: Value, batch_size: int | Value | None, caller: str) -> Value:
    batch = checked_batch(batch, caller)
    clouds = greatest(batch + 1) if batch_size is None else scalar(batch_size)
    clouds = clouds + forbid(batch >= clouds, f"{caller}: batch ids must be below batch_size")
    clouds = clouds + forbid(clouds > _MAX_CLOUDS, f"{caller}: there must be at most 2^24 clouds")
    return search_sorted(batch, arange(clouds + 1))


def packed_rows(idx: Value, points: int | Value, caller: str) -> Value:
    idx = checked_index(idx, scalar(points), caller)
    first_rows = (arange(idx.size()) * scalar(points)).reshape(-1, 1, 1)
    return op.Flatten(idx + first_rows * (idx >= 0).to(INT64), axis=2)


def _take(features: Value, idx: Value, caller: str) -> Value:
    """With channels last: `[M, K, C]`, or `[B * M, K, C]` of dense features."""
    if len(features.shape) == 3:
        idx = packed_rows(idx, features.size(2), caller)
        features = op.Flatten(op.Transpose(features, perm=[0, 2, 1]), axis=2)
    else:
        idx = checked_index(idx, features.size(), caller)
    zeros = full(0, features.dtype, 1, features.size(1))
    return op.Concat(features, zeros, axis=0).rows(idx)


def gather(features: Value, idx: Value, caller: str, low_precision_atomics: bool = False) -> Value:
    taken = _take(features, idx, caller)
    if len(features.shape) == 2:
        return taken
    taken = taken.reshape(idx.size(0), idx.size(1), idx.size(2), features.size(1))
    return op.Transpose(taken, perm=[0, 3, 1, 2])


def interpolate(features: Value, idx: Value, weight: Value) -> Value:
    weight = op.Flatten(where(idx >= 0, weight, 0), axis=-1).unsqueeze(1)
    out = op.Squeeze(op.MatMul(weight, widened(_take(features, idx, "three_interpolate"))), [1])
    if len(features.shape) == 3:
        out = op.Transpose(out.reshape(idx.size(0), idx.size(1), features.size(1)), perm=[0, 2, 1])
    return out.to(features.dtype)


def inverse_distance_weights(dist2: Value) -> Value:
    largest = np.finfo(dist2.dtype.numpy()).max
    inverses = (dist2 >= 0).to(dist2.dtype) / dist2.maximum(1e-16).minimum(largest)
    total = op.ReduceSum(inverses, [1])
    return inverses / where(total > 0, total, 1)


def reduce_rows(features: Value, index: Value, size: Value, reduce: str, names: Value) -> tuple[Value, Value]:
    """The result, and either each group's count or the least of `names` among the rows with its extreme."""
    values, spread = widened(features), op.Expand(index.unsqueeze(1), op.Shape(features))

    # Index -1 lands in a spare last row. Unlike `ScatterND`, this operator is safe when an index repeats.
    def reduced(items: Value, start: float, reduction: str) -> Value:
        out = full(start, items.dtype, size + 1, features.size(1))
        return op.ScatterElements(out, spread, items, reduction=reduction)

    counts = op.ScatterElements(
        full(0, INT64, size + 1), index, full(1, INT64, index.size()), reduction="add"
    )
    counts = counts.unsqueeze(1)
    if reduce in ("sum", "mean"):
        out, trace = reduced(values.to(DOUBLE), 0, "add"), counts  # a running float32 sum would drift
        if reduce == "mean":
            out = out / counts.maximum(1).to(out.dtype)
    else:
        is_nan = op.IsNaN(values)  # which must win, whatever the runtime's comparison makes of it
        extremes = reduced(values, -math.inf if reduce == "max" else math.inf, reduce)
        out = where(counts > 0, extremes + reduced(where(is_nan, values, 0), 0, "add"), 0)
        wins = is_nan | values.equals(out.rows(index))
        trace = where(counts > 0, reduced(where(wins, names.unsqueeze(1), _NO_ROW), _NO_ROW, "min"), -1)
    return out.slice(0, -1).to(features.dtype), trace.slice(0, -1)


def scatter(features: Value, index: Value, size: int | Value, reduce: str) -> tuple[Value, Value]:
    index = checked_index(index, scalar(size), "scatter")
    return reduce_rows(features, index, scalar(size), reduce, arange(index.size()))


def _segment_ids(indptr: Value, rows: Value, caller: str) -> tuple[Value, Value]:
    """Each row's segment, or -1, and the number of segments."""
    bounded = op.Concat(indptr.like([0]), indptr, rows.reshape(1), axis=0)
    rows = rows + forbid(counts_of(bounded) < 0, f"{caller}: indptr must ascend within the rows")
    following = search_sorted(indptr, arange(rows), right=True)
    return where(following < indptr.size(), following - 1, -1), (indptr.size() - 1).maximum(0)


def segment_csr(features: Value, indptr: Value, reduce: str) -> tuple[Value, Value]:
    index, size = _segment_ids(indptr, features.size(), "segment_csr")
    if reduce in ("sum", "mean"):
        return reduce_rows(features, index, size, reduce, arange(index.size()))
    values, largest = widened(features), float(np.finfo(features.dtype.numpy()).max)
    limit = -largest if reduce == "max" else largest
    eligible = where(values > limit if reduce == "max" else values < limit, values, limit)
    out, winners = reduce_rows(eligible, index, size, reduce, arange(index.size()))
    beaten = ~out.equals(limit)
    return where(beaten, out, 0).to(features.dtype), where(beaten, winners, -1)


def gather_csr(
    values: Value, indptr: Value, rows: int | Value, mean: bool = False, winners: Value | None = None
) -> Value:
    if mean or winners is not None:
        raise NotExportableError("the gradient of segment_csr", "run that step outside the exported model")
    index, _ = _segment_ids(indptr, scalar(rows), "gather_csr")
    return op.Concat(values, full(0, values.dtype, 1, values.size(1)), axis=0).rows(index)
