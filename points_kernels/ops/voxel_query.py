"""A ball query through a dense table of voxels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import POSITIONS, widen_positions
from .._core.library import define


@define(
    "voxel_query(Tensor xyz, Tensor centres, Tensor cells, Tensor table, int[] reach, float radius,"
    " SymInt nsample) -> Tensor"
)
def _voxel_query(
    xyz: Tensor,
    centres: Tensor,
    cells: Tensor,
    table: Tensor,
    reach: Sequence[int],
    radius: float,
    nsample: int,
) -> Tensor:
    return cells.new_empty(centres.shape[0], nsample)


def voxel_query(
    xyz: Tensor,
    centres: Tensor,
    cells: Tensor,
    table: Tensor,
    reach: Sequence[int],
    radius: float,
    nsample: int,
) -> Tensor:
    """The first `nsample` points within `radius` of each centre, among the voxels around its own.

    Args:
        xyz: `[N, 3]`, a point for each voxel.
        centres: `[M, 3]`.
        cells: `[M, 4]`, each centre's scene and its place along the table's axes, which may be off the grid.
        table: int32 `[B, Z, Y, X]`, each voxel's row of `xyz`, or -1.
        reach: How many cells to look in either direction, along each of those axes.
        radius: Inclusive.
        nsample: Slots per centre.

    Returns:
        int64 `[M, nsample]`, in the order of the table, and then -1.
    """
    check = Checker("voxel_query")
    check.tensor("xyz", xyz, POSITIONS, ("N", 3))
    check.tensor("centres", centres, POSITIONS, ("M", 3))
    cells = check.indices("cells", cells, (centres.shape[0], 4))
    check.tensor("table", table, (torch.int32,), ("B", "Z", "Y", "X"))
    reach, radius = check.integers("reach", reach, 0), check.radius("radius", radius)
    nsample = check.integer("nsample", nsample, 1)
    return _voxel_query(*widen_positions(xyz, centres), cells, table, list(reach), radius, nsample)
