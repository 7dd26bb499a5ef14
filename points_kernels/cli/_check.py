"""Compare every op on a device with the CPU, forward and backward, in every dtype."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ._check_cases import Case, cases
from ._device import add_device_option, choose_device

# The largest difference allowed in a sum, as a share of the result's largest value.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5, torch.float64: 1e-13}
TF32_TOLERANCE = 2e-3


class Subject(NamedTuple):
    """What is compared with the CPU."""

    device: torch.device
    multiprocessors: int
    settings: dict[str, Callable[[], AbstractContextManager[Any]]]
    """Each case runs once inside each of these."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    if device.type == "cpu":
        print("Comparing the CPU on one thread with the CPU on all of them")
        return compare(Subject(device, 2, {"one thread": _one_thread}))
    gpu = torch.cuda.get_device_properties(device)
    print(f"Comparing {gpu.name} with the CPU")
    settings = {"default stream": nullcontext, "side stream": lambda: _busy_side_stream(device)}
    return compare(Subject(device, gpu.multi_processor_count, settings))  # type: ignore[arg-type]


def compare(subject: Subject) -> int:
    """Prints each mismatch and a line per dtype, and returns the exit status."""
    failed = False
    for dtype in TOLERANCES:
        torch.manual_seed(0)
        name, verdicts = str(dtype).removeprefix("torch."), []
        for case in cases(dtype, subject.multiprocessors):
            expected = _results(case, torch.device("cpu"))
            for setting, enter in subject.settings.items():
                with enter():
                    mismatch = _mismatch(case, dtype, _results(case, subject.device), expected)
                if mismatch:
                    print(f"MISMATCH: {case.name}, {name}, {setting}: {mismatch}")
                verdicts.append(mismatch is None)
        print(f"{name:<10}{sum(verdicts)} of {len(verdicts)} agree", flush=True)
        failed |= not all(verdicts)
    return int(failed)


def _results(case: Case, device: torch.device) -> list[Tensor]:
    """The op's results and then its gradients, on the CPU."""
    inputs = [t.to(device).clone().requires_grad_(t.is_floating_point()) for t in case.inputs]
    with _modes(case):
        results = tree_leaves(case.op(*inputs))
        outputs = [result for result in results if result.requires_grad]
        if outputs:
            generator = torch.Generator().manual_seed(0)
            grads = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
            results += torch.autograd.grad(
                outputs, [t for t in inputs if t.requires_grad], grads, allow_unused=True
            )
    return [result.detach().cpu() for result in results if result is not None]


def _mismatch(case: Case, dtype: torch.dtype, actual: list[Tensor], expected: list[Tensor]) -> str | None:
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        atol = 0.0
        if theirs.is_floating_point() and theirs.numel() and not case.exact:
            share = TF32_TOLERANCE if case.tf32 else max(TOLERANCES[dtype], TOLERANCES[theirs.dtype])
            atol = share * float(theirs.abs().max())
        try:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)
        except AssertionError as error:
            return f"result {index}: {' '.join(str(error).split())}"
    return None


@contextmanager
def _modes(case: Case) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    deterministic, precision = torch.are_deterministic_algorithms_enabled(), matmul.fp32_precision
    torch.use_deterministic_algorithms(case.deterministic)
    matmul.fp32_precision = "tf32" if case.tf32 else "ieee"
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(deterministic)
        matmul.fp32_precision = precision


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _busy_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream is kept busy, so a kernel sent there by mistake would finish too late."""
    ballast = torch.zeros(4096, 4096, device=device)
    for _ in range(8):
        ballast = ballast @ ballast
    with torch.cuda.stream(torch.cuda.Stream(device)):
        yield
    torch.cuda.synchronize(device)
