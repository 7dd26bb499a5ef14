"""The two layers of PointNet++. Inside, dense clouds are packed too, with a row for each point."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import Checker
from .._core.dtypes import FLOATS, POSITIONS, distance_dtype
from ..fusion.mlp_parts import Balls
from ..ops.batch import Batch, check_batch, packed_rows
from ..ops.gather import group_rows, take_rows
from ..ops.interpolate import nearest_with_weights, weighted_sum
from ..ops.sampling import furthest_point_sample
from ..ops.scatter import scatter
from ..ops.search import SearchInput, ball_query
from ._shared_mlp import SharedMLP, pool_over_balls

_SharedMLP = SharedMLP  # the name that released pickles know it by


def _channels_last(check: Checker, name: str, features: Tensor, xyz: Tensor) -> Tensor:
    """Checks the features of `xyz`, and lays them out as `xyz` is."""
    if xyz.dim() == 2:
        return check.tensor(name, features, FLOATS, (xyz.shape[0], "C"))
    return check.tensor(name, features, FLOATS, (xyz.shape[0], "C", xyz.shape[1])).mT


def _channels_first(features: Tensor, contiguous: bool) -> Tensor:
    return features.mT.contiguous() if contiguous else features.mT


def _joined(scales: list[Tensor]) -> Tensor:
    return torch.cat(scales, dim=-1) if len(scales) > 1 else scales[0]


class SetAbstraction(nn.Module):
    """Samples centres, and describes each by the maximum of an MLP over its ball, at one or more scales.

    The MLP sees each neighbour's offset from the centre, in radii, and then its features. A ball keeps its
    lowest indices, so shuffle points that come in scan order.

    Args:
        in_channels: The number of features of each point. If it is 0, `features` may be None.
        npoint: The number of centres in each cloud. A packed cloud with fewer points keeps them all. With
            None, the whole cloud is pooled around one centre, the origin.
        radii: The radius of each scale's balls. It is unused if `npoint` is None.
        nsamples: The number of neighbours in each scale's balls. It too is unused if `npoint` is None.
        mlps: For each scale, the output width of each layer of its MLP.

    Example:
        >>> layer = SetAbstraction(4, 16, radii=[0.2, 0.4], nsamples=[8, 16], mlps=[[16, 32], [16, 64]])
        >>> centres, features = layer(torch.rand(2, 100, 3), torch.rand(2, 4, 100))
        >>> centres.shape, features.shape
        (torch.Size([2, 16, 3]), torch.Size([2, 96, 16]))
        >>> batch = torch.tensor([0] * 90 + [1] * 10)
        >>> centres, features, batch = layer(torch.rand(100, 3), torch.rand(100, 4), batch)
        >>> features.shape, batch.bincount()
        (torch.Size([26, 96]), tensor([16, 10]))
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
        self.mlps = nn.ModuleList(SharedMLP(3 + self.in_channels, mlp) for mlp in widths)
        self.npoint, self.radii, self.nsamples = None, [], []
        if npoint is not None:
            self.npoint = check.integer("npoint", npoint, 1)
            self.radii = [check.lengths("radii", r)[0] for r in check.sequence("radii", radii, len(widths))]
            self.nsamples = check.widths("nsamples", nsamples, len(widths))

    def forward(
        self,
        xyz: Tensor,
        features: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        contiguous: bool = True,
    ) -> tuple[Any, ...]:
        """Describes a batch of clouds by fewer points.

        Args:
            xyz: The positions, either dense, `[B, N, 3]`, or packed, `[N, 3]`.
            features: The features, either dense, `[B, in_channels, N]`, or packed, `[N, in_channels]`.
            batch: For packed points, the `[N]` id of each one's cloud, in ascending order.
            contiguous: If false, a dense result keeps each point's channels adjacent in memory, which is how
                this layer and `FeaturePropagation` read them fastest.

        Returns:
            For dense input, the `[B, npoint, 3]` centres and their `[B, out_channels, npoint]` features,
            where `out_channels` is the sum of the scales' last widths. For packed input, the centres, their
            features and their batch ids, all packed.
        """
        check = Checker("SetAbstraction")
        check.tensor("xyz", xyz, POSITIONS, ("B", "N", 3), ("N", 3))
        rows = None if features is None else _channels_last(check, "features", features, xyz).flatten(0, -2)
        if (channels := 0 if rows is None else rows.shape[1]) != self.in_channels:
            raise check.error(f"features must have {self.in_channels} channels, got {channels}")
        clouds = check_batch(check, "batch", batch, xyz)
        if xyz.dim() == 3:
            centres, pooled = self._abstract_dense(check, xyz, rows)
            return centres, _channels_first(pooled, contiguous)
        if clouds is None:
            clouds = Batch.from_ids(
                check, "batch", xyz.new_zeros(xyz.shape[0], dtype=torch.int64), xyz.shape[0], 1
            )
        abstract = self._pool_packed if self.npoint is None else self._abstract_packed
        centres, pooled, centres_batch = abstract(check, xyz, rows, clouds)
        return centres, pooled, None if batch is None else centres_batch

    def _abstract_dense(self, check: Checker, xyz: Tensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.npoint is None:
            centres = xyz.new_zeros(xyz.shape[0], 1, 3)
            shapes = [(math.inf, max(xyz.shape[1], 1), 1.0)] * len(self.mlps)
        else:
            centres = group_rows(xyz, furthest_point_sample(xyz, self.npoint)[..., None], check.op)[:, :, 0]
            shapes = list(zip(self.radii, self.nsamples, self.radii, strict=True))
        x, y, scales = xyz.to(distance_dtype(xyz)), centres.to(distance_dtype(xyz)), []
        for mlp, (radius, nsample, unit) in zip(self.mlps, shapes, strict=True):
            idx = packed_rows(ball_query(radius, nsample, x, y).idx, x, check.op)
            balls = Balls(x.flatten(0, 1), y.flatten(0, 1), idx, unit)
            scales.append(pool_over_balls(mlp, balls, rows, y.shape[:2]))
        return centres, _joined(scales)

    def _abstract_packed(
        self, check: Checker, xyz: Tensor, rows: Tensor | None, clouds: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        counts = clouds.counts().clamp(max=self.npoint)
        centres = take_rows(xyz, furthest_point_sample(xyz, counts, batch=clouds.ids()), check.op)
        batch = Batch.from_counts(check, "npoint", counts, centres.shape[0]).ids()
        x, y, scales = xyz.to(distance_dtype(xyz)), centres.to(distance_dtype(xyz)), []
        for mlp, radius, nsample in zip(self.mlps, self.radii, self.nsamples, strict=True):
            idx = ball_query(radius, nsample, x, y, batch_x=clouds.ids(), batch_y=batch).idx
            balls = Balls(x, y, torch.where(idx < 0, idx[:, :1], idx), radius)  # padded as dense balls are
            scales.append(pool_over_balls(mlp, balls, rows, y.shape[:1]))
        return centres, _joined(scales), batch

    def _pool_packed(
        self, check: Checker, xyz: Tensor, rows: Tensor | None, clouds: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each point is its own ball. As when dense, the first finite point replaces a non-finite one."""
        x, ids = xyz.to(distance_dtype(xyz)), clouds.ids()
        centres, batch = x.new_zeros(clouds.size(), 3), torch.arange(clouds.size(), device=x.device)
        first = ball_query(math.inf, 1, x, centres, batch_x=ids, batch_y=batch).idx[:, 0]
        idx = torch.where(x.isfinite().all(1), torch.arange(x.shape[0], device=x.device), first[ids])
        balls = Balls(x, torch.zeros_like(x), idx[:, None], 1.0)
        described = _joined([pool_over_balls(mlp, balls, rows, x.shape[:1]) for mlp in self.mlps])
        return centres.to(xyz.dtype), scatter(described, ids, clouds.size(), "max"), batch

    def extra_repr(self) -> str:
        return f"npoint={self.npoint}, radii={self.radii}, nsamples={self.nsamples}"


class FeaturePropagation(nn.Module):
    """Carries coarse features onto finer points as `knn_interpolate` does, joins `skip`, and applies an MLP.

    Args:
        in_channels: The number of channels in `skip` and `coarse_features` together.
        mlp: The output width of each layer of the MLP.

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
        self.mlp = SharedMLP(self.in_channels, widths)

    def forward(
        self,
        xyz: Tensor,
        skip: Tensor | None,
        coarse_xyz: Tensor,
        coarse_features: Tensor,
        batch: Tensor | None = None,
        coarse_batch: Tensor | None = None,
        *,
        contiguous: bool = True,
    ) -> Tensor:
        """Gives the fine points' features: dense, `[B, mlp[-1], N]`, or packed, `[N, mlp[-1]]`.

        Args:
            xyz: The fine positions, either dense, `[B, N, 3]`, or packed, `[N, 3]`.
            skip: Their own features, `[B, C1, N]` or `[N, C1]`, or None if they have none.
            coarse_xyz: The coarse positions, `[B, M, 3]` or `[M, 3]`.
            coarse_features: Their features, `[B, C2, M]` or `[M, C2]`.
            batch, coarse_batch: For packed points, the ascending cloud ids of the fine and the coarse ones.
            contiguous: This means what it does in `SetAbstraction`.
        """
        check = Checker("FeaturePropagation")
        check.tensor("xyz", xyz, POSITIONS, ("B", "N", 3), ("N", 3))
        check.tensor("coarse_xyz", coarse_xyz, POSITIONS, (*xyz.shape[:-2], "M", 3))
        batches = check.batch("coarse_batch", coarse_batch, coarse_xyz), check.batch("batch", batch, xyz)
        if (batch is None) != (coarse_batch is None):
            raise check.error("give both batch and coarse_batch or neither, got one")
        coarse_rows = _channels_last(check, "coarse_features", coarse_features, coarse_xyz).flatten(0, -2)
        skips = [] if skip is None else [_channels_last(check, "skip", skip, xyz)]
        fine, coarse = sum(part.shape[-1] for part in skips), coarse_rows.shape[1]
        if fine + coarse != self.in_channels:
            raise check.error(
                f"skip and coarse_features must total {self.in_channels} channels, got {fine} and {coarse}"
            )
        dtype = distance_dtype(coarse_xyz, xyz)
        clouds = SearchInput(coarse_xyz.to(dtype), xyz.to(dtype), *batches)
        idx, weight = nearest_with_weights(check, clouds, 3, coarse_rows.dtype)
        carried = weighted_sum(coarse_rows, packed_rows(idx, coarse_xyz, check.op), weight.flatten(0, -2))
        out = self.mlp(carried.view(*xyz.shape[:-1], coarse), *skips)
        return _channels_first(out, contiguous) if xyz.dim() == 3 else out
