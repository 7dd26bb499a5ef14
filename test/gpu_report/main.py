"""Builds, checks, tests, sanitizes, times and profiles the CUDA code on this machine's GPU.

OUT gets summary.md and a log for each stage. Nothing is downloaded. The exit status is 1 if a stage failed,
and 2 if there is no GPU.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from .machine import NoGpuError, describe
from .runner import Outcome, Stage, run_stage
from .stages import SECONDS, stages

PROBE_SECONDS = 60
MAX_LISTED_LINES = 2000  # more than there are tests, so that every failing one is named


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="test/gpu-report", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to write to")
    parser.add_argument(
        "--scans", type=Path, metavar="FOLDER", help="scans in metres (default: generated ones)"
    )
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="wheels to install for the benchmarks")
    parser.add_argument(
        "--stages", default=",".join(SECONDS), metavar="NAME,...", help="those to run (default: %(default)s)"
    )
    parser.add_argument(
        "--time-scale",
        type=float,
        default=1,
        metavar="FACTOR",
        help="multiplies the time limits, for a machine with fewer than 16 cores or a slow GPU",
    )
    args = parser.parse_args(argv)
    args.stages = args.stages.split(",")
    if unknown := [name for name in args.stages if name not in SECONDS]:
        parser.error(f"unknown stage {unknown[0]!r}; the stages are {', '.join(SECONDS)}")
    if not 0 < args.time_scale <= 1000:
        parser.error(f"--time-scale must be above 0 and at most 1000, got {args.time_scale:g}")
    for folder in (args.scans, args.peers):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if args.peers and not any(args.peers.glob("*.whl")):
        parser.error(f"{args.peers} holds no wheels")
    if args.out.exists() and not args.out.is_dir():
        parser.error(f"{args.out} is not a folder")
    return args


def _summary(facts: dict[str, str], outcomes: dict[str, Outcome]) -> str:
    lines = ["# GPU report", "", *(f"- {name}: {value}" for name, value in facts.items())]
    lines += ["", "| Stage | Verdict | Seconds |", "|---|---|---:|"]
    lines += [f"| {name} | {each.verdict} | {each.seconds:.0f} |" for name, each in outcomes.items()]
    for name, outcome in outcomes.items():
        failures = list(dict.fromkeys(outcome.failures))
        if not failures and not outcome.results:
            continue
        lines += ["", f"## {name}", ""]
        lines += [f"- {failure}" for failure in failures[:MAX_LISTED_LINES]]
        if len(failures) > MAX_LISTED_LINES:
            lines.append(f"- and {len(failures) - MAX_LISTED_LINES} more")
        lines += [""] * bool(failures and outcome.results) + outcome.results[:MAX_LISTED_LINES]
    return "\n".join(lines) + "\n"


def report(chosen: list[Stage], facts: dict[str, str], out: Path, seconds: float) -> int:
    """Runs the stages in turn, and rewrites the summary after each. Returns the exit status.

    A stage gets its own limit and the time that earlier ones did not use, so all end within `seconds`.
    """
    out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    outcomes = {stage.name: Outcome("not reached") for stage in chosen}
    for index, stage in enumerate(chosen):
        outcomes[stage.name].verdict = "unfinished"
        (out / "summary.md").write_text(_summary(facts, outcomes))
        reserved = sum(later.seconds for later in chosen[index + 1 :])
        limit = max(stage.seconds / 2, deadline - time.monotonic() - reserved)
        outcomes[stage.name] = outcome = run_stage(stage, limit, out / f"{stage.name}.log")
        print(f"{stage.name}: {outcome.verdict}, {outcome.seconds:.0f} s", flush=True)
    (out / "summary.md").write_text(_summary(facts, outcomes))
    print(f"Wrote {out / 'summary.md'}")
    return int(any(outcome.verdict != "passed" for outcome in outcomes.values()))


def main(argv: list[str] | None = None) -> int:
    began, args = time.monotonic(), _parse_arguments(argv)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stage is ended too
    python = (
        os.path.abspath(shutil.which(given) or given) if (given := os.getenv("PYTHON")) else sys.executable
    )
    try:
        facts = describe(python, PROBE_SECONDS)
    except NoGpuError as error:
        print(f"gpu-report: no GPU to report on: {error}", file=sys.stderr)
        return 2
    seconds = {name: limit * args.time_scale for name, limit in SECONDS.items()}
    scans, peers = (folder and folder.resolve() for folder in (args.scans, args.peers))
    chosen = [stage for stage in stages(python, scans, peers, seconds) if stage.name in args.stages]
    return report(chosen, facts, args.out, sum(seconds.values()) - (time.monotonic() - began))
