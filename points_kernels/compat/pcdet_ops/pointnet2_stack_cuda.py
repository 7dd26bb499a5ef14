"""`pcdet.ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda`: PointNet++'s ops on packed clouds.

Clouds are given by their counts. The leading sizes repeat the tensors' shapes, and must agree with them.
Gradients add to what is there.
"""

import math

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES, POSITIONS, acc_dtype
from ...ops import search
from ...ops.batch import Batch
from ...ops.interpolate import spread, three_interpolate
from ...ops.voxel_query import voxel_query
from .._common.left_out import left_out
from .._common.pointnet2_batch import farthest_point_sampling_wrapper as farthest_point_sampling_wrapper
from .._common.pointnet2_stack import ball_query_wrapper as ball_query_wrapper
from .._common.pointnet2_stack import counted_clouds, packed_rows, write_balls
from .._common.pointnet2_stack import group_points_grad_wrapper as group_points_grad_wrapper
from .._common.pointnet2_stack import group_points_wrapper as group_points_wrapper
from .._common.sampling import sample_packed


@torch.no_grad()
def voxel_query_wrapper(
    m: int,
    z: int,
    y: int,
    x: int,
    k: int,
    radius: float,
    z_range: int,
    y_range: int,
    x_range: int,
    new_xyz: Tensor,
    xyz: Tensor,
    new_coords: Tensor,
    point_indices: Tensor,
    out: Tensor,
) -> None:
    """The first points within `radius` among the voxels around each centre's, as rows of `xyz`."""
    check = Checker("voxel_query_wrapper")
    check.tensor("new_xyz", new_xyz, POSITIONS, (m, 3))
    table = check.tensor("point_indices", point_indices, INDICES, ("B", z, y, x)).int()
    check.tensor("out", out, INDICES, (m, k))
    write_balls(out, voxel_query(xyz, new_xyz, new_coords, table, (z_range, y_range, x_range), radius, k))


@torch.no_grad()
def stack_farthest_point_sampling_wrapper(
    xyz: Tensor, temp: Tensor, xyz_batch_cnt: Tensor, out: Tensor, num_sampled_points: Tensor
) -> None:
    """Rows of `xyz`, with a number of picks for each cloud. `temp` is the original's scratch space."""
    check = Checker("stack_farthest_point_sampling_wrapper")
    check.tensor("xyz", xyz, POSITIONS, ("N", 3))
    counts = check.indices("num_sampled_points", num_sampled_points, ("B",))
    picks = sample_packed(
        check, xyz, counted_clouds(check, "xyz_batch_cnt", xyz_batch_cnt, xyz, counts.shape[0]), counts
    )
    check.tensor("out", out, INDICES, picks.shape).copy_(picks)


@torch.no_grad()
def three_nn_wrapper(
    unknown: Tensor,
    unknown_batch_cnt: Tensor,
    known: Tensor,
    known_batch_cnt: Tensor,
    dist2: Tensor,
    idx: Tensor,
) -> None:
    """Rows of `known`. A missing neighbour is its cloud's first row, at infinity, or -1 if there is none."""
    check = Checker("three_nn_wrapper")
    check.tensor("unknown", unknown, POSITIONS, ("N", 3))
    check.tensor("known", known, POSITIONS, ("M", 3))
    check.tensor("dist2", dist2, FLOATS, unknown.shape)
    check.tensor("idx", idx, INDICES, unknown.shape)
    queries = Batch.from_counts(check, "unknown_batch_cnt", unknown_batch_cnt, unknown.shape[0])
    support = counted_clouds(check, "known_batch_cnt", known_batch_cnt, known, queries.size())
    nearest = search.nearest(check, search.check_search(check, known, unknown, support, queries, 3), 3)
    missing = nearest.idx < 0
    dist2.copy_(nearest.dist2.masked_fill(missing, math.inf))
    idx.copy_(torch.where(missing, packed_rows(torch.zeros_like(idx), queries, support), nearest.idx))


@torch.no_grad()
def three_interpolate_wrapper(features: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    check = Checker("three_interpolate_wrapper")
    check.tensor("features", features, FLOATS, ("M", "C"))
    check.tensor("idx", idx, INDICES, ("N", 3))
    check.tensor("out", out, FLOATS, (idx.shape[0], features.shape[1]))
    out.copy_(three_interpolate(features, idx, weight))


@torch.no_grad()
def three_interpolate_grad_wrapper(grad: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    check = Checker("three_interpolate_grad_wrapper")
    check.tensor("grad", grad, FLOATS, ("N", "C"))
    idx = check.indices("idx", idx, (len(grad), 3))
    weight = check.tensor("weight", weight, FLOATS, idx.shape).to(acc_dtype(grad.dtype))
    check.tensor("out", out, FLOATS, ("M", grad.shape[1]))
    out.add_(spread(grad, idx, weight, len(out)))


_VECTOR_POOLING = "it serves only PV-RCNN++'s vector pooling"
query_stacked_local_neighbor_idxs_wrapper_stack = left_out(
    "pointnet2_stack_cuda.query_stacked_local_neighbor_idxs_wrapper_stack", _VECTOR_POOLING
)
query_three_nn_by_stacked_local_idxs_wrapper_stack = left_out(
    "pointnet2_stack_cuda.query_three_nn_by_stacked_local_idxs_wrapper_stack", _VECTOR_POOLING
)
vector_pool_wrapper = left_out("pointnet2_stack_cuda.vector_pool_wrapper", _VECTOR_POOLING)
vector_pool_grad_wrapper = left_out("pointnet2_stack_cuda.vector_pool_grad_wrapper", _VECTOR_POOLING)
