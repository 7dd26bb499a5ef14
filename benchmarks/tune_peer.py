"""Fills Triton's cache with spconv-triton's kernels for the U-Net's layers in float16, on all cores at once.

It compiles and tries about a hundred kernels at its first sight of each layer, which would take the benchmark
half an hour. Tuning that does not finish in time goes on from the cache in the next run.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing.synchronize import Lock
from pathlib import Path
from typing import Any, NamedTuple

import torch

from points_kernels.models import SparseUNet
from points_kernels.sparse import Conv3d, ConvTranspose3d

from .comparison import one_line
from .harness import installed
from .scenes import Scenes
from .spconv_peer import on_grid

UNET_WIDTHS = (32, 64, 128, 256)


class Layer(NamedTuple):
    size: int
    in_channels: int
    out_channels: int


def _layers() -> list[Layer]:
    convolutions = [m for m in SparseUNet(4, 1).modules() if isinstance(m, Conv3d | ConvTranspose3d)]
    layers = [Layer(m.kernel_size[0], m.in_channels, m.out_channels) for m in convolutions]
    return [layer for layer in dict.fromkeys(layers) if layer.size > 1]


def _time_one_at_a_time(gpu: Lock) -> None:
    """Processes compile side by side, but a candidate is timed with the GPU to itself."""
    testing: Any = import_module("triton.testing")
    do_bench = testing.do_bench

    def do_bench_alone(kernel: Callable[[], None], **options: Any) -> Any:
        kernel()
        with gpu:
            return do_bench(kernel, **options | {"warmup": 1, "rep": 5})

    testing.do_bench = do_bench_alone


def _tune(layer: Layer, scans: Path | None) -> None:
    spconv = import_module("spconv_triton.pytorch")
    coords = Scenes(scans, torch.device("cuda")).voxels["sweep"]
    # The best tile depends on the number of rows, so a wide layer gets the level that it has in the U-Net.
    level = sum(width < min(layer.in_channels, layer.out_channels) for width in UNET_WIDTHS)
    coords = (coords >> level).unique(dim=0)
    kind = spconv.SubMConv3d if layer.size == 3 else spconv.SparseConv3d
    conv = kind(layer.in_channels, layer.out_channels, layer.size, 1 if layer.size == 3 else 2, bias=False)
    feats = torch.randn(
        len(coords), layer.in_channels, dtype=torch.float16, device="cuda", requires_grad=True
    )
    out = conv.to(feats)(spconv.SparseConvTensor(feats, *on_grid(coords), 1)).features
    out.backward(torch.randn_like(out))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune_peer", description=__doc__)
    parser.add_argument("scans", nargs="?", type=Path, help="as for the benchmark")
    parser.add_argument("--seconds", type=float, default=3600, help="when to stop (default: an hour)")
    args = parser.parse_args()
    if not installed("spconv_triton"):
        print("spconv-triton is not installed, so there is nothing to tune")
        return
    deadline, context = time.monotonic() + args.seconds, multiprocessing.get_context("spawn")
    with context.Pool(initializer=_time_one_at_a_time, initargs=(context.Lock(),)) as pool:
        tasks = {layer: pool.apply_async(_tune, (layer, args.scans)) for layer in _layers()}
        for layer, task in tasks.items():
            try:
                task.get(max(0, deadline - time.monotonic()))
                print(f"{layer}: tuned", flush=True)
            except multiprocessing.TimeoutError:
                print(f"{layer}: out of time", flush=True)
            except Exception as error:
                print(f"{layer}: {one_line(error)}", flush=True)


if __name__ == "__main__":
    main()
