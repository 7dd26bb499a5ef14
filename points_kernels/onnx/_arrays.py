"""Array routines that ONNX lacks, or spells at length. All of them take empty input."""

import math
from typing import Any

from onnxscript import ir

from ._graph import DOUBLE, FLOAT, INT64, Value, loop, op, vector


def full(value: Any, dtype: ir.DataType, *shape: int | Value) -> Value:
    filling = ir.tensor([value], dtype=dtype)
    return Value(op.ConstantOfShape(vector(*shape), value=filling).raw, dtype)


def arange(end: Value) -> Value:
    return op.Range(0, end, 1)


def where(mask: Value, chosen: Value, otherwise: Any) -> Value:
    return op.Where(mask, chosen, chosen.like(otherwise))


def positions(mask: Value) -> Value:
    """Where a vector is true."""
    return op.Squeeze(op.NonZero(mask), [0])


def append(values: Value, last: Any) -> Value:
    """A vector with one more entry, which index -1 then reads."""
    return op.Concat(values, values.like([last]), axis=0)


def look_up(values: Value, index: Value) -> Value:
    """`values[index]` of a vector, by an index of any shape."""
    return op.Reshape(values.at(index.reshape(-1)), op.Shape(index), allowzero=1)


def widened(values: Value) -> Value:
    """In the dtype that the kernels accumulate in."""
    return values if values.dtype == DOUBLE else values.to(FLOAT)


def columns(matrix: Value, count: int) -> list[Value]:
    planes = op.Transpose(matrix)
    return [planes.rows(column) for column in range(count)]


def is_finite(planes: list[Value]) -> Value:
    """Of points that come as one tensor for each axis."""
    finite = op.Abs(planes[0]) < math.inf
    for plane in planes[1:]:
        finite = finite & (op.Abs(plane) < math.inf)
    return finite


def squared_distance(first: list[Value], second: list[Value]) -> Value:
    """Axis after axis, so that it rounds as the kernels do."""
    steps = (a - b for a, b in zip(first, second, strict=True))
    total, *squares = (step * step for step in steps)
    for square in squares:
        total = total + square
    return total


def top(values: Value, count: int | Value, *, largest: bool = False, axis: int = -1) -> tuple[Value, Value]:
    """The `count` smallest in order, and their indices. Ties go to the lowest index."""
    best, index = op.TopK(values, vector(count), axis=axis, largest=int(largest), outputs=2)
    return best, Value(index.raw, INT64)


def sort(keys: Value) -> tuple[Value, Value]:
    return top(keys, keys.size())


def run_starts(keys: Value) -> Value:
    """Whether each of the sorted keys, none of them negative, differs from the one before."""
    return op.Concat(keys.like([-1]), keys, axis=0).slice(0, -1) < keys


def running_total(counts: Value) -> Value:
    return op.CumSum(counts.to(INT64), 0)


def offsets_of(counts: Value) -> Value:
    return running_total(op.Concat(counts.like([0]), counts, axis=0))


def counts_of(offsets: Value) -> Value:
    return offsets.slice(1) - offsets.slice(0, -1)


def greatest(counts: Value) -> Value:
    """Of a vector, or 0 if that is more."""
    return op.ReduceMax(append(counts, 0), keepdims=0)


def _halvings(keys: Value) -> Value:
    return (op.Log((keys.size() + 1).to(DOUBLE)) / math.log(2)).to(INT64) + 1


def bisect(keys: Value, wanted: Value, first: Value, count: Value, *, right: bool = False) -> Value:
    """Where each of `wanted` belongs among the `count` sorted keys from its `first` on."""
    padded = append(keys, 0)

    def halve(_: Value, place: Value, span: Value) -> list[Value]:
        half = span / 2
        key = padded.at(place + (half - 1))
        is_before = key <= wanted if right else key < wanted
        return [place + is_before.to(INT64) * half, span - half]

    # The answer is one of `span` places from `place` on. A spare step has a half of 0, and changes nothing.
    return loop(_halvings(keys), halve, first, count + 1)[0]


def bisect_floats(keys: Value, wanted: Value, *, right: bool = False) -> Value:
    """As `search_sorted`, but with the very comparisons of torch's, which decide what NaN gives."""
    padded = append(keys, 0)

    def halve(_: Value, low: Value, high: Value) -> list[Value]:
        middle = (low + high) / 2
        key = padded.at(middle)
        is_before = (low < high) & ~(key > wanted if right else key >= wanted)
        return [where(is_before, middle + 1, low), where(is_before, high, middle)]

    low = full(0, INT64, wanted.size())
    return loop(_halvings(keys), halve, low, low + keys.size())[0]


def search_sorted(keys: Value, wanted: Value, *, right: bool = False) -> Value:
    """As `torch.searchsorted`, of two vectors."""
    return bisect(keys, wanted, full(0, INT64, wanted.size()), keys.size(), right=right)
