"""The reference networks, on this dialect's convolution."""

from .._torchsparse import backbones as _shared
from .nn import Conv3d

__all__ = [
    "SparseConvBlock",
    "SparseConvTransposeBlock",
    "SparseResBlock",
    "SparseResNet",
    "SparseResNet21D",
    "SparseResUNet",
    "SparseResUNet42",
]


class SparseConvBlock(_shared.SparseConvBlock):
    _conv = Conv3d


class SparseConvTransposeBlock(_shared.SparseConvBlock):
    _conv, _transposed = Conv3d, True


class SparseResBlock(_shared.SparseResBlock):
    _conv = Conv3d


class SparseResNet(_shared.SparseResNet):
    _blocks = SparseConvBlock, SparseResBlock


class SparseResUNet(_shared.SparseResUNet):
    _blocks = SparseConvBlock, SparseConvTransposeBlock, SparseResBlock


class SparseResNet21D(_shared.SparseResNet21D, SparseResNet): ...


class SparseResUNet42(_shared.SparseResUNet42, SparseResUNet): ...
