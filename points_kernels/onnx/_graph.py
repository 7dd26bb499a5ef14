"""Writes ONNX nodes, loops and branches included, from ordinary Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from onnxscript import ir

BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE

# `Where` gives the type of its last input, and any other operator that of its first.
_RESULT_TYPES = {
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "IsNaN"), BOOL),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "Shape", "Size"), INT64),
}

_recorded: ContextVar[list[ir.Node]] = ContextVar("recorded")
_serials = count()


def _operator(name: str, *, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operands = self, self.like(other)
        return emit(name, *(operands[::-1] if swapped else operands))

    return apply


class Value:
    """A tensor in the graph. Operators broadcast, and a Python number takes the tensor's dtype."""

    def __init__(self, raw: ir.Value, dtype: ir.DataType | None = None) -> None:
        self.raw = raw
        self.dtype: Any = raw.dtype if dtype is None else dtype

    __add__, __mul__ = _operator("Add"), _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__ = _operator("Div")  # which rounds integers towards zero
    __mod__ = _operator("Mod")
    __lt__, __gt__ = _operator("Less"), _operator("Less", swapped=True)
    __le__, __ge__ = _operator("LessOrEqual"), _operator("LessOrEqual", swapped=True)
    __and__, __or__ = _operator("And"), _operator("Or")
    equals, minimum, maximum = _operator("Equal"), _operator("Min"), _operator("Max")

    def __neg__(self) -> "Value":
        return op.Neg(self)

    def __invert__(self) -> "Value":
        return op.Not(self)

    def __bool__(self) -> bool:
        raise TypeError("a value in the graph is not known until the graph runs")

    @property
    def shape(self) -> Any:
        """What the exporter knows of an op's argument: an int or a symbol for each axis."""
        return self.raw.shape

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else constant(other, self.dtype)

    def to(self, dtype: ir.DataType) -> "Value":
        return self if dtype == self.dtype else Value(op.Cast(self, to=int(dtype)).raw, dtype)

    def size(self, axis: int = 0) -> "Value":
        return op.Gather(op.Shape(self), axis)

    def reshape(self, *shape: "int | Value") -> "Value":
        return op.Reshape(self, vector(*shape), allowzero=int(not any(_is(-1, size) for size in shape)))

    def unsqueeze(self, axis: int) -> "Value":
        return op.Unsqueeze(self, [axis])

    def slice(self, begin: "int | Value", end: "int | Value" = 2**62, axis: int = 0) -> "Value":
        return op.Slice(self, vector(begin), vector(end), [axis])

    def at(self, index: "Value") -> "Value":
        """Of a vector, by a vector. It is several times faster than `Gather`."""
        return op.GatherElements(self, index)

    def rows(self, index: "int | Value") -> "Value":
        return op.Gather(self, index)


def _is(number: int, size: int | Value) -> bool:
    return isinstance(size, int) and size == number


def unique_name(stem: str) -> str:
    return f"{stem}_{next(_serials)}"


def constant(value: Any, dtype: ir.DataType = INT64) -> Value:
    tensor = ir.tensor(np.asarray(value, dtype.numpy()))
    return Value(_write("Constant", [], {"value": tensor}, 1)[0], dtype)


def scalar(value: int | Value) -> Value:
    """A `SymInt` argument, which comes as either."""
    return value.reshape() if isinstance(value, Value) else constant(value)


def vector(*items: int | Value) -> Value:
    """int64, from numbers and scalars."""
    if not any(isinstance(item, Value) for item in items):
        return constant(items)
    parts = [op.Reshape(item, [1]) if isinstance(item, Value) else constant([item]) for item in items]
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)


def _write(name: str, inputs: list[Any], attributes: dict[str, Any], outputs: int) -> Sequence[ir.Value]:
    node = ir.node(name, inputs, attributes, num_outputs=outputs, name=unique_name(name))
    for output in node.outputs:
        output.name = unique_name("value")  # a name may not repeat one from an enclosing graph
    _recorded.get().append(node)
    return node.outputs


def emit(name: str, *inputs: Any, outputs: int | None = None, **attributes: Any) -> Any:
    """One node. Python numbers and lists become int64. With `outputs`, it gives a list of that many."""
    values = [item if isinstance(item, Value) else constant(item) for item in inputs]
    dtype = _RESULT_TYPES.get(name, values[-1 if name == "Where" else 0].dtype)
    results = _write(name, [value.raw for value in values], attributes, outputs or 1)
    return Value(results[0], dtype) if outputs is None else [Value(result, dtype) for result in results]


class _Operators:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(emit, name)


op = _Operators()


@contextmanager
def recording() -> Iterator[list[ir.Node]]:
    """Collects the nodes that are written inside."""
    nodes: list[ir.Node] = []
    token = _recorded.set(nodes)
    try:
        yield nodes
    finally:
        _recorded.reset(token)


def _parameter(dtype: ir.DataType, shape: ir.Shape | None = None) -> Value:
    return Value(ir.Value(name=unique_name("parameter"), type=ir.TensorType(dtype), shape=shape))


def _subgraph(body: Callable[[], Sequence[Value]], *inputs: Value) -> tuple[ir.Graph, Sequence[Value]]:
    with recording() as nodes:
        results = body()
    for result in results:
        result.raw.dtype = result.dtype
    ends = ([value.raw for value in values] for values in (inputs, results))
    return ir.Graph(*ends, nodes=nodes, name=unique_name("body")), results


def _loop(steps: Value, body: Callable[..., Sequence[Value]], state: Sequence[Value]) -> list[Value]:
    """`body` has the inputs and outputs of ONNX's: both hold the condition."""
    inputs = [_parameter(INT64, ir.Shape([])), _parameter(BOOL, ir.Shape([]))]
    inputs += [_parameter(value.dtype) for value in state]
    graph, results = _subgraph(partial(body, *inputs), *inputs)
    outputs = op.Loop(steps, constant(True, BOOL), *state, body=graph, outputs=len(results) - 1)
    return [Value(output.raw, result.dtype) for output, result in zip(outputs, results[1:], strict=True)]


def loop(steps: Value, body: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
    """Runs `body(step, *state)`, which gives the next state and then any results of that step.

    Returns the last state, and then each result stacked over the steps. Without a step, those have no shape.
    """
    return _loop(steps, lambda step, going, *carried: [op.Identity(going), *body(step, *carried)], state)


def loop_while(most: Value, body: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
    """Runs `body(*state)` up to `most` times. It gives whether to go on, and then the next state."""
    return _loop(most, lambda _step, _going, *carried: body(*carried), state)


def branch(condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    then_branch, [result] = _subgraph(lambda: [if_true()])
    else_branch, _ = _subgraph(lambda: [if_false()])
    return Value(op.If(condition, then_branch=then_branch, else_branch=else_branch).raw, result.dtype)
