"""The two layers of PointNet++, on dense clouds.

Inside, each point or neighbour is a row of `[rows, C]`, so a shared MLP is a plain matrix product.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import Checker
from .._core.dtypes import FLOATS, POSITIONS, autocast_dtype, distance_dtype
from ..ops.gather import group_rows
from ..ops.interpolate import knn_interpolate
from ..ops.norm_plain import batch_norm
from ..ops.norm_stock import call_norm
from ..ops.sampling import furthest_point_sample
from ..ops.search import ball_query


def _is_one(rows: Tensor) -> bool:
    return not torch.compiler.is_compiling() and len(rows) == 1


class _SharedMLP(nn.Module):
    """Linear, batch norm and ReLU at each width, over the last axis."""

    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.linears = nn.ModuleList(
            nn.Linear(*pair, bias=False) for pair in pairwise([in_channels, *widths])
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths)

    def forward(self, *parts: Tensor) -> Tensor:
        """Joins the parts' channels first."""
        dtype = autocast_dtype(self.linears[0].weight)  # type: ignore[arg-type]
        rows = torch.cat([part.to(dtype) for part in parts], dim=-1).flatten(0, -2)
        norm: Any
        for linear, norm in zip(self.linears, self.norms, strict=True):
            rows = linear(rows)
            # torch's own forward refuses to train on a single row.
            rows = batch_norm(Checker("MLP"), norm, rows, norm) if _is_one(rows) else call_norm(norm, rows)
            rows = rows.relu_()
        return rows.view(*parts[0].shape[:-1], rows.shape[1])


def _check_features(check: Checker, name: str, features: Tensor | None, xyz: Tensor) -> int:
    """Returns their channels. None stands for no channels."""
    if features is None:
        return 0
    return check.tensor(name, features, FLOATS, (xyz.shape[0], "C", xyz.shape[1])).shape[1]


def group_relative(
    xyz: Tensor, features: Tensor | None, centres: Tensor, idx: Tensor, unit: float, caller: str
) -> list[Tensor]:
    """The input of a set abstraction's MLP, in parts that are still to be joined along their last axis.

    For `xyz[B, N, 3]`, `centres[B, M, 3]` and `idx[B, M, K]`, the first part is each neighbour's offset from
    its centre in multiples of `unit`, `[B, M, K, 3]`. With `features[B, C, N]`, the second is `[B, M, K, C]`.
    """
    parts = [(group_rows(xyz, idx, caller) - centres[:, :, None]) / unit]
    if features is not None:
        parts.append(group_rows(features.mT, idx, caller))
    return parts


