"""What a MinkUNet costs through the MinkowskiEngine layer, over the same network in native layers."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from points_kernels import compat
from points_kernels.compat import MinkowskiEngine as ME
from points_kernels.models import SparseUNet
from points_kernels.sparse import SparseTensor

from .harness import Run, best_times, peak_bytes
from .model_jobs import CLASSES
from .scenes import Scenes

WIDTHS = (32, 32, 64, 128, 256)
BLOCKS = 2


def _normed(kind: Any, narrow: int, wide: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(kind(narrow, wide, size, stride, dimension=3), ME.MinkowskiBatchNorm(wide))


def _activated(kind: Any, narrow: int, wide: int, size: int, stride: int = 1) -> nn.Sequential:
    return _normed(kind, narrow, wide, size, stride).append(ME.MinkowskiReLU(inplace=True))


def _stage(inplanes: int, planes: int, blocks: int) -> list[nn.Module]:
    block = partial(ME.modules.resnet_block.BasicBlock, planes=planes, dimension=3)
    shortcut = None if inplanes == planes else _normed(ME.MinkowskiConvolution, inplanes, planes, 1)
    return [block(inplanes, downsample=shortcut), *(block(planes) for _ in range(blocks - 1))]


class MinkUNet(nn.Module):
    """`SparseUNet`, written as MinkowskiEngine's users write it, with its parameters in the same order."""

    def __init__(self, in_channels: int, classes: int, widths: tuple[int, ...], blocks: int) -> None:
        super().__init__()
        stem = _activated(ME.MinkowskiConvolution, in_channels, widths[0], 3)
        self.stem = nn.Sequential(stem, *_stage(widths[0], widths[0], blocks))
        self.encoders, self.upsamplers, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for fine, coarse in pairwise(widths):
            down = _activated(ME.MinkowskiConvolution, fine, coarse, 2, 2)
            self.encoders.append(nn.Sequential(down, *_stage(coarse, coarse, blocks)))
            self.upsamplers.insert(0, _activated(ME.MinkowskiConvolutionTranspose, coarse, fine, 2, 2))
            self.decoders.insert(0, nn.Sequential(*_stage(2 * fine, fine, blocks)))
        self.head = ME.MinkowskiConvolution(widths[0], classes, 1, bias=True, dimension=3)

    def forward(self, x: ME.SparseTensor) -> Tensor:
        x, skips = self.stem(x), []
        for encoder in self.encoders:
            skips.append(x)
            x = encoder(x)
        for upsample, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = decoder(ME.cat(upsample(x), skips.pop()))
        return self.head(x).F


def twins(
    in_channels: int, classes: int, widths: tuple[int, ...], blocks: int
) -> tuple[nn.Module, nn.Module]:
    """The native network and the layer's, with equal weights."""
    native = SparseUNet(in_channels, classes, channels=widths, blocks=blocks)
    layered = MinkUNet(in_channels, classes, widths, blocks)
    with torch.no_grad():
        for ours, theirs in zip(native.parameters(), layered.parameters(), strict=True):
            is_kernel = ours.dim() == 5
            ours.copy_(
                compat.weight_from_minkowski(theirs, ours.shape[:3]) if is_kernel else theirs.flatten()
            )
    return native, layered


def _steps(scenes: Scenes) -> dict[str, Run]:
    coords = scenes.voxels["sweep"]
    feats = torch.randn(len(coords), 4).to(scenes.device)
    labels = torch.randint(CLASSES, coords.shape[:1]).to(scenes.device)
    native, layered = (net.to(scenes.device) for net in twins(4, CLASSES, WIDTHS, BLOCKS))

    def step(model: nn.Module, tensor_type: type) -> Tensor:
        """It leaves out the optimiser, which costs both the same."""
        loss = nn.functional.cross_entropy(model(tensor_type(feats, coords)), labels)
        loss.backward()
        model.zero_grad()
        return loss.detach()

    steps: dict[str, Run] = {
        "native": partial(step, native, SparseTensor),
        "layer": partial(step, layered, ME.SparseTensor),
    }
    torch.testing.assert_close(steps["layer"](), steps["native"](), rtol=1e-3, atol=0)
    return steps


def ratios(scenes: Scenes, rounds: int) -> Iterator[tuple[str, Callable[[], float]]]:
    def time() -> float:
        seconds = best_times(_steps(scenes), rounds, scenes.device)
        return seconds["layer"] / seconds["native"]

    def memory() -> float:
        peaks = {name: peak_bytes(step, scenes.device) for name, step in _steps(scenes).items()}
        return peaks["layer"] / peaks["native"]

    yield "MinkUNet training step time, sweep: MinkowskiEngine layer / native", time
    yield "MinkUNet training step memory, sweep: MinkowskiEngine layer / native", memory
