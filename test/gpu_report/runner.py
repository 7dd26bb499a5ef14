"""Runs one stage: its commands side by side, under one time limit, with their output logged as it comes."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
MAX_LOG_BYTES = 1500_000  # for each stage
MAX_LINE_BYTES = 2000


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    commands: dict[str, list[str]]
    """By the label that marks their lines in the log. A lone command needs none."""
    failure: str = r"error|Error"
    """Matches the lines that name what failed."""
    result: str = r"(?!)"
    """Matches the lines that belong in the summary however it went."""
    shown: str = r"(?!)"
    """Matches the lines that are printed as they come."""
    environment: dict[str, str] = field(default_factory=dict)
    essential: bool = False
    """It may use the later stages' time, since they do not run unless it passes."""


@dataclass
class Outcome:
    verdict: str = "passed"
    seconds: float = 0
    failures: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)


class _Log:
    """Several commands write to it. It stops growing at its limit, but goes on noting what matters."""

    def __init__(self, stage: Stage, file: IO[bytes], outcome: Outcome, show: Callable[[str], None]) -> None:
        self._stage, self._file, self._outcome, self._show = stage, file, outcome, show
        self._end = file.tell() + MAX_LOG_BYTES
        self._lock = threading.Lock()
        self.last_lines: dict[str, str] = {}

    def write(self, line: str) -> None:
        with self._lock:
            if self._file.tell() < self._end:
                self._file.write(f"{line}\n".encode())
                if self._file.tell() >= self._end:
                    self._file.write(b"[this stage's log is full]\n")

    def follow(self, label: str, pipe: IO[bytes]) -> None:
        while raw := pipe.readline(MAX_LINE_BYTES):
            text = raw.decode(errors="replace").rstrip()
            line = f"{label}: {text}" if label else text
            self.write(line)
            if text:
                self.last_lines[label] = line
            if re.search(self._stage.failure, text):
                self._outcome.failures.append(line)
            elif re.search(self._stage.result, text):
                self._outcome.results.append(line)
            elif re.search(self._stage.shown, text):
                self._show(line)


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def _signals_postponed() -> Iterator[None]:
    """Blocking them would not do, since a child inherits the mask."""
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: arrived.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])


def _run_commands(stage: Stage, seconds: float, log: _Log) -> dict[str, int | None]:
    """Each command's exit status, or None if it ran out of time."""
    deadline = time.monotonic() + seconds
    environment = os.environ | {"PYTHONUNBUFFERED": "1", **stage.environment}
    statuses: dict[str, int | None] = dict.fromkeys(stage.commands)
    processes = {}
    with contextlib.ExitStack() as cleanup:
        for label, command in stage.commands.items():
            log.write(f"$ {shlex.join(command)}")
            with _signals_postponed():  # until the process is sure to be killed
                processes[label] = process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                reader = threading.Thread(target=log.follow, args=(label, process.stdout), daemon=True)
                reader.start()
                cleanup.callback(reader.join, 2)  # a process that left its session may still hold the pipe
                cleanup.callback(_kill_with_descendants, process)
        for label, process in processes.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                statuses[label] = process.wait(max(0, deadline - time.monotonic()))
    return statuses


def run_stage(stage: Stage, seconds: float, path: Path, show: Callable[[str], None] = print) -> Outcome:
    """Appends to the log at `path`."""
    began, outcome = time.monotonic(), Outcome()
    with path.open("ab", buffering=0) as file:
        log = _Log(stage, file, outcome, show)
        log.write(f"## {stage.name}")
        if missing := {command[0] for command in stage.commands.values() if not shutil.which(command[0])}:
            outcome.verdict = f"FAILED: {', '.join(sorted(missing))} was not found"
            log.write(outcome.verdict)
            return outcome
        statuses = _run_commands(stage, seconds, log)
    outcome.seconds = time.monotonic() - began
    unsuccessful = {label: status for label, status in statuses.items() if status != 0}
    if not unsuccessful:
        outcome.failures.clear()
    elif None in unsuccessful.values():
        outcome.verdict = f"FAILED: stopped after {seconds:.0f} s"
    else:
        outcome.verdict = f"FAILED: exit status {next(iter(unsuccessful.values()))}"
    for label in unsuccessful:  # which names the case that hung or crashed
        last = log.last_lines.get(label)
        if last and last not in outcome.failures + outcome.results:
            outcome.failures.append(f"its last line: {last}")
    return outcome
