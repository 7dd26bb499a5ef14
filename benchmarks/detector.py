"""The sparse backbone of SECOND and CenterPoint, written as spconv's users write it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from points_kernels.compat.spconv import pytorch as spconv


def _activated(conv: Any) -> nn.Module:
    return spconv.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels, eps=1e-3), nn.ReLU())


class _Residual(spconv.SparseModule):
    def __init__(self, width: int, key: str) -> None:
        super().__init__()
        self.conv1, self.conv2 = (spconv.SubMConv3d(width, width, 3, indice_key=key) for _ in range(2))
        self.bn1, self.bn2 = (nn.BatchNorm1d(width, eps=1e-3) for _ in range(2))

    def forward(self, x: spconv.SparseConvTensor) -> spconv.SparseConvTensor:
        out = self.conv1(x)
        out = self.conv2(out.replace_feature(self.bn1(out.features).relu()))
        return out.replace_feature((self.bn2(out.features) + x.features).relu())


class Backbone(nn.Module):
    """From one cloud's voxel features and (batch, z, y, x) indices to a bird's-eye view, `[1, C, Y, X]`."""

    def __init__(
        self,
        in_channels: int,
        shape: Sequence[int],
        widths: Sequence[int] = (16, 32, 64, 128),
        blocks: int = 2,
    ) -> None:
        super().__init__()
        self.shape = list(shape)
        layers = [_activated(spconv.SubMConv3d(in_channels, widths[0], 3, bias=False, indice_key="subm0"))]
        layers += [_Residual(widths[0], "subm0") for _ in range(blocks)]
        for level, (fine, coarse) in enumerate(pairwise(widths), 1):
            down = spconv.SparseConv3d(fine, coarse, 3, 2, 1, bias=False, indice_key=f"down{level}")
            layers += [_activated(down), *(_Residual(coarse, f"subm{level}") for _ in range(blocks))]
        layers.append(
            _activated(spconv.SparseConv3d(widths[-1], widths[-1], (3, 1, 1), (2, 1, 1), bias=False))
        )
        self.layers = spconv.SparseSequential(*layers)

    def forward(self, features: Tensor, indices: Tensor) -> Tensor:
        out = self.layers(spconv.SparseConvTensor(features, indices, self.shape, batch_size=1))
        return out.dense().flatten(1, 2)
