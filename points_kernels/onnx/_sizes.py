"""Python's arithmetic on sizes, such as `math.ceil(0.3 * rows)`.

torch's exporter does it in float32, where that example gives 31 for 100 rows. It also declares each result to
be float32, so a result here remembers the float64 that it was rounded from, and the next step reads that.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ._graph import DOUBLE, FLOAT, INT64, Value, constant, emit

Number = int | float | Value


def _is_float(number: Number) -> bool:
    return number.dtype == FLOAT if isinstance(number, Value) else isinstance(number, float)


def _exact(number: Number) -> Value:
    if not isinstance(number, Value):
        return constant(number, DOUBLE)
    node = number.raw.producer()  # every translation ends in an `Identity`
    source = node.inputs[0] if node is not None and node.op_type == "Identity" else None
    return source.meta["exact"] if source is not None and "exact" in source.meta else number.to(DOUBLE)


def _rounded(exact: Value) -> Value:
    result = exact.to(FLOAT)
    result.raw.meta["exact"] = exact
    return result


def _arithmetic(name: str, *operands: Number) -> Value:
    if name != "Div" and not any(map(_is_float, operands)):
        return emit(name, *(item.to(INT64) if isinstance(item, Value) else item for item in operands))
    first, second = map(_exact, operands)
    if name == "Mul" and any(isinstance(item, float) and np.float32(item) == 1 for item in operands):
        return _rounded(
            (first * 2) * (second * 2) / 4
        )  # onnxruntime would take that factor for 1, and drop it
    return _rounded(emit(name, first, second))


TRANSLATIONS: dict[Any, Callable[..., Value]] = {
    operator.add: partial(_arithmetic, "Add"),
    operator.sub: partial(_arithmetic, "Sub"),
    operator.mul: partial(_arithmetic, "Mul"),
    operator.truediv: partial(_arithmetic, "Div"),
    torch.sym_float: lambda number: _rounded(_exact(number)),
    math.ceil: lambda number: emit("Ceil", _exact(number)).to(INT64),
    math.floor: lambda number: emit("Floor", _exact(number)).to(INT64),
    math.trunc: lambda number: _exact(number).to(INT64),
}
