"""Runs the stages in turn, and keeps the output and the three files up to date as each row comes."""

import json
import time
from datetime import datetime
from pathlib import Path

from .runner import Outcome, Stage, run_stage
from .summary import Record, summary, times

SUMMARY, TIMES, LOG = "summary.md", "times.jsonl", "log.txt"
MAX_PRINTED_FAILURES = 5


class Report:
    """The summary is this run's. The times and the log are appended to, so that no earlier run is lost."""

    def __init__(self, stages: list[Stage], facts: dict[str, str], out: Path) -> None:
        self._stages, self._facts, self._out = stages, facts, out
        self._outcomes = {stage.name: Outcome("not reached") for stage in stages}
        out.mkdir(parents=True, exist_ok=True)
        with (out / TIMES).open("a") as file:
            began = datetime.now().astimezone().isoformat(timespec="seconds")
            file.write(json.dumps({"run": began, **facts}) + "\n")
            self._first_record = file.tell()

    def run(self, seconds: float) -> int:
        """Ends within `seconds`, and returns the exit status."""
        print(*(f"{name}: {value}" for name, value in self._facts.items()), sep="\n", flush=True)
        try:
            self._run_stages(time.monotonic() + seconds)
        finally:  # also after a signal
            self._write_summary()
            if records := self._records():
                print(f"\n{times(records).strip()}\n")
            print("; ".join(f"{name}: {outcome.verdict}" for name, outcome in self._outcomes.items()))
            print(f"Wrote {self._out / SUMMARY}", flush=True)
        return int(any(outcome.verdict != "passed" for outcome in self._outcomes.values()))

    def _run_stages(self, deadline: float) -> None:
        """A stage gets its own limit, and what earlier ones left. Any shortfall falls on the last stages."""
        for index, stage in enumerate(self._stages):
            left = deadline - time.monotonic()
            if left <= 0:
                return
            reserved = 0 if stage.essential else sum(later.seconds for later in self._stages[index + 1 :])
            limit = min(left, max(stage.seconds, left - reserved))
            self._outcomes[stage.name].verdict = "unfinished"
            self._show(f"\n## {stage.name}")
            self._outcomes[stage.name] = outcome = run_stage(stage, limit, self._out / LOG, self._show)
            verdict = f"{stage.name}: {outcome.verdict}, {outcome.seconds:.0f} s"
            self._show("\n".join([*outcome.failures[:MAX_PRINTED_FAILURES], verdict]))
            if stage.essential and outcome.verdict != "passed":
                return

    def _show(self, text: str) -> None:
        self._write_summary()
        print(text, flush=True)

    def _records(self) -> list[Record]:
        *lines, _unfinished = (self._out / TIMES).read_bytes()[self._first_record :].split(b"\n")
        return [json.loads(line) for line in lines]

    def _write_summary(self) -> None:
        """In one step, so that a kill leaves a whole one."""
        draft = self._out / f"{SUMMARY}.new"
        draft.write_text(summary(self._facts, self._outcomes, self._records()))
        draft.replace(self._out / SUMMARY)
