"""Prints a Markdown table of our time and the fastest installed peer's, job by job."""

import argparse
from itertools import chain
from pathlib import Path

import torch

from points_kernels import _C

from . import point_jobs, sparse_jobs
from .harness import OURS, best_times
from .scenes import Scenes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--sweep", type=Path, help="a LiDAR sweep in metres (default: generated)")
    parser.add_argument("--room", type=Path, help="an indoor scan in metres (default: generated)")
    parser.add_argument("--object", type=Path, help="a scan of one object (default: generated)")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the jobs whose names contain this")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets (default: 5)")
    args = parser.parse_args()

    scenes = Scenes(args.sweep, args.room, args.object)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {_C.build_info()['cpu_isa']}\n")
    print("| Job | Ours, ms | Fastest peer | Peer, ms | Ratio |\n|---|---:|---|---:|---:|")
    for job in chain(point_jobs.jobs(scenes), sparse_jobs.jobs(scenes)):
        if args.only.lower() not in job.name.lower():
            continue
        times = best_times(job, args.rounds)
        ours = times.pop(OURS)
        against = "none installed | |"
        if times:
            peer = min(times, key=times.__getitem__)
            against = f"{peer} | {1e3 * times[peer]:.1f} | {times[peer] / ours:.1f}x"
        print(f"| {job.name} | {1e3 * ours:.2f} | {against} |", flush=True)


if __name__ == "__main__":
    main()
