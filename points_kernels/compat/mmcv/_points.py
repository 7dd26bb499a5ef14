"""PointNet++'s sampling, searches, grouping and interpolation."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES, POSITIONS
from ...ops import search
from .._common import pointnet2_batch as dense
from .._common import pointnet2_stack as stacked
from .._common.neighbours import Hits, find_hits
from .._common.runs import places_in_runs

__all__ = [
    "ball_query_forward",
    "furthest_point_sampling_forward",
    "furthest_point_sampling_with_dist_forward",
    "gather_points_backward",
    "gather_points_forward",
    "group_points_backward",
    "group_points_forward",
    "knn_forward",
    "stack_ball_query_forward",
    "stack_group_points_backward",
    "stack_group_points_forward",
    "three_interpolate_backward",
    "three_interpolate_forward",
    "three_nn_forward",
]

_FAR = 1e10  # the original's squared distance to a point that it has not found


def _as_triples(check: Checker, name: str, points: Tensor, clouds: int, rows: int) -> Tensor:
    """The original reads memory three numbers at a time, whatever the points' width.

    DGCNN and SA-SSD pass wider points, so their checkpoints were trained on the neighbours that this gives.
    """
    if check.tensor(name, points, POSITIONS, (clouds, rows, "C")).shape[2] < 3:
        raise check.error(f"{name} must have at least 3 columns, got {points.shape[2]}")
    return points.flatten()[: clouds * rows * 3].view(clouds, rows, 3)


def furthest_point_sampling_forward(xyz: Tensor, temp: Tensor, out: Tensor, b: int, n: int, m: int) -> None:
    xyz = _as_triples(Checker("furthest_point_sampling_forward"), "xyz", xyz, b, n)
    dense.furthest_point_sampling_wrapper(b, n, m, xyz, temp, out)


@torch.no_grad()
def furthest_point_sampling_with_dist_forward(
    dist: Tensor, temp: Tensor, out: Tensor, b: int, n: int, m: int
) -> None:
    """Samples by a matrix of distances. `temp` is the original's scratch space, and is left alone."""
    check = Checker("furthest_point_sampling_with_dist_forward")
    check.tensor("dist", dist, FLOATS, (b, n, n))
    check.tensor("out", out, INDICES, (b, m))
    if n == 0 < b * m:
        raise check.error(f"cannot take {m} picks from clouds with no points")
    clouds = torch.arange(b, device=dist.device)
    nearest, picks = dist.new_full((b, n), torch.inf), clouds.new_zeros(m, b)
    for step in range(1, m if b else 0):
        torch.fmin(nearest, dist[clouds, picks[step - 1]], out=nearest)  # it passes over a NaN
        torch.argmax(nearest, 1, out=picks[step])
    out.copy_(picks.T)


@torch.no_grad()
def ball_query_forward(
    new_xyz: Tensor,
    xyz: Tensor,
    out: Tensor,
    b: int,
    n: int,
    m: int,
    min_radius: float,
    max_radius: float,
    nsample: int,
) -> None:
    """The first points at the centre, or from `min_radius` to just short of `max_radius`; then the first."""
    check = Checker("ball_query_forward")
    new_xyz, xyz = _as_triples(check, "new_xyz", new_xyz, b, m), _as_triples(check, "xyz", xyz, b, n)
    check.tensor("out", out, INDICES, (b, m, nsample))
    if check.real("min_radius", min_radius) == 0:
        dense.ball_query_wrapper(b, n, m, max_radius, nsample, new_xyz, xyz, out)
        return
    inner2, outer2 = torch.tensor([min_radius, max_radius], dtype=torch.float32).square().tolist()

    def first_in_shell(hits: Hits) -> Hits:
        [kept] = ((hits.dist2 == 0) | ((hits.dist2 >= inner2) & (hits.dist2 < outer2))).nonzero(as_tuple=True)
        balls = hits.balls()[kept]
        counts = balls.bincount(minlength=len(hits.counts)).clamp(max=nsample)
        kept = kept[places_in_runs(balls) < nsample]
        return Hits(counts, hits.idx[kept], hits.dist2[kept])

    idx, _ = find_hits(xyz, new_xyz, max_radius, None, None, nsample, first_in_shell).table(nsample)
    out.copy_(torch.where(idx >= 0, idx, idx[:, :1].clamp(min=0)).view(out.shape))


