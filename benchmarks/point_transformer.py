"""Point Transformer V3's inference on the room, with the flash_attn layer and with its own plain attention.

Run `python -m benchmarks.point_transformer CHECKOUT [FOLDER]`, with a checkout of PointTransformerV3 and the
packages that it imports. The scans in `FOLDER` are chosen as for the other benchmarks.
"""

import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from points_kernels import compat

from .harness import peak_bytes
from .scenes import Scenes

ROUNDS = 2


def main() -> None:
    checkout, cpu = Path(sys.argv[1]).resolve(), torch.device("cpu")
    compat.install("flash_attn", "spconv", "torch_scatter")
    sys.path.append(str(checkout.parent))
    network = import_module(f"{checkout.name}.model").PointTransformerV3
    cells = Scenes(Path(sys.argv[2]) if sys.argv[2:] else None, cpu).voxels["room"][:, 1:]
    cells = cells - cells.amin(0)
    cloud = {"coord": cells * 0.02, "grid_coord": cells, "feat": torch.rand(len(cells), 6)}
    cloud["offset"] = torch.tensor([len(cells)])
    models = {flash: network(enable_flash=flash).eval() for flash in (True, False)}
    seconds, peaks = dict.fromkeys(models, float("inf")), dict.fromkeys(models, 0)
    print(f"{len(cells)} points, {torch.get_num_threads()} threads")
    for _ in range(ROUNDS):
        for flash, model in models.items():
            with torch.no_grad():
                start = time.perf_counter()
                peaks[flash] = peak_bytes(partial(model, cloud), cpu)
                seconds[flash] = min(seconds[flash], time.perf_counter() - start)
            print(f"enable_flash={flash}: {seconds[flash]:.2f} s, {peaks[flash] / 2**20:.0f} MiB", flush=True)
    print(f"{seconds[False] / seconds[True]:.2f}x as fast, in {peaks[True] / peaks[False]:.2f}x the memory")


if __name__ == "__main__":
    main()
