"""Runs a job's contenders in turn, so that a drifting machine slows them all alike."""

import ctypes
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

OURS = "points-kernels"

# A GPU's turn is a burst of calls that lasts about this long, so that the host runs ahead as in training.
BURST_SECONDS = 0.04

Run = Callable[[], Any]


@dataclass(frozen=True)
class Peer:
    """`prepare` takes the imported package and gives the run. Both happen in that package's own process."""

    package: str
    prepare: Callable[[ModuleType], Run]
    only_on: str | None = None
    """A device type."""
    checked: bool = True
    """A peer with a known fault is timed all the same."""
    convolves_by_products: bool = False
    """Whether its matrix products may use TF32 wherever a convolution may. Distances never do."""


def in_torch(run: Run, **options: Any) -> Peer:
    return Peer("torch", lambda _: run, **options)


@dataclass(frozen=True)
class Job:
    """`agree(ours, theirs)` raises unless a peer's result answers the same question as ours."""

    ours: Run
    peers: dict[str, Peer]
    agree: Callable[[Any, Any], None]
    tf32: bool = True
    """Whether float32 convolutions on a GPU may use TF32, as they do by default."""


Jobs = Iterator[tuple[str, Callable[[], Job]]]  # by name; nothing is built until it is wanted


def installed(package: str) -> bool:
    return find_spec(package) is not None


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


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


def take_turn(run: Run, device: torch.device) -> float:
    """Seconds a call."""
    if device.type == "cuda":
        alone = _seconds(run, device)
        calls = int(BURST_SECONDS / alone)
        return _seconds(run, device, calls) if calls > 1 else alone
    time.sleep(0.02)  # lets the last contender's threads stop spinning
    return min(_seconds(run, device), _seconds(run, device))  # by the second, its own are awake


def best_turns(
    turns: Mapping[str, Callable[[], float]], rounds: int, budget: float = math.inf
) -> dict[str, float]:
    """Each contender's least result. One that has used `budget` seconds sits out."""
    best, used = dict.fromkeys(turns, math.inf), dict.fromkeys(turns, 0.0)
    for _ in range(rounds):
        for name, turn in turns.items():
            if used[name] <= budget:
                began = time.perf_counter()
                best[name] = min(best[name], turn())
                used[name] += time.perf_counter() - began
    return best


def best_times(contenders: Mapping[str, Run], rounds: int, device: torch.device) -> dict[str, float]:
    """Each contender's seconds a call, in its best turn."""
    return best_turns({name: partial(take_turn, run, device) for name, run in contenders.items()}, rounds)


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
        generator = torch.Generator(like.device).manual_seed(0)
        grad = torch.empty_like(like).copy_(torch.randn(like.shape, generator=generator, device=like.device))

    def run() -> tuple[Tensor, ...]:
        out = forward()
        return out.detach(), *torch.autograd.grad(out, inputs, grad)

    return run


def agree_within_rounding(
    ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...], rounded_to: torch.dtype = torch.float32
) -> None:
    tolerance = max(1e-4, 8 * torch.finfo(rounded_to).eps)
    for mine, other in zip(ours, theirs, strict=True):
        share = float((mine - other).detach().abs().max() / other.detach().abs().max())
        assert share <= tolerance, f"they differ by {share:.2g} of the largest value"
