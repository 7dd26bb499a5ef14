"""Times points-kernels beside every installed peer, checks that they agree, writes a table and a chart."""

import argparse
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import torch

from points_kernels import _C

from . import model_jobs, point_jobs, robustness, sparse_jobs
from .harness import OURS, best_times, optional, peak_bytes
from .scenes import Scenes


def _compare_with_peers(
    scenes: Scenes, args: argparse.Namespace, say: Callable[[str], None]
) -> dict[str, float]:
    on_gpu, ratios = scenes.device.type == "cuda", {}
    say("| Job | Ours, ms | Fastest peer | Peer, ms | Ratio |" + " Peak MB, ours / peer |" * on_gpu)
    say("|---|---:|---|---:|---:|" + "---:|" * on_gpu)
    for job in chain(point_jobs.jobs(scenes), sparse_jobs.jobs(scenes), model_jobs.jobs(scenes)):
        if args.only.lower() not in job.name.lower():
            continue
        job.check()
        times = best_times({OURS: job.ours, **job.peers}, args.rounds, scenes.device)
        ours = times.pop(OURS)
        cells = [job.name, f"{1e3 * ours:.2f}", "none installed", "", ""] + [""] * on_gpu
        if times:
            peer = min(times, key=times.__getitem__)
            ratios[job.name] = times[peer] / ours
            cells[2:5] = peer, f"{1e3 * times[peer]:.1f}", f"{ratios[job.name]:.1f}x"
            if on_gpu:
                peaks = (peak_bytes(run, scenes.device) for run in (job.ours, job.peers[peer]))
                cells[5] = " / ".join(f"{peak / 1e6:.0f}" for peak in peaks)
        say(f"| {' | '.join(cells)} |")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "scans", nargs="?", type=Path, help="a folder of scans in metres (default: generated ones)"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the rows whose names contain this")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets (default: 5)")
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="default: build/benchmarks"
    )
    args = parser.parse_args()
    if args.scans and not args.scans.is_dir():
        parser.error(f"{args.scans} is not a folder")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")

    lines = []

    def say(line: str) -> None:
        print(line, flush=True)
        lines.append(line)

    scenes = Scenes(args.scans, torch.device(args.device))
    cpu = f"{torch.get_num_threads()} threads, {_C.build_info()['cpu_isa']}"
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else cpu
    say(f"torch {torch.__version__}; {hardware}; {scenes.describe()}\n")
    ratios = _compare_with_peers(scenes, args, say)
    say("\n| Against ourselves | Ratio |\n|---|---:|")
    for name, measure in robustness.ratios(scenes, args.rounds):
        if args.only.lower() in name.lower():
            say(f"| {name} | {measure():.2f}x |")

    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "table.md").write_text("\n".join(lines) + "\n")
    if ratios and optional("matplotlib"):
        from .chart import draw

        draw(ratios, hardware, args.out / "chart.png")
    print(f"\nWrote {args.out}")


if __name__ == "__main__":
    main()
