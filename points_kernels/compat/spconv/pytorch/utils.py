"""Voxelisation of tensors."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._core.checks import Checker
from ...._core.dtypes import FLOATS
from ....nn import Voxelization
from ....ops.voxelize import voxelize

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]


class PointToVoxel:
    """Puts one cloud's `[N, C]` points, whose first columns are positions, into the voxels of a bounded grid.

    A cell is `floor((p - min) / size)`, in float32 unless the points are float64. Voxels come in the order of
    their first points, and the earliest voxels and points are kept. Results are on the points' device.
    `vsize`, `grid_size`, `grid_stride` and `coors_range` have their axes in reverse, as z, y, x.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        check = Checker("PointToVoxel")
        size, bounds = (
            np.array([float(v) for v in values], np.float32) for values in (vsize_xyz, coors_range_xyz)
        )
        self.ndim, self.device = len(size), torch.device(device)
        if self.ndim > 3:
            raise NotImplementedError(f"{check.op}: at most 3 spatial axes are supported, got {self.ndim}")
        if not self.ndim or not (size > 0).all():
            raise check.error(f"vsize_xyz must be one to three positive numbers, got {size.tolist()}")
        if len(bounds) != 2 * self.ndim or not np.isfinite(bounds).all():
            raise check.error(
                f"coors_range_xyz must be {2 * self.ndim} finite numbers, got {bounds.tolist()}"
            )
        self.num_point_features = check.integer("num_point_features", num_point_features, self.ndim)
        self.max_num_voxels = check.integer("max_num_voxels", max_num_voxels, 1)
        self.max_num_points_per_voxel = check.integer("max_num_points_per_voxel", max_num_points_per_voxel, 1)
        lows, highs = bounds.reshape(2, -1)[:, ::-1]
        self.vsize, self.coors_range = size[::-1].tolist(), lows.tolist() + highs.tolist()
        # C rounds a half upwards, where Python would round it to even.
        self.grid_size = [math.floor(cells + 0.5) for cells in ((highs - lows) / size[::-1]).tolist()]
        self.grid_stride = [math.prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)]
        if min(self.grid_size) < 1:
            raise check.error(f"coors_range_xyz must span a voxel or more, got a grid of {self.grid_size}")

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        """float32 `[V, P, C]` points, int32 coordinates as z, y, x, and int32 `[V]` counts.

        Spare slots hold zeros whatever `clear_voxels` says, or with `empty_mean` the voxel's mean.
        """
        return self._voxels(pc, self._cells(pc), empty_mean)

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """Also each point's int64 voxel, full or not. It is -1 out of range, or beyond `max_num_voxels`."""
        cells = self._cells(pc)
        found = voxelize(cells, 1)
        ids = pad(found.first.argsort().argsort(), (0, 1), value=-1)[found.inverse]
        return *self._voxels(pc, cells, empty_mean), torch.where(ids < self.max_num_voxels, ids, -1)

    def _cells(self, pc: Tensor) -> Tensor:
        """`[N, 3]` as x, y, z, with NaN outside the grid."""
        Checker("PointToVoxel").tensor("pc", pc, FLOATS, ("N", self.num_point_features))
        positions = pc.detach()[:, : self.ndim].to(torch.promote_types(pc.dtype, torch.float32))
        lows, size, grid = positions.new_tensor(
            [self.coors_range[: self.ndim], self.vsize, self.grid_size]
        ).flip(1)
        cells = ((positions - lows) / size).floor()
        return pad(torch.where((cells >= 0) & (cells < grid), cells, math.nan), (0, 3 - self.ndim))

    def _voxels(self, pc: Tensor, cells: Tensor, empty_mean: bool) -> tuple[Tensor, ...]:
        # The native layer finds cells in float64, so it gets ours as positions on a grid of unit voxels.
        bounds = [0, 0, 0, *self.grid_size[::-1], 1, 1][:6]
        layer = Voxelization(1, bounds, self.max_num_points_per_voxel, self.max_num_voxels)
        voxels, coords, counts = layer(torch.cat([cells, pc.detach()], 1))
        voxels = voxels[..., 3:].float()
        if empty_mean:
            filled = torch.arange(voxels.shape[1], device=pc.device)[:, None] < counts[:, None, None]
            voxels = torch.where(filled, voxels, voxels.sum(1, keepdim=True) / counts[:, None, None])
        return voxels.contiguous(), coords[:, 3 - self.ndim :].contiguous(), counts


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Each point's row of `[V, ...]` results, or `invalid_value` where its id is -1."""
    check = Checker("gather_features_by_pc_voxel_id")
    ids = check.indices("pc_voxel_id", pc_voxel_id, ("N",)).to(seg_res_features.device)
    valid = (ids >= -1) & (ids < len(seg_res_features))
    check.contents(valid, "pc_voxel_id must be -1 or a row of the features", lambda: int(ids[~valid][0]))
    invalid = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([invalid, seg_res_features]).index_select(0, ids + 1)
