"""Those of torch's ops that its exporter lacks, or translates to something that gives another result.

onnxruntime's reductions and `TopK` pass over a NaN or not by where it stands, and its long sums drift.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnxscript import ir

from ._arrays import arange, bisect_floats, running_total, search_sorted, top, where
from ._graph import DOUBLE, INT32, INT64, Value, branch, constant, op, scalar
from ._guards import NotExportableError, forbid

Axes = int | Sequence[int] | None

_LONGEST_NARROW_SUM = 4096  # terms; a longer sum, or one whose length varies, is taken in float64


def _axes(values: Value, dim: Axes) -> list[int]:
    """As in torch, none means all."""
    if len(values.shape) == 0:
        return []
    return [dim] if isinstance(dim, int) else list(dim or range(len(values.shape)))


def _comparable(values: Value) -> Value:
    """In a dtype that the runtime can order."""
    return values.to(INT32) if values.dtype.itemsize < 4 and not values.dtype.is_floating_point() else values


def _nan_marks(values: Value, axes: list[int], keepdim: bool) -> Value:
    """NaN where the axes hold one. Infinities of one sign cannot cancel, so nothing else gives it."""
    return op.ReduceSum(op.Abs(values), axes, keepdims=int(keepdim))


def _extreme(largest: bool, values: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    axes, reduce = _axes(values, dim), op.ReduceMax if largest else op.ReduceMin
    best = reduce(_comparable(values), axes, keepdims=int(keepdim)).to(values.dtype)
    if not values.dtype.is_floating_point():
        return best
    marks = _nan_marks(values, axes, keepdim)
    return where(op.IsNaN(marks), marks, best)


def _place_of_extreme(largest: bool, values: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first NaN wins."""
    rank = len(values.shape)
    if dim is None or rank == 0:
        flat = values.reshape(-1)
        flat.raw.shape = ir.Shape([None])
        return _place_of_extreme(largest, flat, 0).reshape(*[1] * (rank if keepdim else 0))
    along = {"axis": dim, "keepdims": int(keepdim)}
    place = (op.ArgMax if largest else op.ArgMin)(_comparable(values), **along)
    if not values.dtype.is_floating_point():
        return place
    first_nan = op.ArgMax(op.IsNaN(values).to(INT32), **along)
    return where(op.IsNaN(_nan_marks(values, [dim], keepdim)), first_nan, place)


def _extreme_and_place(largest: bool, values: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return _extreme(largest, values, dim, keepdim), _place_of_extreme(largest, values, dim, keepdim)


def _total(mean: bool, values: Value, dim: Axes = None, keepdim: bool = False, *, dtype: Any = -1) -> Value:
    axes = _axes(values, dim)
    sizes = [values.shape[axis] for axis in axes]
    if dtype == -1:
        dtype = values.dtype if values.dtype.is_floating_point() else INT64
    is_short = all(isinstance(size, int) for size in sizes) and 0 < math.prod(sizes) <= _LONGEST_NARROW_SUM
    if is_short or not dtype.is_floating_point():
        return (op.ReduceMean if mean else op.ReduceSum)(values.to(dtype), axes, keepdims=int(keepdim))
    total = op.ReduceSum(values.to(dtype).to(DOUBLE), axes, keepdims=int(keepdim))
    if mean:
        total = total / op.ReduceProd(op.Shape(values).rows(constant(axes)), keepdims=0).to(DOUBLE)
    return total.to(dtype)


def product(values: Value, dims: Axes) -> Value:
    """What `cumprod` is decomposed to."""
    return op.ReduceProd(values, _axes(values, dims), keepdims=0)


def topk(
    values: Value, k: int | Value, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    """NaN is greater than any number, and ties go to the lowest index."""
    if len(values.shape) == 0:
        return values, constant(0)
    first = partial(top, largest=largest, axis=dim)
    if not values.dtype.is_floating_point():
        best, order = first(_comparable(values), k)
        return best.to(values.dtype), order

    def by_number_and_then_by_nan() -> Value:
        is_nan = op.IsNaN(values)
        _, order = first(where(is_nan, values.like(0), values), values.size(dim))
        _, places = first(op.GatherElements(is_nan.to(INT32), order, axis=dim), k)
        return op.GatherElements(order, places, axis=dim)

    has_nan = op.IsNaN(_nan_marks(values, _axes(values, None), False))
    order = branch(has_nan, by_number_and_then_by_nan, lambda: first(values, k)[1])
    return op.GatherElements(values, order, axis=dim), order


def sort(
    values: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Value, Value]:
    return topk(values, values.size(dim) if len(values.shape) else 1, dim, descending)


def searchsorted(
    keys: Value,
    wanted: Value,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    if len(keys.shape) != 1 or keys.dtype != wanted.dtype:
        raise NotExportableError("this torch.searchsorted", "give it one sequence, of the values' dtype")
    search = bisect_floats if keys.dtype.is_floating_point() else search_sorted
    keys = keys if sorter is None else keys.at(sorter)
    places = search(_comparable(keys), _comparable(wanted).reshape(-1), right=right or side == "right")
    places = op.Reshape(places, op.Shape(wanted), allowzero=1)
    return places.to(INT32) if out_int32 else places


def repeat_interleave(repeats: Value, *, output_size: int | Value | None = None) -> Value:
    """The exporter's own compares every result with every run."""
    ends = running_total(repeats) + forbid(repeats < 0, "repeat_interleave: repeats must be at least 0")
    total = op.ReduceSum(repeats.to(INT64), keepdims=0) if output_size is None else scalar(output_size)
    return search_sorted(ends, arange(total), right=True).to(repeats.dtype)


def divide(first: Any, second: Any, *, rounding_mode: str | None = None) -> Value:
    """The exporter's own takes integers through float32."""
    first = first if isinstance(first, Value) else second.like(first)
    second = first.like(second).to(first.dtype)
    if rounding_mode is None:
        return first / second
    if first.dtype.is_integer():  # `Mod` takes the divisor's sign
        return first / second if rounding_mode == "trunc" else (first - first % second) / second
    quotient = first / second
    if rounding_mode == "floor":  # by way of the exact remainder, as in torch, where 1 // 0.1 is 9
        rest = op.Mod(first, second, fmod=1)
        whole = op.Round((first - rest) / second)
        signs_differ = ((rest < 0) & (second > 0)) | ((rest > 0) & (second < 0))
        return where(second.equals(0), quotient, where(signs_differ, whole - 1, whole))
    return where(quotient < 0, op.Ceil(quotient), op.Floor(quotient))


_aten = torch.ops.aten

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    _aten.amax.default: partial(_extreme, True),
    _aten.amin.default: partial(_extreme, False),
    _aten.argmax.default: partial(_place_of_extreme, True),
    _aten.argmin.default: partial(_place_of_extreme, False),
    _aten.div.Tensor_mode: divide,
    _aten.floor_divide.default: partial(divide, rounding_mode="floor"),
    _aten.max.default: partial(_extreme, True),
    _aten.max.dim: partial(_extreme_and_place, True),
    _aten.mean.default: partial(_total, True),
    _aten.mean.dim: partial(_total, True),
    _aten.min.default: partial(_extreme, False),
    _aten.min.dim: partial(_extreme_and_place, False),
    _aten.repeat_interleave.Tensor: repeat_interleave,
    _aten.searchsorted.Tensor: searchsorted,
    _aten.sort.default: sort,
    _aten.sort.stable: sort,
    _aten.sum.default: partial(_total, False),
    _aten.sum.dim_IntList: partial(_total, False),
    _aten.topk.default: topk,
    torch.ops.prims.prod.default: product,
}
