"""Reference networks. A dialect's subclasses name the parts that they are built from."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, ClassVar

from torch import nn

from ...fusion.sequence import Library, Shortcut, run_layers
from ...topology.kernel import ONES, Size
from .layers import BatchNorm, ReLU
from .tensor import SparseBase, cat, make_ntuple, with_feats

Part = Callable[..., nn.Module]

_LIBRARY = Library(
    features=lambda x: x.feats if isinstance(x, SparseBase) else None,
    with_features=with_feats,
    norm=BatchNorm,
    relu=ReLU,
    containers=(nn.Sequential,),
)


def _outputs_of(stages: Iterable[nn.Module], x: SparseBase) -> list[SparseBase]:
    """Runs the stages in turn, and lists the output of each."""
    outputs = []
    for stage in stages:
        x = stage(x)
        outputs.append(x)
    return outputs


class SparseConvBlock(nn.Sequential):
    _conv: ClassVar[type[nn.Module]]
    _transposed = False

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, stride: Size = 1, dilation: Size = 1
    ) -> None:
        conv = self._conv(
            in_channels, out_channels, kernel_size, stride, dilation=dilation, transposed=self._transposed
        )
        super().__init__(conv, BatchNorm(out_channels), ReLU(True))

    def forward(self, input: Any) -> Any:
        return run_layers(_LIBRARY, self, input)


class SparseResBlock(nn.Module):
    _conv: ClassVar[type[nn.Module]]

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, stride: Size = 1, dilation: Size = 1
    ) -> None:
        super().__init__()
        conv = self._conv
        self.main = nn.Sequential(
            conv(in_channels, out_channels, kernel_size, stride, dilation=dilation),
            BatchNorm(out_channels),
            ReLU(True),
            conv(out_channels, out_channels, kernel_size, dilation=dilation),
            BatchNorm(out_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels or make_ntuple(stride, 3) != ONES:
            self.shortcut = nn.Sequential(conv(in_channels, out_channels, 1, stride), BatchNorm(out_channels))
        self.relu = ReLU(True)

    def forward(self, x: SparseBase) -> SparseBase:
        return run_layers(_LIBRARY, [self.main, Shortcut(lambda: self.shortcut(x)), self.relu], x)


class SparseResNet(nn.ModuleList):
    """A stage for each (count, channels, kernel size, stride). It returns every stage's output."""

    _blocks: ClassVar[tuple[Part, Part]]

    def __init__(
        self,
        blocks: Sequence[tuple[int, int, Size, Size]],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.blocks, self.in_channels, self.width_multiplier = blocks, in_channels, width_multiplier
        conv_block, res_block = self._blocks
        for count, channels, size, stride in blocks:
            width = int(channels * width_multiplier)
            first = conv_block(in_channels, width, size, stride)
            self.append(nn.Sequential(first, *(res_block(width, width, size) for _ in range(count - 1))))
            in_channels = width

    def forward(self, x: SparseBase) -> list[SparseBase]:
        return _outputs_of(self, x)


class SparseResNet21D(SparseResNet):
    def __init__(self, *, in_channels: int = 4, width_multiplier: float = 1.0) -> None:
        blocks: list[tuple[int, int, Size, Size]] = [
            (3, 16, 3, 1),
            (3, 32, 3, 2),
            (3, 64, 3, 2),
            (3, 128, 3, 2),
            (1, 128, (1, 3, 1), (1, 2, 1)),
        ]
        super().__init__(blocks, in_channels=in_channels, width_multiplier=width_multiplier)


class SparseResUNet(nn.Module):
    """It returns the output of the stem, of each encoder and of each decoder."""

    _blocks: ClassVar[tuple[Part, Part, Part]]

    def __init__(
        self,
        stem_channels: int,
        encoder_channels: Sequence[int],
        decoder_channels: Sequence[int],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        if len(encoder_channels) != len(decoder_channels):
            raise ValueError(
                "SparseResUNet: encoder_channels and decoder_channels must be equally long, got"
                f" {len(encoder_channels)} and {len(decoder_channels)}"
            )
        self.stem_channels, self.in_channels = stem_channels, in_channels
        self.width_multiplier = width_multiplier
        self.encoder_channels, self.decoder_channels = encoder_channels, decoder_channels
        conv_block, transpose_block, res_block = self._blocks
        down = [int(channels * width_multiplier) for channels in (stem_channels, *encoder_channels)]
        up = [down[-1], *(int(channels * width_multiplier) for channels in decoder_channels)]

        def refine(before: int, after: int) -> tuple[nn.Module, nn.Module]:
            return res_block(before, after, 3), res_block(after, after, 3)

        stem = conv_block(in_channels, down[0], 3), conv_block(down[0], down[0], 3)
        self.stem = nn.Sequential(*(layer for block in stem for layer in block.children()))
        self.encoders = nn.ModuleList(
            nn.Sequential(conv_block(before, before, 2, 2), *refine(before, after))
            for before, after in pairwise(down)
        )
        self.decoders = nn.ModuleList(
            nn.ModuleDict(
                {
                    "upsample": transpose_block(before, after, 2, 2),
                    "fuse": nn.Sequential(*refine(after + skip, after)),
                }
            )
            for (before, after), skip in zip(pairwise(up), down[-2::-1], strict=True)
        )

    def forward(self, x: SparseBase) -> list[SparseBase]:
        outputs = _outputs_of([self.stem, *self.encoders], x)
        decoder: Any
        for decoder, skip in zip(self.decoders, outputs[-2::-1], strict=True):
            outputs.append(decoder.fuse(cat([decoder.upsample(outputs[-1]), skip])))
        return outputs


class SparseResUNet42(SparseResUNet):
    def __init__(self, *, in_channels: int = 4, width_multiplier: float = 1.0) -> None:
        super().__init__(
            32,
            [32, 64, 128, 256],
            [256, 128, 96, 96],
            in_channels=in_channels,
            width_multiplier=width_multiplier,
        )
