"""Voxelisation for data loaders."""

from collections.abc import Sequence
from contextlib import nullcontext as nullcontext
from typing import Any, ClassVar

import numpy as np
import torch

from ..._core.checks import Checker
from ...nn import Voxelization
from .._common.left_out import left_out
from . import tensorview
from .pytorch.utils import PointToVoxel

__all__ = ["Point2VoxelCPU1d", "Point2VoxelCPU2d", "Point2VoxelCPU3d", "VoxelGeneratorV2"]

rbbox_iou = left_out("spconv.utils.rbbox_iou", "call points_kernels.boxes.iou_bev")
rbbox_intersection = left_out("spconv.utils.rbbox_intersection", "call points_kernels.boxes.iou_bev")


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


class _Point2Voxel:
    _ndim: ClassVar[int]

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self._ndim:
            raise Checker(type(self).__name__).error(
                f"vsize_xyz must be {self._ndim} numbers, got {vsize_xyz}"
            )
        limits = num_point_features, max_num_voxels, max_num_points_per_voxel
        self._generator = PointToVoxel(vsize_xyz, coors_range_xyz, *limits)
        self.grid_size = self._generator.grid_size

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[tensorview.Tensor, ...]:
        return self._generate(points, empty_mean=False)

    def point_to_voxel_empty_mean(
        self, points: Any, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        return self._generate(points, empty_mean=True)

    def _generate(self, points: Any, *, empty_mean: bool) -> tuple[tensorview.Tensor, ...]:
        if not hasattr(points, "numpy_view"):  # which both cumm's tensors and ours have
            raise Checker(type(self).__name__).type_error(
                "points", "the result of tensorview.from_numpy", points
            )
        results = self._generator(torch.from_numpy(points.numpy()), empty_mean=empty_mean)
        return tuple(tensorview.from_numpy(result.numpy()) for result in results)


class Point2VoxelCPU3d(_Point2Voxel):
    """`pytorch.utils.PointToVoxel` of `cumm.tensorview` tensors."""

    _ndim = 3


class Point2VoxelCPU2d(_Point2Voxel):
    _ndim = 2


class Point2VoxelCPU1d(_Point2Voxel):
    _ndim = 1
