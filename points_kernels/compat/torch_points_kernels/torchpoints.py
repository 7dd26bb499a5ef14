"""Sampling, ball queries, grouping and interpolation."""

from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import INDICES, POSITIONS
from ..._core.torch_internals import assert_all
from ...ops import gather, interpolate, sampling, search
from .._common.neighbours import find_hits

__all__ = [
    "ThreeInterpolate",
    "ball_query",
    "ball_query_dense",
    "ball_query_partial_dense",
    "furthest_point_sample",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]


def furthest_point_sample(xyz: Tensor, npoint: int) -> Tensor:
    """`[B, npoint]` picks among `[B, N, 3]` points, starting at point 0."""
    check = Checker("furthest_point_sample")
    count = check.tensor("xyz", xyz, POSITIONS, ("B", "N", 3)).shape[1]
    if check.integer("npoint", npoint, 0) > count:
        raise check.error(f"npoint must be at most the {count} points of a cloud, got {npoint}")
    return sampling.furthest_point_sample(xyz, npoint)


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """`(dist, idx)`, not squared. A missing neighbour is index 0, at infinity."""
    dist, idx = search.three_nn(unknown, known)
    return dist.detach().float(), idx.clamp_min_(0)


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """`[B, C, n]` weighted sums. Only `features` get a gradient."""
    return interpolate.three_interpolate(features, idx, weight.detach())


class ThreeInterpolate:
    apply = staticmethod(three_interpolate)


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """`[B, C, M, K]` from `[B, C, N]` features and `[B, M, K]` indices, none of them negative."""
    Checker("grouping_operation").tensor("idx", idx, INDICES, ("B", "M", "K"))
    assert_all(idx >= 0, "grouping_operation: idx must not be negative")
    return gather.grouping_operation(features, idx)


def _query(
    radius: float,
    nsample: int,
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    sort: bool,
) -> tuple[Tensor, Tensor]:
    if nsample <= 0:
        nsample = find_hits(x, y, radius, batch_x, batch_y).width()
    idx, dist2 = search.ball_query(radius, nsample, x, y, None, batch_x, batch_y, sort)
    return idx, dist2.detach().float()


def _require_rank(rank: int, x: Tensor, y: Tensor) -> None:
    if x.dim() != rank or y.dim() != rank:
        raise AssertionError(
            f"ball_query: x and y must have {rank} dimensions, got {list(x.shape)} and {list(y.shape)}"
        )


def ball_query_dense(
    radius: float,
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor,
    batch_xyz: Tensor | None = None,
    batch_new_xyz: Tensor | None = None,
    sort: bool = False,
) -> tuple[Tensor, Tensor]:
    """`ball_query` of `[B, N, 3]` points. Spare slots repeat the first hit, and an empty ball is all 0."""
    if batch_xyz is not None or batch_new_xyz is not None:
        raise ValueError("ball_query: batch vectors are for mode 'partial_dense', got them in mode 'dense'")
    _require_rank(3, xyz, new_xyz)
    idx, dist2 = _query(radius, nsample, xyz, new_xyz, None, None, sort)
    return idx.clamp_min_(0), dist2


def ball_query_partial_dense(
    radius: float,
    nsample: int,
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    sort: bool = False,
) -> tuple[Tensor, Tensor]:
    """`ball_query` of `[N, 3]` points with batch vectors. Spare slots hold -1."""
    if batch_x is None or batch_y is None:
        raise ValueError("ball_query: mode 'partial_dense' needs both batch_x and batch_y")
    _require_rank(2, x, y)
    if (batch_x.shape[0], batch_y.shape[0]) != (x.shape[0], y.shape[0]):
        raise AssertionError(
            f"ball_query: batch_x and batch_y must have {len(x)} and {len(y)} entries, got {len(batch_x)} and"
            f" {len(batch_y)}"
        )
    return _query(radius, nsample, x, y, batch_x, batch_y, sort)


def ball_query(
    radius: float,
    nsample: int,
    x: Tensor,
    y: Tensor,
    mode: str = "dense",
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    sort: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(idx, dist2)` of the first `nsample` points of `x` in each ball of `y`, or the nearest if `sort`.

    With `nsample <= 0`, there are as many slots as the fullest ball needs.
    """
    mode = mode.lower() if isinstance(mode, str) else mode
    dense = Checker("ball_query").choice("mode", mode, ("dense", "partial_dense")) == "dense"
    return (ball_query_dense if dense else ball_query_partial_dense)(
        radius, nsample, x, y, batch_x, batch_y, sort
    )
