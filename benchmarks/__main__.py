"""Times points-kernels beside every installed peer, checks that they agree, writes a table and a chart."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from .comparison import Limits, Outcome
from .harness import installed
from .suite import Suite
from .worker import Worker, WorkerError

DEFAULT_LIMITS = {"cpu": Limits(5, first_call=60, timing=60), "cuda": Limits(5, first_call=30, timing=1)}
FIRST_CALLS_PER_JOB = 10  # a job that takes longer than this many is taken to hang


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "scans", nargs="?", type=Path, help="a folder of scans in metres (default: generated ones)"
    )
    parser.add_argument("--device", choices=list(DEFAULT_LIMITS), default="cpu")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the rows whose names contain this")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets (default: 5)")
    parser.add_argument(
        "--budget",
        type=float,
        metavar="SECONDS",
        help="for a peer's first call, in which it may compile (default: 60, or 30 on a GPU)",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="default: build/benchmarks"
    )
    args = parser.parse_args()
    if args.scans and not args.scans.is_dir():
        parser.error(f"{args.scans} is not a folder")
    if args.rounds < 1 or (args.budget is not None and not args.budget > 0):
        parser.error("--rounds and --budget must be above 0")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    return args


def _fill_table(
    worker: Worker, columns: list[str], names: list[str], say: Callable[[str], None]
) -> dict[str, Outcome]:
    say(f"\n| {' | '.join(columns)} |\n|---{'|---:' * (len(columns) - 1)}|")
    outcomes = {}
    for name in names:
        try:
            outcome = worker.call("measure", name)
        except WorkerError as error:
            outcome = Outcome(["failed"], failures=[str(error)])
        say(f"| {' | '.join([name, *outcome.cells])} |")
        for failure in outcome.failures:
            print(f"FAILED: {name}: {failure}", flush=True)
        outcomes[name] = outcome
    return outcomes


def run(worker: Worker, only: str, out: Path) -> int:
    """Writes each row as it comes. The exit status is 1 if a job failed, or a peer disagreed with us."""
    out.mkdir(parents=True, exist_ok=True)
    outcomes: dict[str, Outcome] = {}
    with (out / "table.md").open("w") as table:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=table, flush=True)

        say(worker.call("title"))
        hardware = worker.call("hardware")
        for columns, names in worker.call("tables"):
            if chosen := [name for name in names if only.lower() in name.lower()]:
                outcomes |= _fill_table(worker, columns, chosen, say)
        say("")
        for name, outcome in outcomes.items():
            for remark in outcome.failures + outcome.notes:
                say(f"- {name}: {remark}")

    if not outcomes:
        print(f"error: no row's name contains {only!r}", file=sys.stderr)
        return 2
    ratios = {name: outcome.ratio for name, outcome in outcomes.items() if outcome.ratio}
    if ratios and installed("matplotlib"):
        from .chart import draw

        draw(ratios, hardware, out / "chart.png")
    print(f"Wrote {out}")
    return int(any(outcome.failures for outcome in outcomes.values()))


def main() -> int:
    args = _parse_arguments()
    defaults = DEFAULT_LIMITS[args.device]
    limits = Limits(args.rounds, args.budget or defaults.first_call, defaults.timing)
    suite = partial(Suite, args.scans, torch.device(args.device), limits)
    worker = Worker(suite, FIRST_CALLS_PER_JOB * max(limits.first_call, defaults.first_call))
    try:
        return run(worker, args.only, args.out)
    except WorkerError as error:
        print(f"FAILED: loading the scenes: {error}")
        return 1
    finally:
        worker.stop()


if __name__ == "__main__":
    sys.exit(main())
