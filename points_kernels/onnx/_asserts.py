"""Carries `Checker.contents` into the graph, since torch's exporter drops asserts."""

import torch
from onnxscript import ir
from torch import Tensor

from ._graph import BOOL, INT64, Value, recording
from ._guards import NotExportableError, forbid


@torch.library.custom_op("points_kernels_onnx::require", mutates_args=())
def _require(valid: Tensor, rule: str) -> Tensor:
    if not valid:
        raise RuntimeError(rule)
    return valid.new_zeros((), dtype=torch.int64)


@_require.register_fake
def _(valid: Tensor, rule: str) -> Tensor:
    return valid.new_empty((), dtype=torch.int64)


REQUIRE = torch.fx.node.has_side_effect(torch.ops.points_kernels_onnx.require.default)


class Asserts:
    """Those of one export. Each becomes a zero that fails to compute if its rule is broken."""

    def __init__(self) -> None:
        self._readers: list[ir.Node] = []

    def translate(self, valid: Value, rule: str) -> Value:
        zero = forbid(~valid.to(BOOL), rule)
        # The exporter removes whatever has no reader, so each zero gets one outside the graph.
        self._readers.append(ir.node("Identity", [zero.raw]))
        return zero

    def tie_to_outputs(self, graph: ir.Graph) -> None:
        """Adds the zeros to each output that is computed, so that no optimiser can drop them."""
        zeros = []
        for reader in self._readers:
            [zero] = reader.inputs
            if zero is None or zero.graph is not graph:
                raise NotExportableError("a check of values inside torch.cond", "move the call out of it")
            reader.replace_input_with(0, None)
            zeros.append(Value(zero, INT64))
        if not zeros:
            return
        with recording() as nodes:
            total = sum(zeros[1:], zeros[0])
            for place, old in enumerate(list(graph.outputs)):
                if old.producer() is not None:
                    graph.outputs[place] = _plus_zero(old, total)
        graph.extend(nodes)


def _plus_zero(old: ir.Value, zero: Value) -> ir.Value:
    """The sum takes over the output's name."""
    output = Value(old)
    new = (output | zero.to(BOOL) if output.dtype == BOOL else output + zero.to(output.dtype)).raw
    new.type, new.shape = old.type, old.shape
    new.name, old.name = old.name, new.name
    return new
