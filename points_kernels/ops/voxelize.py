"""Voxelisation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._checks import POSITIONS, Checker, widen_positions
from ._library import define, dynamic_size

PerAxis = float | Sequence[float] | Tensor


class Voxels(NamedTuple):
    """The occupied cells of a cloud."""

    coords: Tensor
    """int32 `[V, 4]`: batch, x, y, z, sorted."""
    inverse: Tensor
    """int64 `[N]`: each point's voxel, or -1 for a non-finite point."""
    first: Tensor
    """int64 `[V]`: each voxel's lowest point."""
    counts: Tensor
    """int64 `[V]`: each voxel's number of points."""


@define(
    "voxelize(Tensor points, Tensor? batch, float[] size, float[] origin) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _voxelize(
    points: Tensor, batch: Tensor | None, size: list[float], origin: list[float]
) -> tuple[Tensor, ...]:
    voxels = dynamic_size()
    vectors = (points.new_empty(length, dtype=torch.int64) for length in (points.shape[0], voxels, voxels))
    return points.new_empty(voxels, 4, dtype=torch.int32), *vectors


def voxelize(
    points: Tensor, voxel_size: PerAxis, *, batch: Tensor | None = None, origin: PerAxis | None = None
) -> Voxels:
    """Groups points by the cell `floor((point - origin) / voxel_size)`, computed in float64.

    Args:
        points: Packed positions `[N, 3]`.
        voxel_size: One edge length, or three.
        batch: Ascending cloud ids `[N]`.
        origin: The corner of cell (0, 0, 0); zero by default. Cells must fit int32.

    Returns:
        `(coords, inverse, first, counts)`.

    Example:
        >>> voxels = voxelize(torch.tensor([[0.9, 0, 0], [-0.1, 0, 0], [0.6, 0, 0]]), 0.5)
        >>> voxels.coords.tolist(), voxels.inverse.tolist()
        ([[0, -1, 0, 0], [0, 1, 0, 0]], [1, 0, 1])
    """
    check = Checker("voxelize")
    [points] = widen_positions(check.tensor("points", points, POSITIONS, ("N", 3)))
    size = check.lengths("voxel_size", voxel_size)
    corner = check.reals("origin", 0 if origin is None else origin)
    return Voxels(*_voxelize(points, check.batch("batch", batch, points), size, corner))
