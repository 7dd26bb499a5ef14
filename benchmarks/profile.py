"""Shows where one training step of each model spends the GPU's time, and the host's."""

import argparse
from pathlib import Path

import torch

from .harness import Run, best_times, profiled
from .model_jobs import segmenter, unet
from .scenes import Scenes

ROWS = 30


def _show(name: str, step: Run, device: torch.device) -> None:
    wall = best_times({name: step}, 10, device)[name]
    events, kernels = profiled(step)
    busy = sum(event.self_device_time_total for event in kernels) / 1e3
    launches = sum(event.count for event in kernels)
    print(f"{name}: {1e3 * wall:.3g} ms, with {busy:.3g} ms of kernels in {launches} launches and copies")
    on_gpu = [(event.self_device_time_total, event.count, event.key) for event in kernels]
    on_host = [(event.self_cpu_time_total, event.count, event.key) for event in events]
    for heading, rows in (("Kernel", on_gpu), ("Host call, slowed by the profiler", on_host)):
        print(f"\n{'us':>8} {'calls':>6}  {heading}")
        for microseconds, calls, key in sorted(rows, reverse=True)[:ROWS]:
            print(f"{microseconds:8.0f} {calls:6}  {key.replace('(anonymous namespace)::', '')[:140]}")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profile", description=__doc__)
    parser.add_argument("scans", nargs="?", type=Path, help="as for the benchmark")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    scenes = Scenes(args.scans, torch.device("cuda"))
    _show("SparseUNet step, autocast", unet(scenes, "autocast").ours, scenes.device)
    _show("PointNet2Segmenter step, autocast", segmenter(scenes, "autocast").ours, scenes.device)


if __name__ == "__main__":
    main()
