"""Each row of the op table either is refused by name, or gives a graph that agrees with eager mode."""

import re

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernelInTheRuntime

import points_kernels as pk
from support.agreement import assert_same_results, exported_row
from support.calls import rows
from support.onnx_graphs import runner

UPDATES = torch.ops.aten.add_.Tensor, torch.ops.aten.copy_.default


def compare(name, dtype, tolerance):
    function, program, cases = exported_row(name, dtype)
    nodes = [node for part in program.graph_module.modules() for node in part.graph.nodes]
    ops = {node.target for node in nodes}
    if any(torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) for op in ops):
        pytest.skip("the runtime draws other random numbers")
    if any(node.target in UPDATES and node.args[0].op == "placeholder" for node in nodes):
        pytest.skip("it updates running statistics, and a graph is for evaluation")
    try:
        graph = runner(pk.onnx.export(program).model_proto)
    except NotImplementedError as refusal:
        assert "cannot be exported to ONNX" in str(refusal)
        return
    if torch.ops.points_kernels.sparse_conv.default in ops:
        # As a dense convolution does, a graph multiplies the zeros of empty voxels by a weight of NaN.
        cases = {label: case for label, case in cases.items() if not re.match("input [1-9]", label)}
    with torch.no_grad():
        assert_same_results(lambda *inputs: graph(*map(torch.detach, inputs)), function, cases, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", rows(updates_buffers=False))
def test_graph_against_eager(name):
    try:
        compare(name, torch.float64, None)
    except NoKernelInTheRuntime:  # it lacks some of torch's layers in float64
        compare(name, torch.float32, 1e-3)
