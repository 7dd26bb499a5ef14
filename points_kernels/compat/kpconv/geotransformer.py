"""`geotransformer.ext`: the same two steps, on tensors."""

from torch import Tensor

from ..._core.checks import Checker
from ._stacks import neighbour_table, subsample_stack


def grid_subsampling(points: Tensor, lengths: Tensor, voxel_size: float) -> list[Tensor]:
    """Each cell's mean point, and the clouds' new lengths."""
    return subsample_stack(Checker("grid_subsampling"), points, lengths, voxel_size)


def radius_neighbors(
    q_points: Tensor, s_points: Tensor, q_lengths: Tensor, s_lengths: Tensor, radius: float
) -> Tensor:
    """Each query's int64 neighbours, nearest first. `len(s_points)` pads the rows to the longest."""
    check = Checker("radius_neighbors")
    return neighbour_table(check, q_points, s_points, q_lengths, s_lengths, radius).long()
