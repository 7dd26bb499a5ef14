"""Set abstraction and feature propagation, with the original's state dict keys."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from . import pointnet2_utils

__all__ = ["PointnetFPModule", "PointnetSAModule", "PointnetSAModuleMSG", "build_shared_mlp"]

_DISTANCE_EPSILON = 1e-8


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    """1x1 convolutions through these widths, each with its norm and ReLU, in one flat list."""
    mlp = nn.Sequential()
    for width_in, width_out in pairwise(mlp_spec):
        mlp.append(nn.Conv2d(width_in, width_out, 1, bias=not bn))
        if bn:
            mlp.append(nn.BatchNorm2d(width_out))
        mlp.append(nn.ReLU(inplace=True))
    return mlp


class _PointnetSAModuleBase(nn.Module):
    """Users' own variants derive from it, and set these three members."""

    def __init__(self) -> None:
        super().__init__()
        self.npoint: int | None = None
        self.groupers = nn.ModuleList()
        self.mlps = nn.ModuleList()

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """The `[B, npoint, 3]` centres, or None without `npoint`, and their `[B, C, npoint]` features."""
        centres = None
        if self.npoint is not None:
            picks = pointnet2_utils.furthest_point_sample(xyz, self.npoint)
            centres = pointnet2_utils.gather_operation(xyz.mT, picks).mT.contiguous()
        scales = [
            mlp(grouper(xyz, centres, features)).max(dim=3).values
            for grouper, mlp in zip(self.groupers, self.mlps, strict=True)
        ]
        return centres, torch.cat(scales, dim=1)


class PointnetSAModuleMSG(_PointnetSAModuleBase):
    """Samples `npoint` centres, and pools an MLP over their balls at each radius.

    With `use_xyz`, it adds 3 to the first width in each of the caller's `mlps`. The original does that, and
    the shapes in a checkpoint depend on it wherever a list is used twice.
    """

    def __init__(
        self,
        npoint: int | None,
        radii: Sequence[Any],
        nsamples: Sequence[Any],
        mlps: Sequence[list[int]],
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__()
        if not len(radii) == len(nsamples) == len(mlps):
            raise AssertionError(
                "PointnetSAModuleMSG: radii, nsamples and mlps must have one entry for each scale, got"
                f" {len(radii)}, {len(nsamples)} and {len(mlps)}"
            )
        self.npoint = npoint
        for radius, nsample, widths in zip(radii, nsamples, mlps, strict=True):
            if npoint is None:
                self.groupers.append(pointnet2_utils.GroupAll(use_xyz))
            else:
                self.groupers.append(pointnet2_utils.QueryAndGroup(radius, nsample, use_xyz))
            if use_xyz:
                widths[0] += 3
            self.mlps.append(build_shared_mlp(widths, bn))


class PointnetSAModule(PointnetSAModuleMSG):
    """Set abstraction at one scale."""

    def __init__(
        self,
        mlp: list[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetFPModule(nn.Module):
    """Carries features from the known points to the unknown ones, joins their own, and runs an MLP."""

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self, unknown: Tensor, known: Tensor | None, unknow_feats: Tensor | None, known_feats: Tensor
    ) -> Tensor:
        """`[B, mlp[-1], n]`. Without `known`, each cloud's one known feature goes to all of its points."""
        if known is None:
            features = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            dist, idx = pointnet2_utils.three_nn(unknown, known)
            closeness = (dist + _DISTANCE_EPSILON).reciprocal()
            weight = closeness / closeness.sum(2, keepdim=True)
            features = pointnet2_utils.three_interpolate(known_feats, idx, weight)
        if unknow_feats is not None:
            features = torch.cat([features, unknow_feats], dim=1)
        return self.mlp(features.unsqueeze(3)).squeeze(3)
