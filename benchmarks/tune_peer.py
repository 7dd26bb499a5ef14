"""Fills Triton's cache with spconv-triton's kernels for the layers that are compared, on all cores at once.

It compiles and tries about a hundred kernels at its first sight of each layer, which would take the benchmark
most of an hour. Tuning that is interrupted goes on from the cache in the next run.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing.synchronize import Lock
from typing import Any, NamedTuple

import torch

from points_kernels.models import SparseUNet
from points_kernels.sparse import Conv3d

from . import options
from .harness import installed, one_line
from .scenes import Scenes
from .sparse_jobs import DEEP_LAYERS
from .spconv_peer import on_grid
from .worker import CONTEXT, import_torch_once


class Layer(NamedTuple):
    """One of size 2 goes down a level and back up, since both ways use the same kernels."""

    size: int
    in_channels: int
    out_channels: int
    scene: str = "sweep"
    level: int = 0
    """The best tile depends on the number of rows, so a layer gets those that it has in the U-Net."""


def layers() -> list[Layer]:
    """Tuning goes by size and channels alone, so the U-Net's also serve the rows of single layers."""
    unet: Any = SparseUNet(4, 1)
    stages = [*enumerate([unet.stem, *unet.encoders]), *enumerate(reversed(unet.decoders))]
    found: dict[tuple[int, int, int], Layer] = {}
    for level, stage in stages:
        for conv in stage.modules():
            if isinstance(conv, Conv3d) and conv.kernel_size[0] > 1:
                shape = conv.kernel_size[0], conv.in_channels, conv.out_channels
                found[shape] = Layer(*shape, level=level - (conv.stride[0] > 1))
    for scene, channels in DEEP_LAYERS:
        found.setdefault((3, channels, channels), Layer(3, channels, channels, scene))
    return list(found.values())


def _time_one_at_a_time(gpu: Lock) -> None:
    """Processes compile side by side, but a candidate is timed with the GPU to itself."""
    torch.set_num_threads(1)
    testing: Any = import_module("triton.testing")
    do_bench = testing.do_bench

    def do_bench_alone(kernel: Callable[[], None], **settings: Any) -> Any:
        kernel()
        with gpu:
            return do_bench(kernel, **settings | {"warmup": 1, "rep": 5})

    testing.do_bench = do_bench_alone


def _run_layer(layer: Layer, dtype: torch.dtype, scenes: Scenes) -> None:
    spconv = import_module("spconv_triton.pytorch")
    constants: Any = import_module("spconv_triton.constants")
    constants.SPCONV_ALLOW_TF32 = True
    channels = layer.in_channels, layer.out_channels
    if layer.size == 3:
        net = spconv.SubMConv3d(*channels, 3, bias=False)
    else:
        down = spconv.SparseConv3d(*channels, 2, stride=2, bias=False, indice_key="down")
        up = spconv.SparseInverseConv3d(*channels[::-1], 2, bias=False, indice_key="down")
        net = spconv.SparseSequential(down, up)
    coords = (scenes.coords(layer.scene) >> layer.level).unique(dim=0)
    feats = torch.randn(len(coords), channels[0], dtype=dtype, device=scenes.device, requires_grad=True)
    out = net.to(feats)(spconv.SparseConvTensor(feats, *on_grid(coords))).features
    out.backward(torch.randn_like(out))


def _tune(load_scenes: Callable[[], Scenes], task: tuple[torch.dtype, Layer]) -> str:
    dtype, layer = task
    try:
        _run_layer(layer, dtype, load_scenes())
    except Exception as error:
        return f"FAILED: {layer}, {dtype}: {one_line(error)}"
    return f"Tuned {layer}, {dtype}"


def main() -> int:
    args = options.parse(options.common_parser("benchmarks.tune_peer", __doc__, "cuda"))
    if not installed("spconv_triton"):
        print("spconv-triton is not installed, so there is nothing to tune")
        return 0
    tasks = [(dtype, layer) for dtype in (torch.float16, torch.float32) for layer in layers()]
    processes, failed = min(len(os.sched_getaffinity(0)), len(tasks)), False
    import_torch_once()
    with ProcessPoolExecutor(processes, CONTEXT, _time_one_at_a_time, (CONTEXT.Lock(),)) as pool:
        for line in pool.map(partial(_tune, options.scenes_of(args)), tasks):
            print(line, flush=True)
            failed |= line.startswith("FAILED")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
