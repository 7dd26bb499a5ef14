"""A bounded grid whose cells are found in float32, as the detectors' own voxelisers find them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker
from ..._core.dtypes import acc_dtype
from ...nn import Voxelization


class VoxelGrid(NamedTuple):
    """One to three axes, as x, y, z."""

    size: list[float]
    lows: list[float]
    highs: list[float]
    shape: list[int]

    @staticmethod
    def checked(check: Checker, **size_and_range: Iterable[float]) -> "VoxelGrid":
        """From a voxel's size and then the lows and highs, under the names that the caller knows them by."""
        size_name, range_name = size_and_range
        size, bounds = (
            np.array([float(v) for v in values], np.float32) for values in size_and_range.values()
        )
        if len(size) > 3:
            raise NotImplementedError(f"{check.op}: at most 3 spatial axes are supported, got {len(size)}")
        if not len(size) or not (size > 0).all():
            raise check.error(f"{size_name} must be one to three positive numbers, got {size.tolist()}")
        if len(bounds) != 2 * len(size) or not np.isfinite(bounds).all():
            raise check.error(f"{range_name} must be {2 * len(size)} finite numbers, got {bounds.tolist()}")
        lows, highs = bounds.reshape(2, -1)
        # C rounds a half upwards, where Python would round it to even.
        shape = [math.floor(cells + 0.5) for cells in ((highs - lows) / size).tolist()]
        if min(shape) < 1:
            raise check.error(f"{range_name} must span a voxel or more, got a grid of {shape}")
        return VoxelGrid(size.tolist(), lows.tolist(), highs.tolist(), shape)

    def cells(self, points: Tensor) -> Tensor:
        """`[N, 3]` as x, y, z, with NaN outside the grid. Only float64 points are placed in float64."""
        positions = points.detach()[:, : len(self.size)].to(acc_dtype(points.dtype))
        lows, size, shape = positions.new_tensor([self.lows, self.size, self.shape])
        cells = ((positions - lows) / size).floor()
        return pad(torch.where((cells >= 0) & (cells < shape), cells, math.nan), (0, 3 - len(self.size)))

    def voxels(
        self, points: Tensor, cells: Tensor, max_points: int, max_voxels: int, *, pad_with_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`[V, max_points, C]` points, int32 (z, y, x) and int32 counts, in the order of first points."""
        # The native layer finds cells in float64, so it gets ours as positions on a grid of unit voxels.
        layer = Voxelization(1, [0, 0, 0, *self.shape, 1, 1][:6], max_points, max_voxels)
        voxels, coords, counts = layer(torch.cat([cells, points.detach()], 1))
        voxels = voxels[..., 3:].to(points.dtype)
        if pad_with_mean:
            filled = torch.arange(max_points, device=points.device)[:, None] < counts[:, None, None]
            voxels = torch.where(filled, voxels, voxels.sum(1, keepdim=True) / counts[:, None, None])
        return voxels.contiguous(), coords[:, 3 - len(self.size) :].contiguous(), counts
