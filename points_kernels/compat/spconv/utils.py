"""Voxelisation for data loaders."""

from collections.abc import Sequence

import numpy as np
import torch

from ..._core.checks import Checker
from ...nn import Voxelization

__all__ = ["VoxelGeneratorV2"]


class VoxelGeneratorV2:
    """`points_kernels.nn.Voxelization` of NumPy arrays."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
    ) -> None:
        check = Checker("VoxelGeneratorV2")
        check.integer("max_num_points", max_num_points, 1)
        check.integer("max_voxels", max_voxels, 1)
        self._voxelize = Voxelization(voxel_size, point_cloud_range, max_num_points, max_voxels)

    def generate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Zero-padded `[V, P, C]` points, (z, y, x) coordinates and counts, in first-point order."""
        voxels, coords, counts = self._voxelize(torch.from_numpy(points.copy()))
        return voxels.numpy(), coords.numpy(), counts.numpy()
