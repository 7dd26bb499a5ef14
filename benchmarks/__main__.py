"""Times points-kernels beside every installed peer, checks that they agree, writes a table and a chart."""

import argparse
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

from . import options, table
from .comparison import Comparison, Limits, Outcome
from .harness import OURS, installed
from .suite import Suite
from .table import three_digits
from .worker import WorkerError, import_torch_once

DEFAULT_LIMITS = {
    "cpu": Limits(rounds=5, first_call=60, timing=60, hang=120),
    "cuda": Limits(rounds=5, first_call=30, timing=0.5, hang=20),
}
NO_PEER = "(?!)"


def _parse_arguments() -> argparse.Namespace:
    parser = options.common_parser("benchmarks", __doc__, "cpu")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the rows whose names contain this")
    contenders = parser.add_mutually_exclusive_group()
    contenders.add_argument("--alone", action="store_true", help="run no peer")
    contenders.add_argument(
        "--peers",
        type=options.regex,
        metavar="REGEX",
        help="run the peers whose names match, and only the rows that have one",
    )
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
    args = options.parse(parser)
    if args.rounds < 1 or (args.budget is not None and not args.budget > 0):
        parser.error("--rounds and --budget must be above 0")
    return args


def _cells(outcome: Outcome) -> dict[str, str]:
    """By column."""
    if OURS not in outcome.ms:
        return {"Ours, ms": "failed"}
    cells = {"Ours, ms": three_digits(outcome.ms[OURS]), "Fastest peer": outcome.fastest_peer or "none"}
    if outcome.fastest_peer:
        cells["Peer, ms"] = three_digits(outcome.ms[outcome.fastest_peer])
        cells["Ratio"] = f"{three_digits(outcome.ratio)}x"
    cells["Peak MB"] = " / ".join(map(three_digits, outcome.peak_mb.values()))
    return cells


def _beside_peers(
    comparison: Comparison, names: list[str], args: argparse.Namespace, say: Callable[[str], None]
) -> list[Outcome]:
    columns = ["Ours, ms"] if args.alone else ["Ours, ms", "Fastest peer", "Peer, ms", "Ratio"]
    columns += ["Peak MB"] if args.device == "cuda" else []
    if names:
        say(f"\n{table.heading(columns, args.rehearse)}")
    outcomes = []
    for name in names:
        wanted = NO_PEER if args.alone else args.peers or ""
        if outcome := comparison.measure(name, wanted, needs_peer=args.peers is not None):
            options.record(args, **asdict(outcome))
            cells = _cells(outcome)
            say(table.row(name, *(cells.get(column, "") for column in columns)))
            _announce_failures(outcome)
            outcomes.append(outcome)
    return outcomes


def _against_ourselves(
    comparison: Comparison, names: list[str], args: argparse.Namespace, say: Callable[[str], None]
) -> list[Outcome]:
    if names:
        say("\n| Against ourselves | Ratio |\n|---|---:|")
    outcomes = [Outcome(name) for name in names]
    for outcome in outcomes:
        try:
            ratio = comparison.ask("ratio", outcome.row)
        except WorkerError as error:
            ratio, outcome.failures = None, [str(error)]
        options.record(args, row=outcome.row, ratio=ratio, failures=outcome.failures)
        say(table.row(outcome.row, "failed" if ratio is None else f"{ratio:.2f}x"))
        _announce_failures(outcome)
    return outcomes


def _announce_failures(outcome: Outcome) -> None:
    for failure in outcome.failures:
        print(f"FAILED: {outcome.row}: {failure}", flush=True)


def run(comparison: Comparison, args: argparse.Namespace) -> int:
    """Writes each row as it comes. The exit status is 1 if a job failed, or a peer disagreed with us."""
    hardware, title = comparison.ask("hardware"), comparison.ask("title")
    jobs, ratios = (
        [name for name in names if args.only.lower() in name.lower()] for names in comparison.ask("rows")
    )
    if args.alone or args.peers is not None:
        ratios = []
    if not jobs and not ratios:
        print(f"error: no row's name contains {args.only!r}", file=sys.stderr)
        return 2

    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "table.md").open("w") as file:

        def say(line: str) -> None:
            print(line, file=file, flush=True)
            print(line, flush=True)

        say(title)
        outcomes = _beside_peers(comparison, jobs, args, say)
        outcomes += _against_ourselves(comparison, ratios, args, say)
        say("")
        for outcome in outcomes:
            for remark in outcome.failures + outcome.notes:
                say(f"- {outcome.row}: {remark}")

    if not outcomes:
        print(f"error: no row has an installed peer that matches {args.peers!r}", file=sys.stderr)
        return 2
    speed_ups = {outcome.row: outcome.ratio for outcome in outcomes if outcome.fastest_peer}
    if speed_ups and not args.rehearse and installed("matplotlib"):
        from .chart import draw

        draw(speed_ups, hardware, args.out / "chart.png")
    print(f"Wrote {args.out}")
    return int(any(outcome.failures for outcome in outcomes))


def main() -> int:
    args = _parse_arguments()
    defaults = DEFAULT_LIMITS[args.device]
    first_call = args.budget or defaults.first_call
    limits = Limits(args.rounds, first_call, defaults.timing, max(defaults.hang, 2 * first_call))
    suite = partial(Suite, options.scenes_of(args), args.rounds)
    import_torch_once()
    with closing(Comparison(suite, limits)) as comparison:
        try:
            return run(comparison, args)
        except WorkerError as error:
            print(f"FAILED: loading the scenes: {error}")
            return 1


if __name__ == "__main__":
    sys.exit(main())
