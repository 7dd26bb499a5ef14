"""Runs a job's contenders in turn, so that a drifting machine slows them all alike."""

import ctypes
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

OURS = "points-kernels"

# A GPU's turn is a burst of calls that lasts about this long, so that the host runs ahead as in training.
BURST_SECONDS = 0.02

Run = Callable[[], Any]


@dataclass(frozen=True)
class Job:
    """`agree(ours, theirs)` raises unless a peer's result answers the same question as ours."""

    ours: Run
    peers: dict[str, Run]
    agree: Callable[[Any, Any], None]
    unchecked: tuple[str, ...] = ()  # peers with known faults, which are timed all the same
    tf32: bool = False


Jobs = Iterator[tuple[str, Callable[[], Job]]]  # by name; nothing is built until it is wanted


def installed(package: str) -> bool:
    return find_spec(package) is not None


def deferred(module: str, prepare: Callable[[ModuleType], Run]) -> Run:
    """Imports and prepares a peer in its first call, where a failure costs only that peer."""
    prepared = cache(lambda: prepare(import_module(module)))
    return lambda: prepared()()


@contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _seconds(run: Run, device: torch.device, calls: int = 1) -> float:
    synchronize(device)
    began = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return (time.perf_counter() - began) / calls


def _take_turn(run: Run, device: torch.device) -> float:
    if device.type == "cuda":
        alone = _seconds(run, device)
        calls = int(BURST_SECONDS / alone)
        return _seconds(run, device, calls) if calls > 1 else alone
    time.sleep(0.02)  # lets the last contender's threads stop spinning
    return min(_seconds(run, device), _seconds(run, device))  # by the second, its own are awake


def best_times(
    contenders: Mapping[str, Run], rounds: int, device: torch.device, budget: float = math.inf
) -> dict[str, float]:
    """Each contender's seconds a call, in its best turn. One that has used `budget` seconds sits out."""
    best, used = dict.fromkeys(contenders, math.inf), dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, run in contenders.items():
            if used[name] <= budget:
                began = time.perf_counter()
                best[name] = min(best[name], _take_turn(run, device))
                used[name] += time.perf_counter() - began
    return best


def profiled(run: Run, calls: int = 1) -> tuple[list[Any], list[Any]]:
    """The profiler's totals over some calls on a GPU: those of all events, and those of the GPU's alone."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
    events = [event for event in profiler.key_averages() if not event.is_user_annotation]
    return events, [event for event in events if event.device_type == DeviceType.CUDA]


def kernel_seconds(run: Run, calls: int = 3) -> float:
    """How long a call keeps the GPU busy. What remains of its wall time is the host's."""
    _, kernels = profiled(run, calls)
    return sum(event.self_device_time_total for event in kernels) / calls / 1e6


def peak_bytes(run: Run, device: torch.device) -> int:
    """How far memory rises during a run. On the CPU that is the resident set, which needs Linux and glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident_peak()
    run()
    return _resident_peak() - before


def kept_bytes(forward: Run) -> int:
    """The memory of the tensors that a forward pass saves for backward."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(storages.values())


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def with_backward(forward: Callable[[], Tensor], *inputs: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    """Runs `forward`, then backward from a fixed gradient, laid out as the result is."""
    with torch.no_grad():
        like = forward()
        grad = torch.empty_like(like).copy_(
            torch.randn(like.shape, generator=torch.Generator().manual_seed(0))
        )

    def run() -> tuple[Tensor, ...]:
        out = forward()
        return out, *torch.autograd.grad(out, inputs, grad)

    return run


def agree_within_rounding(
    ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...], rounded_to: torch.dtype = torch.float32
) -> None:
    tolerance = max(1e-4, 8 * torch.finfo(rounded_to).eps)
    for mine, other in zip(ours, theirs, strict=True):
        share = float((mine - other).detach().abs().max() / other.detach().abs().max())
        assert share <= tolerance, f"they differ by {share:.2g} of the largest value"