class SetAbstraction(nn.Module):
    """Samples centres, and describes each by the maximum of an MLP over its ball, at one or more scales.

    The MLP sees each neighbour's offset from the centre, in radii, and then its features. A ball keeps its
    lowest indices, so shuffle points that come in scan order.

    It maps `xyz[B, N, 3]` and `features[B, in_channels, N]` to `centres[B, npoint, 3]` and
    `features[B, out_channels, npoint]`, where `out_channels` sums the scales' last widths.

    Args:
        in_channels: Features per point. With 0, `features` may be None.
        npoint: Centres per cloud. None pools the whole cloud around one centre, the origin.
        radii: Each scale's radius; unused if `npoint` is None.
        nsamples: Each scale's neighbours per ball; likewise.
        mlps: Each scale's layer widths, without the input's.

    Example:
        >>> layer = SetAbstraction(4, 16, radii=[0.2, 0.4], nsamples=[8, 16], mlps=[[16, 32], [16, 64]])
        >>> centres, features = layer(torch.rand(2, 100, 3), torch.rand(2, 4, 100))
        >>> centres.shape, features.shape
        (torch.Size([2, 16, 3]), torch.Size([2, 96, 16]))
    """

    def __init__(
        self,
        in_channels: int,
        npoint: int | None,
        radii: Sequence[float] | None,
        nsamples: Sequence[int] | None,
        mlps: Sequence[Sequence[int]],
    ) -> None:
        super().__init__()
        check = Checker("SetAbstraction")
        self.in_channels = check.integer("in_channels", in_channels, 0)
        widths = [check.widths(f"mlps[{at}]", mlp) for at, mlp in enumerate(check.sequence("mlps", mlps))]
        self.out_channels = sum(mlp[-1] for mlp in widths)
        self.mlps = nn.ModuleList(_SharedMLP(3 + self.in_channels, mlp) for mlp in widths)
        self.npoint, self.radii, self.nsamples = None, [], []
        if npoint is not None:
            self.npoint = check.integer("npoint", npoint, 1)
            self.radii = [check.lengths("radii", r)[0] for r in check.sequence("radii", radii, len(widths))]
            self.nsamples = check.widths("nsamples", nsamples, len(widths))

    def forward(self, xyz: Tensor, features: Tensor | None = None) -> tuple[Tensor, Tensor]:
        check = Checker("SetAbstraction")
        check.tensor("xyz", xyz, POSITIONS, ("B", "N", 3))
        if (channels := _check_features(check, "features", features, xyz)) != self.in_channels:
            raise check.error(f"features must have {self.in_channels} channels, got {channels}")
        if self.npoint is None:
            centres = xyz.new_zeros(xyz.shape[0], 1, 3)
            balls = [(math.inf, max(xyz.shape[1], 1), 1.0)] * len(self.mlps)
        else:
            centres = group_rows(xyz, furthest_point_sample(xyz, self.npoint)[..., None], check.op)[:, :, 0]
            balls = list(zip(self.radii, self.nsamples, self.radii, strict=True))

        positions, scales = xyz.to(distance_dtype(xyz)), []
        for mlp, (radius, nsample, unit) in zip(self.mlps, balls, strict=True):
            idx = ball_query(radius, nsample, positions, centres).idx
            parts = group_relative(positions, features, centres, idx, unit, check.op)
            scales.append(mlp(*parts).max(2).values)
        return centres, torch.cat(scales, dim=2).mT.contiguous()

    def extra_repr(self) -> str:
        return f"npoint={self.npoint}, radii={self.radii}, nsamples={self.nsamples}"


class FeaturePropagation(nn.Module):
    """Carries coarse features onto finer points as `knn_interpolate` does, joins `skip`, and applies an MLP.

    It maps `xyz[B, N, 3]`, `skip[B, C1, N]` or None, `coarse_xyz[B, M, 3]` and `coarse_features[B, C2, M]` to
    `[B, mlp[-1], N]`.

    Args:
        in_channels: `C1 + C2`.
        mlp: The layer widths, without the input's.

    Example:
        >>> xyz = torch.rand(2, 100, 3)
        >>> FeaturePropagation(8, [32])(xyz, None, xyz[:, :10], torch.rand(2, 8, 10)).shape
        torch.Size([2, 32, 100])
    """

    def __init__(self, in_channels: int, mlp: Sequence[int]) -> None:
        super().__init__()
        check = Checker("FeaturePropagation")
        self.in_channels, widths = check.integer("in_channels", in_channels, 1), check.widths("mlp", mlp)
        self.out_channels = widths[-1]
        self.mlp = _SharedMLP(self.in_channels, widths)

    def forward(
        self, xyz: Tensor, skip: Tensor | None, coarse_xyz: Tensor, coarse_features: Tensor
    ) -> Tensor:
        check = Checker("FeaturePropagation")
        clouds = check.tensor("xyz", xyz, POSITIONS, ("B", "N", 3)).shape[0]
        coarse_points = check.tensor("coarse_xyz", coarse_xyz, POSITIONS, (clouds, "M", 3)).shape[1]
        check.tensor("coarse_features", coarse_features, FLOATS, (clouds, "C", coarse_points))
        coarse = coarse_features.shape[1]
        if (fine := _check_features(check, "skip", skip, xyz)) + coarse != self.in_channels:
            raise check.error(
                f"skip and coarse_features must total {self.in_channels} channels, got {fine} and {coarse}"
            )
        carried = knn_interpolate(coarse_features, coarse_xyz, xyz)
        return self.mlp(*(part.mT for part in (carried, skip) if part is not None)).mT.contiguous()
