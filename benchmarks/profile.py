"""Shows how much of a call is the GPU's kernels and how much is the host, and where each spends its time."""

import re
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from . import options, table
from .harness import Run, synchronize
from .suite import Suite
from .table import three_digits

DEFAULT_ROWS = r"^(SparseUNet.*, sweep|PointNet2Segmenter|Convolution.*, sweep).*, float(16|32)$"
TURNS, CALLS, LISTED = 3, 3, 25

Spent = tuple[float, float, str]  # microseconds and launches for each call, and on what


def _spent(run: Run, device: torch.device) -> tuple[list[Spent], list[Spent]]:
    """On the GPU, and on the host."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with profile(activities=activities, acc_events=True) as profiler:
        for _ in range(CALLS):
            run()
        synchronize(device)
    events: list[Any] = [event for event in profiler.key_averages() if not event.is_user_annotation]
    kernels = [event for event in events if event.device_type == DeviceType.CUDA]
    calls = [event for event in events if event.device_type == DeviceType.CPU]
    if device.type == "cuda" and not kernels:
        raise SystemExit("error: the profiler saw no kernel; is CUPTI allowed on this machine?")
    return (
        [(event.self_device_time_total / CALLS, event.count / CALLS, event.key) for event in kernels],
        [(event.self_cpu_time_total / CALLS, event.count / CALLS, event.key) for event in calls],
    )


def _list(title: str, spent: list[Spent]) -> None:
    print(f"{'us':>8} {'calls':>6}  {title}")
    for microseconds, calls, name in sorted(spent, reverse=True)[:LISTED]:
        print(f"{microseconds:8.0f} {calls:6.0f}  {name.replace('(anonymous namespace)::', '')[:140]}")
    print(flush=True)


def main() -> None:
    parser = options.common_parser("benchmarks.profile", __doc__, "cuda")
    parser.add_argument(
        "--rows",
        type=options.regex,
        default=DEFAULT_ROWS,
        metavar="REGEX",
        help="default: networks and layers on the sweep",
    )
    args = options.parse(parser)
    suite, device = Suite(options.scenes_of(args)), torch.device(args.device)
    rows = [row for row in suite.rows()[0] if re.search(args.rows, row)]
    if not rows:
        parser.error(f"no row's name matches {args.rows!r}")

    # All are timed first, because launches stay slower in a process where the profiler has run.
    turns = 1 if args.rehearse else TURNS
    wall_ms = {row: 1e3 * min(suite.turn(row) for _ in range(turns)) for row in rows}
    print(table.heading(["Wall, ms", "Kernels, ms", "Host, ms", "Launches"], args.rehearse))
    for row in rows:
        suite.run_ours(row)
        kernels, calls = _spent(suite.ready(row), device)
        kernel_ms, launches = sum(each[0] for each in kernels) / 1e3, sum(each[1] for each in kernels)
        host_ms = max(0, wall_ms[row] - kernel_ms)  # for which the GPU waits
        times = {"wall_ms": wall_ms[row], "kernel_ms": kernel_ms, "host_ms": host_ms}
        options.record(args, row=row, profile={**times, "launches": launches})
        print(table.row(row, *map(three_digits, times.values()), f"{launches:.0f}"))
        _list("Kernel", kernels)
        _list("Host call, slowed by the profiler", calls)


if __name__ == "__main__":
    main()
