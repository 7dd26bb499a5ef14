"""Measures examples/label.py on surveys that are made by repeating one LAS or LAZ tile.

Run `python -m benchmarks.labelling CHECKPOINT TILE`. Each run has a process of its own, and its time includes
starting Python, reading and writing. It needs Linux.
"""

import argparse
import math
import resource
import runpy
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import laspy
from torch import Tensor

import points_kernels as pk

SCRIPT = Path(__file__).parents[1] / "examples" / "label.py"
FIELD = "classification"
WHOLE_CLOUD = "--tile-size", "1e9"


class Cost(NamedTuple):
    seconds: float
    in_network: float
    peak_bytes: int


def repeat(tile: Path, count: int, path: Path) -> None:
    """Writes `count` points: copies of the tile, side by side in a square."""
    source = laspy.read(tile)
    x, y = source.X.copy(), source.Y.copy()
    copies = math.ceil(count / len(x))
    with laspy.open(path, "w", header=source.header) as writer:
        for copy in range(copies):
            row, column = divmod(copy, math.ceil(math.sqrt(copies)))
            source.X, source.Y = x + column * (x.max() - x.min() + 1), y + row * (y.max() - y.min() + 1)
            writer.write_points(source.points[: count - copy * len(x)])


def _label_here(arguments: list[str], clock: str) -> Cost:
    now, in_network = getattr(time, clock), []

    def timed(forward: Any) -> Any:
        def call(*inputs: Any) -> Any:
            start = now()
            result = forward(*inputs)
            in_network.append(now() - start)
            return result

        return call

    model: Any
    for model in pk.models.SparseUNet, pk.models.PointNet2Segmenter:
        model.forward = timed(model.forward)
    sys.argv = [str(SCRIPT), *arguments, "--device", "cpu", "--field", FIELD]
    sys.path.insert(0, str(SCRIPT.parent))
    if runpy.run_path(str(SCRIPT))["main"]():
        raise SystemExit("label.py failed")
    return Cost(
        time.process_time(), sum(in_network), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )


def label(*arguments: object, cpu_time: bool) -> Cost:
    start = time.perf_counter()
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        clock = "process_time" if cpu_time else "perf_counter"
        cost = process.submit(_label_here, list(map(str, arguments)), clock).result()
    return cost if cpu_time else cost._replace(seconds=time.perf_counter() - start)


def classes(path: Path) -> Tensor:
    return pk.io.read_points(path, fields=[FIELD]).fields[FIELD]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="from examples/segmentation.py")
    add("tile", type=Path)
    add("--points", type=int, default=20_000_000, help="in the large survey; the small one has a tenth")
    add("--cpu-time", action="store_true", help="count CPU time, which other programs disturb less")
    options = parser.parse_args()
    counts, costs = (options.points // 10, options.points), []
    with TemporaryDirectory() as folder:
        survey, tiled, whole = (Path(folder, f"{name}.laz") for name in ("survey", "tiled", "whole"))
        for count in counts:
            repeat(options.tile, count, survey)
            costs.append(label(options.checkpoint, survey, tiled, cpu_time=options.cpu_time))
            if count == counts[0]:
                label(options.checkpoint, survey, whole, *WHOLE_CLOUD, cpu_time=options.cpu_time)
                equal = (classes(tiled) == classes(whole)).double().mean()

    small, large = costs
    print("\n| Points | Time | Share of it in the network | Peak memory |\n|---:|---:|---:|---:|")
    for count, (seconds, in_network, peak) in zip(counts, costs, strict=True):
        print(f"| {count:,} | {seconds:.1f} s | {in_network / seconds:.0%} | {peak / 1e9:.2f} GB |")
    print(f"\nTen times the points take {large.seconds / small.seconds:.1f} times as long.")
    print(f"Of {counts[0]:,} labels, {equal:.4%} equal those from the whole cloud at once.")


if __name__ == "__main__":
    main()
