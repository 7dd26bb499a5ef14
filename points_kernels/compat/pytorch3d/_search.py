"""Searches of padded `[B, P, D]` clouds. The queries, `p1`, come first, and indices count within a cloud."""

import math

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, POSITIONS, widen_positions
from ...ops import search
from ...ops.gather import group_rows
from ...ops.scatter import scatter
from .._common.shortcuts import surely
from ._lengths import below, check_lengths, without_padding
from ._manhattan import nearest_by_l1


def _check_clouds(check: Checker, p1: Tensor, p2: Tensor, lengths1: Tensor, lengths2: Tensor) -> None:
    clouds, _, dims = check.tensor("p1", p1, POSITIONS, ("B", "P1", "D")).shape
    check.tensor("p2", p2, POSITIONS, (clouds, "P2", dims))
    check_lengths(check, "lengths1", lengths1, p1)
    check_lengths(check, "lengths2", lengths2, p2)


def _check_norm(check: Checker, norm: int) -> None:
    if norm not in (1, 2):
        raise check.error(f"norm must be 1 or 2, got {norm!r}")


def _support_and_queries(
    check: Checker, p1: Tensor, p2: Tensor, lengths1: Tensor, lengths2: Tensor
) -> tuple[Tensor, Tensor]:
    _check_clouds(check, p1, p2, lengths1, lengths2)
    p1, p2 = widen_positions(p1, p2)
    return without_padding(p2, lengths2), without_padding(p1, lengths1)


def knn_points_idx(
    p1: Tensor, p2: Tensor, lengths1: Tensor, lengths2: Tensor, norm: int, K: int, version: int
) -> tuple[Tensor, Tensor]:
    """`(idx, dists)`, each `[B, P1, K]`, nearest first and padded with zeros. L2 distances are squared."""
    check = Checker("knn_points")
    _check_norm(check, norm)
    x, y = _support_and_queries(check, p1, p2, lengths1, lengths2)
    idx, dists = (search.knn if norm == 2 else nearest_by_l1)(x, y, check.integer("K", K, 1))
    # A slot that should be full is empty only if points are not finite, and a loss must then be NaN.
    full_slots = lengths2.clamp(max=K)
    last_slots = (full_slots - 1).clamp(min=0)[:, None, None].expand(-1, y.shape[1], 1)
    spoilt = (idx.gather(2, last_slots)[..., 0] < 0) & below(lengths1, y.shape[1])
    if not surely(spoilt, lambda spoilt: ~spoilt.any()):
        dists.masked_fill_(spoilt[..., None] & below(full_slots, K)[:, None] & (idx < 0), math.nan)
    return idx.clamp_min_(0), dists.clamp_min_(0)


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor,
    lengths2: Tensor,
    K: int,
    radius: float,
    skip_points_outside_cube: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(idx, dists)` of the first `K` points strictly inside each ball, padded with -1 and 0."""
    check = Checker("ball_query")
    x, y = _support_and_queries(check, p1, p2, lengths1, lengths2)
    idx, dists = search.ball_query(radius, check.integer("K", K, 1), x, y, inclusive=False)
    return idx.masked_fill_(dists < 0, -1), dists.clamp_min_(0)


def knn_points_backward(
    p1: Tensor, p2: Tensor, lengths1: Tensor, lengths2: Tensor, idx: Tensor, norm: int, grad_dists: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `p1` and `p2`, from those of either search's distances."""
    check = Checker("knn_points_backward")
    _check_norm(check, norm)
    _check_clouds(check, p1, p2, lengths1, lengths2)
    clouds, width, _ = p2.shape
    idx = check.indices("idx", idx, (*p1.shape[:2], "K"))
    check.tensor("grad_dists", grad_dists, FLOATS, idx.shape)
    check.contents(idx < max(width, 1), f"idx must be below {width}", lambda: int(idx.max()))
    real = (idx >= 0) & below(lengths1, p1.shape[1])[..., None] & below(lengths2, idx.shape[2])[:, None]

    p1, p2 = widen_positions(p1, p2)
    differences = p1[:, :, None] - group_rows(p2, idx.masked_fill(~real, -1), check.op)
    # The original takes the slope of |0| to be -1.
    slopes = 2 * differences if norm == 2 else torch.where(differences > 0, 1.0, -1.0).to(p1.dtype)
    pulls = torch.where(real[..., None], slopes * grad_dists[..., None], 0)
    first_rows = width * torch.arange(clouds, device=idx.device)[:, None, None]
    rows = torch.where(real, idx + first_rows, -1).flatten()
    return pulls.sum(2), -scatter(pulls.flatten(0, 2), rows, clouds * width, "sum").view(p2.shape)
