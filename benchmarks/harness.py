"""Runs a job's contenders in turn, so that a drifting machine slows them all alike."""

import ctypes
import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

OURS = "points-kernels"

Run = Callable[[], Any]


@dataclass(frozen=True)
class Job:
    """`agree(ours, theirs)` raises unless a peer's result answers the same question as ours."""

    name: str
    ours: Run
    peers: dict[str, Run]
    agree: Callable[[Any, Any], None]
    unchecked: tuple[str, ...] = ()  # peers with known faults, which are timed all the same

    def check(self) -> None:
        expected = self.ours()
        for name, run in self.peers.items():
            if name not in self.unchecked:
                self.agree(expected, run())


def optional(module: str) -> ModuleType | None:
    try:
        return import_module(module)
    except ImportError:
        return None


def seconds(run: Run, device: torch.device) -> float:
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def best_times(contenders: Mapping[str, Run], rounds: int, device: torch.device) -> dict[str, float]:
    """Each contender's fastest run, in seconds."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.02)  # lets the last contender's threads stop spinning
            best[name] = min(best[name], seconds(run, device), seconds(run, device))  # now its own are awake
    return best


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


def agree_within_rounding(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> None:
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).abs().max() <= max(1e-4, 8 * torch.finfo(mine.dtype).eps) * other.abs().max()
