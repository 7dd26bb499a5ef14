"""Exports a model, checks its graph, and runs it in stock onnxruntime."""

import math
from itertools import chain, islice

import onnx
import onnxruntime
import torch

import points_kernels as pk


class Function(torch.nn.Module):
    def __init__(self, function, layers=()):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs)


def domains(graph):
    for node in graph.node:
        yield node.domain
        for attribute in node.attribute:
            yield from domains(attribute.g)


def runner(proto):
    """A function of tensors, on two threads, since a scatter that races is exact on one."""
    onnx.checker.check_model(proto, full_check=True)
    assert set(domains(proto.graph)) == {""} and not proto.functions
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def run(*inputs):
        feed = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return run


def exported(model, inputs, axes, layers=(), **options):
    """`axes` names each input's dynamic axes: "n" is a first axis of n, and ".n" a second."""
    shapes = tuple(
        {at: torch.export.Dim(name) for at, name in enumerate(names) if name != "."} for names in axes
    )
    if not isinstance(model, torch.nn.Module):
        model, shapes = Function(model, layers), (shapes,)
    return runner(pk.onnx.export(model.eval(), tuple(inputs), dynamic_shapes=shapes, **options).model_proto)


def assert_agree(actual, expected, tolerance=1e-4):
    """Integers exactly, and floats to that share of their scale."""
    for ours, theirs in zip(actual, expected, strict=True):
        atol = 0.0
        if theirs.is_floating_point() and theirs.numel():
            atol = tolerance * float(theirs.detach().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(ours, theirs.detach(), rtol=0, atol=atol, equal_nan=True)


SPOILERS = ["clean", "NaN", "infinite", "padded", "uncentred"]


def spoilt(values, spoiler):
    """A copy of `[N, C]` values. NaN or infinity goes to a few random entries, and to all of one row."""
    values, hit = values.clone(), torch.rand(values.shape) < 0.03
    hit[1:2] = True
    if spoiler == "NaN":
        values[hit] = math.nan
    elif spoiler == "infinite":
        values[hit] = torch.randn(values.shape)[hit] * math.inf
    elif spoiler == "padded":
        values[len(values) // 2 :] = 0
    elif spoiler == "uncentred":
        values += 1000
    return values


def exported_calls(calls, inputs, axes, layers=()):
    """`calls` gives a tuple of tensors under each name, and so does the result. It may use `layers`."""
    lengths = {name: len(results) for name, results in calls(*inputs).items()}
    run = exported(lambda *inputs: [*chain(*calls(*inputs).values())], inputs, axes, layers)

    def run_calls(*inputs):
        results = iter(run(*inputs))
        return {name: [*islice(results, length)] for name, length in lengths.items()}

    return run_calls


@torch.no_grad()
def assert_calls_agree(run, calls, *inputs, tolerance=1e-4):
    actual = run(*inputs)
    for name, expected in calls(*inputs).items():
        try:
            assert_agree(actual[name], expected, tolerance)
        except AssertionError as error:
            raise AssertionError(f"{name}, of {len(inputs[0])} rows: {error}") from None
