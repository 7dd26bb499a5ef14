"""PointNet++'s ball query and grouping on packed clouds, writing into tensors that the caller allocates.

Clouds are given by their counts. The leading sizes repeat the tensors' shapes, and must agree with them.
Gradients add to what is there.
"""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES, POSITIONS
from ...ops import search
from ...ops.batch import Batch
from ...ops.gather import grouping_operation
from ...ops.interpolate import spread


def counted_clouds(check: Checker, name: str, counts: Tensor, rows: Tensor, clouds: int) -> Batch:
    check.tensor(name, counts, INDICES, (clouds,))
    return Batch.from_counts(check, name, counts, len(rows))


def _first_rows(support: Batch, queries: Batch) -> Tensor:
    """`[M, 1]`: where each query's cloud starts in the support."""
    return support.offsets()[queries.ids(), None]


def write_balls(out: Tensor, hits: Tensor) -> None:
    """Spare slots repeat the first hit. An empty ball gets -1 in its first slot, and keeps the others."""
    first = hits[:, :1]
    out.copy_(torch.where(hits >= 0, hits, torch.where(first >= 0, first, out)))
    out[:, :1] = first


@torch.no_grad()
def ball_query_wrapper(
    b: int,
    m: int,
    radius: float,
    k: int,
    new_xyz: Tensor,
    new_xyz_batch_cnt: Tensor,
    xyz: Tensor,
    xyz_batch_cnt: Tensor,
    out: Tensor,
) -> None:
    """The first points strictly inside each ball, counted within their cloud."""
    check = Checker("ball_query_wrapper")
    check.tensor("new_xyz", new_xyz, POSITIONS, (m, 3))
    check.tensor("xyz", xyz, POSITIONS, ("N", 3))
    check.tensor("out", out, INDICES, (m, k))
    centres = counted_clouds(check, "new_xyz_batch_cnt", new_xyz_batch_cnt, new_xyz, b)
    support = counted_clouds(check, "xyz_batch_cnt", xyz_batch_cnt, xyz, b)
    balls = search.ball_query(
        radius, k, xyz, new_xyz, batch_x=support.ids(), batch_y=centres.ids(), inclusive=False
    )
    write_balls(out, (balls.idx - _first_rows(support, centres)).clamp_(min=-1))


def packed_rows(idx: Tensor, groups: Batch, support: Batch) -> Tensor:
    """The wrappers point an empty ball at its cloud's row 0, which a cloud with no points lacks."""
    has_points = support.counts()[groups.ids(), None] > 0
    return torch.where(has_points & (idx >= 0), idx + _first_rows(support, groups), -1)


@torch.no_grad()
def group_points_wrapper(
    b: int,
    m: int,
    c: int,
    k: int,
    features: Tensor,
    features_batch_cnt: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    out: Tensor,
) -> None:
    """`[M, C, K]`, from indices that count within their cloud."""
    check = Checker("group_points_wrapper")
    check.tensor("features", features, POSITIONS, ("N", c))
    check.tensor("idx", idx, INDICES, (m, k))
    check.tensor("out", out, POSITIONS, (m, c, k))
    support = counted_clouds(check, "features_batch_cnt", features_batch_cnt, features, b)
    groups = counted_clouds(check, "idx_batch_cnt", idx_batch_cnt, idx, b)
    out.copy_(grouping_operation(features, packed_rows(idx, groups, support)).transpose(1, 2))


@torch.no_grad()
def group_points_grad_wrapper(
    b: int,
    m: int,
    c: int,
    n: int,
    k: int,
    grad: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    features_batch_cnt: Tensor,
    out: Tensor,
) -> None:
    check = Checker("group_points_grad_wrapper")
    check.tensor("grad", grad, FLOATS, (m, c, k))
    check.tensor("idx", idx, INDICES, (m, k))
    check.tensor("out", out, FLOATS, (n, c))
    support = counted_clouds(check, "features_batch_cnt", features_batch_cnt, out, b)
    groups = counted_clouds(check, "idx_batch_cnt", idx_batch_cnt, idx, b)
    rows = packed_rows(idx, groups, support)
    out.add_(spread(grad.transpose(1, 2).reshape(m * k, c), rows.view(m * k, 1), None, n))
