"""Times the CPU at 1, 4 and 16 threads, as far as the machine has the cores."""

import os
from functools import partial

import torch

from . import options, table
from .harness import best_turns
from .suite import Suite

THREADS = (1, 4, 16)
ROWS = (
    "SparseUNet training step, sweep, maps included, float32",
    "SparseUNet inference, sweep, maps included, float32",
    "PointNet2Segmenter inference, 8x4096, float32",
    "3x3x3 kernel map, sweep",
    "Convolution with backward, sweep, 64 channels, float32",
    "FPS 16x1024 to 512",
    "FPS sweep to 4096",
    "Ball query, sweep on itself, r 0.3, 32 slots",
    "kNN, sweep on itself, k 16",
    "Voxelise sweep at 5 cm",
)
ROUNDS, SECONDS_EACH = 3, 0.3


def main() -> None:
    parser = options.common_parser("benchmarks.threads", __doc__, "cpu")
    args = options.parse(parser)
    if args.device != "cpu":
        parser.error("threads are timed on the CPU alone")
    cores = len(os.sched_getaffinity(0))
    counts = [count for count in THREADS if count <= cores or args.rehearse]
    if len(counts) == 1:
        print(f"With {cores} cores there is nothing to compare")
        return
    suite = Suite(options.scenes_of(args))

    def turn(row: str, threads: int) -> float:
        torch.set_num_threads(threads)
        return suite.turn(row)

    print(table.heading([f"{count} CPU thread{'s' * (count > 1)}, ms" for count in counts], args.rehearse))
    for row in ROWS:
        best = best_turns({str(count): partial(turn, row, count) for count in counts}, ROUNDS, SECONDS_EACH)
        ms = {threads: 1e3 * seconds for threads, seconds in best.items()}
        options.record(args, row=row, ms_by_threads=ms)
        print(table.row(row, *map(table.three_digits, ms.values())), flush=True)


if __name__ == "__main__":
    main()
