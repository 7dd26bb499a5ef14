"""Each row of the op table gives the same results however it is run, on hard inputs too.

A new row needs nothing here. test/onnx/test_table.py makes the same comparison with ONNX graphs.
"""

from functools import partial

import pytest
import torch
from torch.nn import functional

from support import oracles
from support.agreement import assert_same_results, cases_of, exported_row, hard_inputs
from support.calls import TABLE, Kind, rows
from support.routes import plain_paths


@pytest.mark.parametrize("name", TABLE)
def test_fused_against_plain(name):
    function, inputs = TABLE[name].prepare(dtype=torch.float64)

    def plain(*inputs):
        with plain_paths():
            return function(*inputs)

    assert_same_results(function, plain, cases_of(function, inputs))


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "aot_eager") for name in rows(Kind.OP, Kind.COMPOSED)),
        pytest.param("chamfer packed", "inductor", marks=pytest.mark.full),
    ],
)
def test_compiled_whole_against_eager(name, backend):
    function, inputs = TABLE[name].prepare()
    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: function(*tensors), fullgraph=True, backend=backend)
    assert_same_results(compiled, function, hard_inputs(function, inputs))


@pytest.mark.full
@pytest.mark.parametrize("name", TABLE)
def test_exported_against_eager(name):
    function, program, cases = exported_row(name, torch.float64)
    assert_same_results(program.module(), function, cases)


def interpolate(features, idx, weight):
    return oracles.interpolate(features, idx, weight.masked_fill(idx < 0, 0))


def chamfer(x, y):
    dist2 = (x[:, :, None] - y[:, None]).square().sum(3)
    return dist2.min(1).values.mean() + dist2.min(2).values.mean()


def batch_norm(x, parameters):
    return functional.batch_norm(x, None, None, *parameters.chunk(2), training=True)


def linear(x, parameters):
    return functional.linear(x, parameters[:6].view(3, 2), parameters[6:])


def layer_norm(x, parameters):
    return functional.layer_norm(linear(x, parameters[:9]), (3,), *parameters[9:].chunk(2))


# The rows whose inputs are all that an oracle needs. The others hold their sites or settings out of sight.
ORACLES = {
    **{f"{op} {layout}": oracles.group for op in ("gather", "group") for layout in ("dense", "packed")},
    **{f"interpolate {layout}": interpolate for layout in ("dense", "packed")},
    **{
        f"scatter {reduce}": partial(oracles.scatter, size=5, reduce=reduce)
        for reduce in ("sum", "mean", "max", "min")
    },
    "chamfer dense": chamfer,
    "Linear": linear,
    "LayerNorm": layer_norm,
    "BatchNorm": batch_norm,
    "SyncBatchNorm": batch_norm,
    "tpk grouping": oracles.group,
}


@pytest.mark.parametrize("name", ORACLES)
def test_against_an_oracle(name):
    function, inputs = TABLE[name].prepare(dtype=torch.float64)
    assert_same_results(function, ORACLES[name], cases_of(function, inputs))
