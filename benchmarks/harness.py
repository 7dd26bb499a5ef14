"""Runs a job's contenders in turn, so that a drifting machine slows them all alike."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

OURS = "points-kernels"


@dataclass(frozen=True)
class Job:
    """`agree(ours, theirs)` raises unless a peer's result answers the same question as ours."""

    name: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    agree: Callable[[Any, Any], None]
    unchecked: tuple[str, ...] = ()  # peers with known faults, which are timed all the same


def optional(module: str) -> ModuleType | None:
    try:
        return import_module(module)
    except ImportError:
        return None


def best_times(job: Job, rounds: int) -> dict[str, float]:
    """Each contender's fastest run, in seconds. The first, untimed round compares their results."""
    expected = job.ours()
    for name, run in job.peers.items():
        if name not in job.unchecked:
            job.agree(expected, run())
    del expected
    contenders = {OURS: job.ours, **job.peers}
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.02)  # lets the last contender's threads stop spinning
            for _ in range(2):  # the second run finds its own threads awake
                start = time.perf_counter()
                run()
                best[name] = min(best[name], time.perf_counter() - start)
    return best
