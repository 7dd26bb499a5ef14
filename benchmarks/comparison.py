"""Checks and times a job beside its peers. Each peer's package has a process of its own, and so do we.

So a peer that fails, hangs or spoils its GPU context costs only itself.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from .harness import OURS, best_turns
from .worker import Worker, WorkerError, WorkerTimeoutError

MAX_TIMEOUTS = 2  # a package that hangs in every row would otherwise use up everybody's time
LONG_CALL = 5  # times the limit for a hang, to load the scenes or to measure a whole ratio


class Limits(NamedTuple):
    rounds: int
    first_call: float
    """Seconds for a peer's first call, in which it may compile and tune its kernels."""
    timing: float
    """Seconds after which a contender gets no more turns."""
    hang: float
    """Seconds for any other call."""


@dataclass
class Outcome:
    row: str
    ms: dict[str, float] = field(default_factory=dict)
    """By contender."""
    peak_mb: dict[str, float] = field(default_factory=dict)
    """On a GPU: ours, and the fastest peer's."""
    peers: list[str] = field(default_factory=list)
    """All that are installed, whether or not they ran."""
    notes: list[str] = field(default_factory=list)
    """Which peers were left out, and why."""
    failures: list[str] = field(default_factory=list)

    @property
    def fastest_peer(self) -> str | None:
        return min((name for name in self.ms if name != OURS), key=self.ms.__getitem__, default=None)

    @property
    def ratio(self) -> float:
        return self.ms[self.fastest_peer or OURS] / self.ms[OURS]


class Comparison:
    """`make_suite` gives a `Suite` in each process."""

    def __init__(self, make_suite: Callable[[], object], limits: Limits) -> None:
        self._limits = limits
        self._workers: dict[str, Worker] = defaultdict(partial(Worker, make_suite))
        self._timeouts: Counter[str] = Counter()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def ask(self, method: str, *arguments: object) -> Any:
        return self._workers[OURS].call(LONG_CALL * self._limits.hang, method, *arguments)

    def measure(self, row: str, wanted: str = "", needs_peer: bool = False) -> Outcome | None:
        """Beside the peers whose names match `wanted`. With `needs_peer`, a row that has none gives None."""
        outcome = Outcome(row)
        try:
            packages = self._call(OURS, "peers", row)
            outcome.peers = list(packages)
            packages = {peer: package for peer, package in packages.items() if re.search(wanted, peer)}
            if needs_peer and not packages:
                return None
            self._call(OURS, "run_ours", row)
            admitted = {
                peer: package for peer, package in packages.items() if self._admit(outcome, peer, package)
            }
            self._time(outcome, {OURS: OURS, **admitted})
        except WorkerError as error:
            outcome.failures.append(str(error))
        finally:
            self._free_memory()
        return outcome

    def _call(self, package: str, method: str, *arguments: object, seconds: float | None = None) -> Any:
        try:
            return self._workers[package].call(seconds or self._limits.hang, method, *arguments)
        except WorkerTimeoutError:
            self._timeouts[package] += 1
            raise

    def _admit(self, outcome: Outcome, peer: str, package: str) -> bool:
        """Whether the peer's first call ends in time, and agrees with ours."""
        if self._timeouts[package] >= MAX_TIMEOUTS:
            outcome.notes.append(f"{peer} is left out, having run out of time {MAX_TIMEOUTS} times")
            return False
        try:
            self._call(package, "run_ours", outcome.row)
            difference = self._call(package, "try_peer", outcome.row, peer, seconds=self._limits.first_call)
        except WorkerError as error:
            outcome.notes.append(f"{peer} does not run: {error}")
            return False
        if difference:
            outcome.failures.append(f"{peer} disagrees: {difference}")
        return not difference

    def _time(self, outcome: Outcome, packages: dict[str, str]) -> None:
        lost = set()

        def ask(contender: str, method: str) -> Any:
            """A peer that fails gives NaN from then on. Our own failure fails the row."""
            try:
                if contender not in lost:
                    return self._call(packages[contender], method, outcome.row, contender)
            except WorkerError as error:
                if contender == OURS:
                    raise
                lost.add(contender)
                outcome.notes.append(f"{contender} stopped running: {error}")
            return math.nan

        turns = {contender: partial(ask, contender, "turn") for contender in packages}
        best = best_turns(turns, self._limits.rounds, self._limits.timing)
        outcome.ms = {
            contender: 1e3 * seconds for contender, seconds in best.items() if contender not in lost
        }
        for contender in filter(None, (OURS, outcome.fastest_peer)):
            if (peak := ask(contender, "gpu_peak")) is not None and contender not in lost:
                outcome.peak_mb[contender] = peak / 1e6

    def _free_memory(self) -> None:
        for package, worker in self._workers.items():
            if worker.running:
                with suppress(WorkerError):  # a process that has died holds none
                    self._call(package, "free_memory")
