"""Voxelisation of tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._core.checks import Checker
from ...._core.dtypes import FLOATS
from ....ops.voxelize import voxelize
from ..._common.voxel_grid import VoxelGrid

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
        grid = VoxelGrid.checked(check, vsize_xyz=vsize_xyz, coors_range_xyz=coors_range_xyz)
        self.ndim, self.device = len(grid.size), torch.device(device)
        self.num_point_features = check.integer("num_point_features", num_point_features, self.ndim)
        self.max_num_voxels = check.integer("max_num_voxels", max_num_voxels, 1)
        self.max_num_points_per_voxel = check.integer("max_num_points_per_voxel", max_num_points_per_voxel, 1)
        self.vsize, self.grid_size = grid.size[::-1], grid.shape[::-1]
        self.coors_range = grid.lows[::-1] + grid.highs[::-1]
        self.grid_stride = [math.prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)]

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

    def _grid(self) -> VoxelGrid:
        lows, highs = self.coors_range[: self.ndim], self.coors_range[self.ndim :]
        return VoxelGrid(self.vsize[::-1], lows[::-1], highs[::-1], self.grid_size[::-1])

    def _cells(self, pc: Tensor) -> Tensor:
        return self._grid().cells(
            Checker("PointToVoxel").tensor("pc", pc, FLOATS, ("N", self.num_point_features))
        )

    def _voxels(self, pc: Tensor, cells: Tensor, empty_mean: bool) -> tuple[Tensor, ...]:
        limits = self.max_num_points_per_voxel, self.max_num_voxels
        return self._grid().voxels(pc.float(), cells, *limits, pad_with_mean=empty_mean)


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
