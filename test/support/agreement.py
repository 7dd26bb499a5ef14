"""Compares two ways of running a row of the op table, on its own input and on harder ones."""

import math
from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from points_kernels._core.torch_internals import needs_values
from support.calls import TABLE, Kind
from support.clouds import with_nan_for_infinity


def _with_one(values, odd):
    return values.flatten().index_fill(0, torch.randint(values.numel(), (1,)), odd).view_as(values)


def _padded(values):
    axis = values.shape.index(max(values.shape))
    return values.index_fill(axis, torch.arange((values.shape[axis] + 1) // 2, values.shape[axis]), 0)


FINITE = {"padded": _padded, "uncentred": lambda values: values + 1000}
NOT_FINITE = {str(odd): partial(_with_one, odd=odd) for odd in (math.nan, math.inf, -math.inf)}


def hard_inputs(function, inputs):
    """By label: `inputs` as they are, and then with each float tensor in turn spoilt in each way."""
    cases = {"clean": inputs}
    for at, values in enumerate(inputs):
        if values.is_floating_point() and values.dim() and values.numel():
            are_parameters = at == len(inputs) - 1 and hasattr(function, "takes_parameters")
            for label, spoil in (FINITE if are_parameters else FINITE | NOT_FINITE).items():
                spoilt = spoil(values.detach()).requires_grad_(values.requires_grad)
                cases[f"input {at}, {label}"] = [*inputs[:at], spoilt, *inputs[at + 1 :]]
    return cases


def _doubled(tensor, axes):
    doubled = tensor.detach()
    for axis in axes:
        doubled = doubled.repeat_interleave(2, axis)
    if doubled.is_floating_point():
        doubled = doubled + torch.rand_like(doubled) / 10
    return doubled.requires_grad_(tensor.requires_grad)


def _second_size(function, inputs):
    """Larger inputs that `function` takes, and the axes of each that grew. Some rows have none.

    Every axis that is as long as the first input's longest doubles, and so does every axis that is as long as
    its first. Failing that, one of the two does.
    """
    longest, first = max(inputs[0].shape), len(inputs[0])
    for lengths in {longest, first}, {longest}, {first}:
        axes = [[axis for axis, length in enumerate(t.shape) if length in lengths - {1}] for t in inputs]
        larger = [*map(_doubled, inputs, axes)]
        with suppress(ValueError, RuntimeError):
            function(*larger)
            return larger, axes
    return inputs, [[] for _ in inputs]


def cases_of(function, inputs):
    return hard_inputs(function, inputs) | {"second size": _second_size(function, inputs)[0]}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported_row(name, dtype):
    """The row's function, its exported program, and the cases to give both.

    An op must export for any size. Other rows may fix their sizes, or read values and so not export at all.
    """
    function, inputs = TABLE[name].prepare(dtype=dtype)
    larger, axes = _second_size(function, inputs)
    is_op = TABLE[name].kind in (Kind.OP, Kind.COMPOSED)
    shapes = tuple(dict.fromkeys(grown, Dim.DYNAMIC if is_op else Dim.AUTO) for grown in axes)
    try:
        program = torch.export.export(Calling(function), tuple(inputs), dynamic_shapes=(shapes,))
    except RuntimeError as error:
        if is_op or not needs_values(error):
            raise
        pytest.skip("it reads a tensor's values, so export refuses it")
    cases = hard_inputs(function, inputs)
    with nullcontext() if is_op else suppress(AssertionError, RuntimeError):
        program.module()(*larger)
        cases["second size"] = larger
    return function, program, cases


def _run(function, inputs):
    """Every result and then, if the first is finite, the gradients of a fixed mix of its entries."""
    torch.default_generator.manual_seed(0)
    results = tree_leaves(function(*inputs))
    if results and results[0].requires_grad and results[0].isfinite().all():
        mix = torch.arange(results[0].numel()).cos().to(results[0]).view(results[0].shape)
        leaves = [t for t in inputs if t.requires_grad]
        results += torch.autograd.grad(results[0], leaves, mix, materialize_grads=True)
    return with_nan_for_infinity(results)


def assert_same_results(function, reference, cases, tolerance=None):
    """On each labelled case, it gives what `reference` does. If that refuses the case, so must it."""
    for label, inputs in cases.items():
        try:
            expected = _run(reference, inputs)
        except ValueError:
            with pytest.raises(Exception):  # noqa: B017  a graph has errors of its own
                _run(function, inputs)
            continue
        torch.testing.assert_close(
            _run(function, inputs),
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda message, label=label: f"{label}: {message}",
        )
