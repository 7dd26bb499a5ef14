"""PointNet++'s dense ops, which many projects vendor: local int32 indices, and index 0 for "missing"."""

import math

from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, POSITIONS, acc_dtype
from ...ops import search
from ...ops.interpolate import spread


def check_points(check: Checker, **clouds: Tensor) -> None:
    for name, points in clouds.items():
        check.tensor(name, points, POSITIONS, ("B", "N", 3))


def ball_query(new_xyz: Tensor, xyz: Tensor, radius: float, nsample: int) -> Tensor:
    """`[B, M, nsample]`: the first points strictly inside each ball, then the first again. Centres first."""
    check_points(Checker("ball_query"), xyz=xyz, new_xyz=new_xyz)
    return search.ball_query(radius, nsample, xyz, new_xyz, inclusive=False).idx.int().clamp_min_(0)


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """`(dist2, idx)`, each `[B, N, 3]`. A missing neighbour is index 0, at infinity."""
    check = Checker("three_nn")
    check_points(check, unknown=unknown, known=known)
    clouds = search.check_search(check, known, unknown, None, None, 3, ("known", "unknown"))
    idx, dist2 = search.nearest(check, clouds, 3)
    return dist2.masked_fill_(dist2 < 0, math.inf), idx.int().clamp_min_(0)


def gather_points_grad(grad_out: Tensor, idx: Tensor, n: int) -> Tensor:
    """`[B, C, n]`: the sums of `[B, C, M]` gradients, by their `[B, M]` indices."""
    check = Checker("gather_points_grad")
    clouds, _, picks = check.tensor("grad_out", grad_out, FLOATS, ("B", "C", "M")).shape
    idx = check.indices("idx", idx, (clouds, picks))
    return spread(grad_out, idx[..., None], None, check.integer("n", n, 0))


def group_points_grad(grad_out: Tensor, idx: Tensor, n: int) -> Tensor:
    """`[B, C, n]`: the sums of `[B, C, M, K]` gradients, by their `[B, M, K]` indices."""
    check = Checker("group_points_grad")
    clouds, _, centres, slots = check.tensor("grad_out", grad_out, FLOATS, ("B", "C", "M", "K")).shape
    idx = check.indices("idx", idx, (clouds, centres, slots))
    return spread(grad_out.flatten(2), idx.flatten(1)[..., None], None, check.integer("n", n, 0))


def three_interpolate_grad(grad_out: Tensor, idx: Tensor, weight: Tensor, m: int) -> Tensor:
    """`[B, C, m]`: the gradient of the known points' features."""
    check = Checker("three_interpolate_grad")
    clouds, _, queries = check.tensor("grad_out", grad_out, FLOATS, ("B", "C", "N")).shape
    idx = check.indices("idx", idx, (clouds, queries, "K"))
    weight = check.tensor("weight", weight, FLOATS, idx.shape).to(acc_dtype(grad_out.dtype))
    return spread(grad_out, idx, weight, check.integer("m", m, 0))
