"""Checks and times one job beside its peers. A peer that fails, disagrees or dawdles costs only itself."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from .harness import OURS, Job, Run, best_times, kernel_seconds, peak_bytes, synchronize, tf32_allowed

MAX_PROFILED_SECONDS = 0.1  # a longer call may hold more launches than the profiler gets through in time


class Limits(NamedTuple):
    rounds: int
    first_call: float
    """Seconds for a peer's first call, in which it may compile and tune its kernels."""
    timing: float
    """Seconds after which a contender gets no more turns."""


@dataclass
class Outcome:
    cells: list[str] = field(default_factory=list)
    ratio: float | None = None
    notes: list[str] = field(default_factory=list)
    """Which peers were left out, and why."""
    failures: list[str] = field(default_factory=list)


class _OverBudget(BaseException):
    """Not an Exception, which a peer might catch and carry on."""


def three_digits(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def columns(device: torch.device) -> list[str]:
    on_gpu = ["Kernels, ms: ours / peer", "Peak MB: ours / peer"] if device.type == "cuda" else []
    return ["Job", "Ours, ms", "Fastest peer", "Peer, ms", "Ratio", *on_gpu]


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> NoReturn:
        raise _OverBudget

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _usable_peers(job: Job, device: torch.device, seconds: float, outcome: Outcome) -> dict[str, Run]:
    expected, usable = job.ours(), {}
    synchronize(device)  # so that no peer is blamed for a fault of ours
    for name, run in job.peers.items():
        try:
            with _time_limit(seconds):
                result = run()
                synchronize(device)
        except _OverBudget:
            outcome.notes.append(f"{name} took over {seconds:g} s for its first call")
            continue
        except Exception as error:
            outcome.notes.append(f"{name} does not run: {one_line(error)}")
            continue
        try:
            if name not in job.unchecked:
                job.agree(expected, result)
            usable[name] = run
        except AssertionError as error:
            outcome.failures.append(f"{name} disagrees: {one_line(error)}")
    return usable


def _kernel_time(run: Run, seconds: float) -> str:
    return three_digits(1e3 * kernel_seconds(run)) if seconds < MAX_PROFILED_SECONDS else "-"


def compare(job: Job, device: torch.device, limits: Limits) -> Outcome:
    """The cells are those of `columns`, after the job's name."""
    outcome = Outcome()
    with tf32_allowed(job.tf32):
        peers = _usable_peers(job, device, limits.first_call, outcome)
        contenders = {OURS: job.ours, **peers}
        times = best_times(contenders, limits.rounds, device, limits.timing)
        outcome.cells = [three_digits(1e3 * times[OURS]), "none", "", ""]
        shown = [OURS]
        if peers:
            fastest = min(peers, key=times.__getitem__)
            outcome.ratio = times[fastest] / times[OURS]
            outcome.cells[1:] = fastest, three_digits(1e3 * times[fastest]), f"{three_digits(outcome.ratio)}x"
            shown.append(fastest)
        if device.type == "cuda":
            kernels = (_kernel_time(contenders[name], times[name]) for name in shown)
            peaks = (three_digits(peak_bytes(contenders[name], device) / 1e6) for name in shown)
            outcome.cells += " / ".join(kernels), " / ".join(peaks)
    return outcome