def stack_ball_query_forward(
    new_xyz: Tensor,
    new_xyz_batch_cnt: Tensor,
    xyz: Tensor,
    xyz_batch_cnt: Tensor,
    out: Tensor,
    max_radius: float,
    nsample: int,
) -> None:
    clouds = new_xyz, new_xyz_batch_cnt, xyz, xyz_batch_cnt
    stacked.ball_query_wrapper(len(xyz_batch_cnt), len(new_xyz), max_radius, nsample, *clouds, out)


@torch.no_grad()
def knn_forward(
    xyz: Tensor, new_xyz: Tensor, idx: Tensor, dist2: Tensor, b: int, n: int, m: int, nsample: int
) -> None:
    """Nearest first. A missing neighbour is index 0."""
    check = Checker("knn_forward")
    xyz, new_xyz = _as_triples(check, "xyz", xyz, b, n), _as_triples(check, "new_xyz", new_xyz, b, m)
    check.tensor("idx", idx, INDICES, (b, m, nsample))
    check.tensor("dist2", dist2, FLOATS, idx.shape)
    nearest = search.nearest(check, search.check_search(check, xyz, new_xyz, None, None, 3), nsample)
    dist2.copy_(nearest.dist2.masked_fill(nearest.idx < 0, _FAR))
    idx.copy_(nearest.idx.clamp(min=0))


def three_nn_forward(
    unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    check = Checker("three_nn_forward")
    unknown, known = _as_triples(check, "unknown", unknown, b, n), _as_triples(check, "known", known, b, m)
    dense.three_nn_wrapper(b, n, m, unknown, known, dist2, idx)


def three_interpolate_forward(
    features: Tensor, idx: Tensor, weight: Tensor, out: Tensor, b: int, c: int, m: int, n: int
) -> None:
    dense.three_interpolate_wrapper(b, c, m, n, features, idx, weight, out)


def three_interpolate_backward(
    grad: Tensor, idx: Tensor, weight: Tensor, out: Tensor, b: int, c: int, n: int, m: int
) -> None:
    dense.three_interpolate_grad_wrapper(b, c, n, m, grad, idx, weight, out)


def gather_points_forward(
    features: Tensor, idx: Tensor, out: Tensor, b: int, c: int, n: int, npoints: int
) -> None:
    dense.gather_points_wrapper(b, c, n, npoints, features, idx, out)


def gather_points_backward(
    grad: Tensor, idx: Tensor, out: Tensor, b: int, c: int, n: int, npoints: int
) -> None:
    dense.gather_points_grad_wrapper(b, c, n, npoints, grad, idx, out)


def group_points_forward(
    features: Tensor, idx: Tensor, out: Tensor, b: int, c: int, n: int, npoints: int, nsample: int
) -> None:
    dense.group_points_wrapper(b, c, n, npoints, nsample, features, idx, out)


def group_points_backward(
    grad: Tensor, idx: Tensor, out: Tensor, b: int, c: int, n: int, npoints: int, nsample: int
) -> None:
    dense.group_points_grad_wrapper(b, c, n, npoints, nsample, grad, idx, out)


def _within_clouds(op: str, idx: Tensor, idx_batch_cnt: Tensor, features_batch_cnt: Tensor) -> Tensor:
    """With -1, which gives zeros, for an index past the end of its cloud."""
    check = Checker(op)
    check.tensor("idx", idx, INDICES, ("M", "K"))
    sizes = check.tensor("features_batch_cnt", features_batch_cnt, INDICES, ("B",))
    groups = stacked.counted_clouds(check, "idx_batch_cnt", idx_batch_cnt, idx, len(sizes))
    return idx.masked_fill(idx >= sizes[groups.ids(), None], -1)


def stack_group_points_forward(
    features: Tensor,
    features_batch_cnt: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    out: Tensor,
    b: int,
    c: int,
    m: int,
    nsample: int,
) -> None:
    idx = _within_clouds("stack_group_points_forward", idx, idx_batch_cnt, features_batch_cnt)
    stacked.group_points_wrapper(b, m, c, nsample, features, features_batch_cnt, idx, idx_batch_cnt, out)


def stack_group_points_backward(
    grad: Tensor,
    idx: Tensor,
    idx_batch_cnt: Tensor,
    features_batch_cnt: Tensor,
    out: Tensor,
    b: int,
    c: int,
    m: int,
    n: int,
    nsample: int,
) -> None:
    idx = _within_clouds("stack_group_points_backward", idx, idx_batch_cnt, features_batch_cnt)
    stacked.group_points_grad_wrapper(b, m, c, n, nsample, grad, idx, idx_batch_cnt, features_batch_cnt, out)
