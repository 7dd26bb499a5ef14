"""A residual U-Net over sparse voxels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from .._core.checks import Checker
from ..fusion.sequence import Shortcut, run_layers
from ..sparse import BatchNorm, Conv3d, ConvTranspose3d, ReLU, SparseTensor, cat
from ..sparse._fusion import NATIVE, Block


def _activated(conv: Conv3d | ConvTranspose3d) -> nn.Sequential:
    return nn.Sequential(conv, BatchNorm(conv.out_channels), ReLU(inplace=True))


class _Residual(Block):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *_activated(Conv3d(in_channels, out_channels, bias=False)),
            Conv3d(out_channels, out_channels, bias=False),
            BatchNorm(out_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.shortcut = nn.Sequential(
                Conv3d(in_channels, out_channels, 1, bias=False), BatchNorm(out_channels)
            )
        self.activation = ReLU(inplace=True)

    def steps(self, x: SparseTensor) -> list[Any]:
        return [self.main, Shortcut(lambda: run_layers(NATIVE, [self.shortcut], x)), self.activation]


def _stage(in_channels: int, out_channels: int, blocks: int) -> list[_Residual]:
    return [_Residual(out_channels if index else in_channels, out_channels) for index in range(blocks)]


class SparseUNet(nn.Module):
    """A residual U-Net that takes a `SparseTensor`, and gives `[N, num_classes]` logits for its rows.

    Args:
        in_channels: The number of features of each voxel.
        num_classes: The number of logits for each voxel.
        channels: The number of features at each level. Every level after the first halves the resolution.
        blocks: The number of residual blocks at each level, on the way down and again on the way up.

    Example:
        >>> import torch
        >>> from points_kernels import gather_operation
        >>> x, inverse = SparseTensor.from_points(torch.rand(500, 3), torch.rand(500, 4), 0.1)
        >>> gather_operation(SparseUNet(4, 10)(x), inverse).shape
        torch.Size([500, 10])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        channels: Sequence[int] = (32, 64, 128, 256),
        blocks: int = 1,
    ) -> None:
        super().__init__()
        check = Checker("SparseUNet")
        widths = check.widths("channels", channels)
        blocks = check.integer("blocks", blocks, 1)
        stem = Conv3d(check.integer("in_channels", in_channels, 1), widths[0], bias=False)
        self.stem = nn.Sequential(_activated(stem), *_stage(widths[0], widths[0], blocks))
        self.encoders, self.upsamplers, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for fine, coarse in pairwise(widths):
            down = _activated(Conv3d(fine, coarse, 2, stride=2, bias=False))
            self.encoders.append(nn.Sequential(down, *_stage(coarse, coarse, blocks)))
            self.upsamplers.insert(0, _activated(ConvTranspose3d(coarse, fine, 2, stride=2, bias=False)))
            self.decoders.insert(0, nn.Sequential(*_stage(2 * fine, fine, blocks)))
        self.head = Conv3d(widths[0], check.integer("num_classes", num_classes, 1), 1)

    def forward(self, x: SparseTensor) -> Tensor:
        x = run_layers(NATIVE, [self.stem], x)
        skips = []
        for encoder in self.encoders:
            skips.append(x)
            x = run_layers(NATIVE, [encoder], x)
        for upsample, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = run_layers(NATIVE, [decoder], cat([run_layers(NATIVE, [upsample], x), skips.pop()]))
        return self.head(x).feats
