"""Calls of `torch.ops.points_kernels.*` that skip Python's checks, each with one argument spoilt.

Such a call may raise, or return if it is still well formed. It must never touch memory that is not its own,
which the emulator and the sanitizers report.
"""

import pytest
import torch

from emulator import emulated
from points_kernels._core.errors import raise_as_documented
from support.recording import calls_of, our_ops

OPS = our_ops(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))


def spoilt_tensors(tensor):
    for axis, size in enumerate(tensor.shape):
        yield tensor.narrow(axis, 0, size // 2).clone()
        yield tensor.narrow(axis, 0, 0).clone()
        yield torch.cat([tensor, tensor], axis)
    yield tensor.new_zeros(())
    for dtype in torch.bool, torch.int16, torch.float16, torch.float64:
        yield tensor.to(dtype)
    if tensor.is_floating_point():
        yield torch.full_like(tensor, torch.nan)
    elif count := tensor.numel():
        yield tensor.flip(0)
        yield tensor + 1
        for value in -2, 1000, torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max:
            for place in {0, count // 2, count - 1}:
                yield tensor.flatten().index_fill(0, torch.tensor(place), value).view(tensor.shape)


def spoilt(value):
    if isinstance(value, torch.Tensor):
        return spoilt_tensors(value.detach())
    if isinstance(value, list):
        return [[], value * 2, *([item] * 3 for item in spoilt(value[0]))]
    by_type = {
        bool: [not value],
        int: [-(2**63), -1, 0, 1000, 2**31, 2**63 - 1],
        float: [-1.0, 0.0, torch.nan, torch.inf],
        str: [""],
    }
    return by_type.get(type(value), [])


def assert_contained(name, back_end):
    calls = calls_of(name, back_end)
    assert calls, f"no row of the op table in test/support/calls.py calls {name}"
    for op, args in calls:
        for position, value in enumerate(args):
            for wrong in spoilt(value):
                try:
                    with torch.no_grad():
                        op(*args[:position], wrong, *args[position + 1 :])
                except ValueError as error:
                    with pytest.raises(ValueError):  # under a torch that keeps only the text, too
                        raise_as_documented(RuntimeError(str(error)))
                except RuntimeError as error:
                    assert "device assert" in str(error), f"argument {position} = {wrong}"


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", OPS)
def test_on_the_cpu(name):
    assert_contained(name, "cpu")


@pytest.mark.parametrize("name", OPS)
def test_on_emulated_cuda(name):
    """A real GPU is left out, since its first device assert would spoil every later test."""
    with emulated():
        assert_contained(name, "emulated")
