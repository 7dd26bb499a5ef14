"""Voxelisation of NumPy arrays, for data loaders."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from .._common.left_out import left_out
from .._common.voxel_grid import VoxelGrid

__all__ = ["VoxelGenerator", "VoxelGeneratorV2"]

_BOXES = "use points_kernels.boxes"
non_max_suppression = left_out("spconv.utils.non_max_suppression", _BOXES)
non_max_suppression_cpu = left_out("spconv.utils.non_max_suppression_cpu", _BOXES)
rbbox_intersection = left_out("spconv.utils.rbbox_intersection", _BOXES)
rbbox_iou = left_out("spconv.utils.rbbox_iou", _BOXES)
rotate_non_max_suppression_cpu = left_out("spconv.utils.rotate_non_max_suppression_cpu", _BOXES)
points_to_voxel = left_out("spconv.utils.points_to_voxel", "use VoxelGeneratorV2")


class VoxelGenerator:
    """Puts `[N, C]` points into the voxels of a bounded grid. The earliest voxels and points are kept."""

    def __init__(
        self,
        voxel_size: Iterable[float],
        point_cloud_range: Iterable[float],
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
    ) -> None:
        check = Checker(type(self).__name__)
        self._grid = VoxelGrid.checked(check, voxel_size=voxel_size, point_cloud_range=point_cloud_range)
        self._max_voxels, self._full_mean = check.integer("max_voxels", max_voxels, 1), full_mean
        self.max_num_points_per_voxel = check.integer("max_num_points", max_num_points, 1)
        self.voxel_size = np.array(self._grid.size, np.float32)
        self.point_cloud_range = np.array(self._grid.lows + self._grid.highs, np.float32)
        self.grid_size = np.array(self._grid.shape, np.int64)

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        """`[V, P, C]` points, (z, y, x) coordinates and counts. Spare slots hold zeros, or the mean."""
        check = Checker(type(self).__name__)
        rows = check.tensor("points", torch.from_numpy(np.array(points)), FLOATS, ("N", "C"))
        if rows.shape[1] < len(self.grid_size):
            raise check.error(f"points must have at least {len(self.grid_size)} columns, got {rows.shape[1]}")
        limits = self.max_num_points_per_voxel, check.integer("max_voxels", max_voxels or self._max_voxels, 1)
        results = self._grid.voxels(rows, self._grid.cells(rows), *limits, pad_with_mean=self._full_mean)
        return tuple(result.numpy() for result in results)


class VoxelGeneratorV2(VoxelGenerator):
    """The same, with its results in a dictionary."""

    def __init__(
        self,
        voxel_size: Iterable[float],
        point_cloud_range: Iterable[float],
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
        block_filtering: bool = False,
        block_factor: int = 8,
        block_size: int = 3,
        height_threshold: float = 0.1,
        height_high_threshold: float = 2.0,
    ) -> None:
        if block_filtering:
            raise NotImplementedError(
                "VoxelGeneratorV2: block_filtering is left out of points_kernels' layer"
            )
        super().__init__(voxel_size, point_cloud_range, max_num_points, max_voxels, full_mean)

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> dict[str, Any]:
        voxels, coordinates, counts = super().generate(points, max_voxels)
        filled = np.arange(voxels.shape[1])[:, None] < counts[:, None, None]
        return {
            "voxels": voxels,
            "coordinates": coordinates,
            "num_points_per_voxel": counts,
            "voxel_point_mask": filled.astype(voxels.dtype),
            "voxel_num": len(voxels),
        }

    def generate_multi_gpu(self, points: np.ndarray, max_voxels: int | None = None) -> dict[str, Any]:
        """The same, with each array padded by zeros to `max_voxels` rows."""
        results = self.generate(points, max_voxels)
        count = results.pop("voxel_num")
        spare = (0, (max_voxels or self._max_voxels) - count)
        padded = {name: np.pad(rows, [spare] + [(0, 0)] * (rows.ndim - 1)) for name, rows in results.items()}
        return padded | {"voxel_num": count}
