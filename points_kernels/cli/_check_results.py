"""Runs one of `check`'s cases, and says how its results differ from the expected ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._core.torch_internals import tree_leaves
from ._check_cases import Case

# The largest difference allowed in a sum, as a share of the result's largest value.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5, torch.float64: 1e-13}
# TF32 keeps 11 bits of each operand, so a product is off by at most 2**-10. In a sum they mostly cancel.
TF32_TOLERANCE = 2 * 2**-10


def results(case: Case, device: torch.device) -> list[Tensor]:
    """The op's results and then its gradients."""
    return next(_runs(case, device))


def mismatch(case: Case, dtype: torch.dtype, device: torch.device, expected: list[Tensor]) -> str | None:
    runs = _runs(case, device)
    actual = next(runs)
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        atol = 0.0
        if theirs.is_floating_point() and theirs.numel() and not case.exact:
            share = TF32_TOLERANCE if case.tf32 else max(TOLERANCES[dtype], TOLERANCES[theirs.dtype])
            atol = share * float(theirs.abs().max())
        try:
            torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=atol)
        except AssertionError as error:
            return f"result {index}: {' '.join(str(error).split())}"
    for number in range(2, case.runs + 1):
        for index, (first, again) in enumerate(zip(actual, next(runs), strict=True)):
            if not torch.equal(first, again):
                return f"result {index} changed in run {number}"
    return None


def _runs(case: Case, device: torch.device) -> Iterator[list[Tensor]]:
    """The results of one run after another, on the same inputs."""
    inputs = [
        t.to(device).clone().requires_grad_(case.gradients and t.is_floating_point()) for t in case.inputs
    ]
    generator, grads = torch.Generator().manual_seed(0), None
    while True:
        with _modes(case):
            values = tree_leaves(case.op(*inputs))
            if outputs := [value for value in values if value.requires_grad]:
                grads = grads or [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
                leaves = [t for t in inputs if t.requires_grad]
                values += torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
        yield [value.detach() for value in values if value is not None]


@contextmanager
def _modes(case: Case) -> Iterator[None]:
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    deterministic, precision = torch.are_deterministic_algorithms_enabled(), conv.fp32_precision
    torch.use_deterministic_algorithms(case.deterministic)
    conv.fp32_precision = "tf32" if case.tf32 else "ieee"
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(deterministic)
        conv.fp32_precision = precision
