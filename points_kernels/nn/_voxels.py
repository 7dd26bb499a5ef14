"""The voxelisers of LiDAR detectors, with their (z, y, x) coordinates."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._core.checks import MAX_ROWS, Checker
from .._core.dtypes import FLOATS, INDICES
from ..ops.gather import gather, take_rows
from ..ops.scatter import scatter
from ..ops.voxelize import PerAxis, voxelize


class _OnGrid(nn.Module):
    def __init__(self, voxel_size: PerAxis, point_cloud_range: Sequence[float] | Tensor) -> None:
        super().__init__()
        check = Checker(type(self).__name__)
        if not hasattr(point_cloud_range, "__len__"):
            raise check.type_error("point_cloud_range", "six numbers", point_cloud_range)
        if len(point_cloud_range) != 6:
            raise check.error(f"point_cloud_range must be six numbers, got {len(point_cloud_range)}")
        lows, highs = (check.reals("point_cloud_range", point_cloud_range[at : at + 3]) for at in (0, 3))
        self.voxel_size, self.point_cloud_range = check.lengths("voxel_size", voxel_size), lows + highs
        spans = zip(lows, highs, self.voxel_size, strict=True)
        self.grid_size = [round((high - low) / size) for low, high, size in spans]
        if not all(1 <= cells <= MAX_ROWS for cells in self.grid_size):
            raise check.error(f"point_cloud_range must span 1 to {MAX_ROWS} voxels, got {self.grid_size}")

    def extra_repr(self) -> str:
        return f"voxel_size={self.voxel_size}, point_cloud_range={self.point_cloud_range}"


class Voxelization(_OnGrid):
    """Puts one cloud's `[N, C]` points, whose first columns are x, y, z, into the voxels of a bounded grid.

    A point's cell is `floor((p - min) / voxel_size)`, computed in float64. The upper bounds are outside.

    If either limit is -1, it returns each point's int32 (z, y, x), which are all -1 outside the grid.
    Otherwise it returns zero-padded `[V, max_num_points, C]` points, int32 `[V, 3]` (z, y, x), and int32
    `[V]` counts. Voxels come in the order of their first points; the earliest voxels and points are kept.

    Args:
        voxel_size: The lengths of a voxel's edges along x, y and z.
        point_cloud_range: Six numbers: the grid's least x, y and z, and then its greatest.
        max_num_points: The most points to keep in one voxel, or -1.
        max_voxels: The most voxels to keep, or -1. A pair has the limits for training and for evaluation.

    Example:
        >>> points = torch.tensor([[2.5, 0, 0], [0.5, 1, 0], [9, 0, 0]])
        >>> Voxelization(1, [0, 0, 0, 4, 4, 4], -1)(points).tolist()
        [[0, 0, 2], [0, 1, 0], [-1, -1, -1]]
    """

    def __init__(
        self,
        voxel_size: PerAxis,
        point_cloud_range: Sequence[float] | Tensor,
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
    ) -> None:
        super().__init__(voxel_size, point_cloud_range)
        check = Checker("Voxelization")
        limits = max_voxels if isinstance(max_voxels, Sequence) else (max_voxels, max_voxels)
        if len(limits) != 2:
            raise check.error(f"max_voxels must be one value or two, got {len(limits)}")
        self.max_num_points = check.integer("max_num_points", max_num_points, -1)
        self.max_voxels = tuple(check.integer("max_voxels", limit, -1) for limit in limits)

    def forward(self, points: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        check = Checker("Voxelization")
        if check.tensor("points", points, FLOATS, ("N", "C")).shape[1] < 3:
            raise check.error(f"points must have at least 3 columns, got {points.shape[1]}")
        # A tensor, since CUDA would turn division by a number into multiplication, which rounds differently.
        axes = torch.tensor(
            [self.point_cloud_range[:3], self.voxel_size, self.grid_size], dtype=torch.float64
        )
        lows, size, grid = axes.to(points.device, non_blocking=True)
        cells = ((points.detach()[:, :3].double() - lows) / size).floor()
        inside = ((cells >= 0) & (cells < grid)).all(1, keepdim=True)
        max_voxels = self.max_voxels[0 if self.training else 1]
        if -1 in (self.max_num_points, max_voxels):
            return torch.where(inside, cells, -1).flip(1).int()

        voxels = voxelize(torch.where(inside, cells, math.nan), 1)
        kept = voxels.first.argsort()[:max_voxels]
        # Sorted by voxel, each voxel's points form a run, after those that are outside.
        by_voxel = take_rows(points, voxels.inverse.argsort(stable=True), check.op)
        starts = (~inside).sum() + voxels.counts.cumsum(0) - voxels.counts
        counts = voxels.counts[kept].clamp(max=self.max_num_points)
        slots = torch.arange(self.max_num_points, device=points.device)
        ranks = torch.where(slots < counts[:, None], starts[kept, None] + slots, -1)
        return gather(by_voxel, ranks, check.op), voxels.coords[kept, 1:].flip(1), counts.int()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, max_num_points={self.max_num_points}, max_voxels={self.max_voxels}"


class DynamicScatter(_OnGrid):
    """Reduces the features of the points in each voxel, in any float dtype.

    Args:
        voxel_size, point_cloud_range: The grid, as for `Voxelization`. The result does not depend on them.
        average_points: If true it takes the mean, and otherwise the maximum. Where several rows tie for the
            maximum, the first gets the gradient.

    Example:
        >>> layer = DynamicScatter(1, [0, 0, 0, 4, 4, 4], True)
        >>> layer(torch.tensor([[1.0], [7], [3]]), torch.tensor([[0, 1, 2], [-1, -1, -1], [0, 1, 2]]))
        (tensor([[2.]]), tensor([[0, 1, 2]]))
    """

    def __init__(
        self, voxel_size: PerAxis, point_cloud_range: Sequence[float] | Tensor, average_points: bool
    ) -> None:
        super().__init__(voxel_size, point_cloud_range)
        self.average_points = average_points

    def forward(self, feats: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the `[V, C]` features of the occupied voxels, and their coordinates, sorted.

        Args:
            feats: The points' `[N, C]` features.
            coors: Each point's integer (z, y, x) or (batch, z, y, x), in any order of rows. A point with a
                negative coordinate is dropped.
        """
        check = Checker("DynamicScatter")
        rows = check.tensor("feats", feats, FLOATS, ("N", "C")).shape[0]
        check.tensor("coors", coors, INDICES, (rows, 3), (rows, 4))
        if coors.dtype == torch.int64:
            check.contents(coors < 2**31, "coors must fit int32", lambda: int(coors.max()))
        cells = coors[:, -3:].double().masked_fill((coors < 0).any(1, keepdim=True), math.nan)
        if coors.shape[1] == 3:
            voxels = voxelize(cells, 1)
            index = voxels.inverse
        else:
            batch, order = coors[:, 0].clamp(min=0).sort()
            voxels = voxelize(cells[order], 1, batch=batch)
            index = torch.empty_like(order).index_put_((order,), voxels.inverse)
        reduced = scatter(feats, index, voxels.coords.shape[0], "mean" if self.average_points else "max")
        return reduced, voxels.coords[:, -coors.shape[1] :].to(coors.dtype).contiguous()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, average_points={self.average_points}"
