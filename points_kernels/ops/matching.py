"""The earth mover's distance: an auction between two clouds, then differentiable distances to the matches."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import POSITIONS, distance_dtype
from .._core.library import define
from .batch import packed_rows
from .curves import curve_codes
from .distances import neighbour_dist2

LEAST_TOLERANCE = 1e-6
_LAST_CELL = 2**24 - 1  # along an axis of the auction's grid
_ROUNDING = 10  # the most cells by which the grid and float32 can make a matching seem better than another


class Matching(NamedTuple):
    """What `earth_movers_distance` returns."""

    dist: Tensor
    """`[..., N]`: the distance from each point of the first cloud to its match, which is not squared."""
    idx: Tensor
    """int64 `[..., N]`: each of those points' match in the second cloud. No index appears twice."""


@define("match_cells(Tensor bidders, Tensor objects, int slack) -> Tensor")
def _match_cells(bidders: Tensor, objects: Tensor, slack: int) -> Tensor:
    """Matches int32 `[B, N, 3]` cells, at a mean distance that is within `slack` cells of the least."""
    return bidders.new_empty(bidders.shape[:2], dtype=torch.int64)


def _match(pairs: Tensor, tolerance: float) -> Tensor:
    """The `[B, N]` matches of float64 `[B, 2, N, 3]` pairs of clouds."""
    pairs = pairs - pairs.amin((1, 2), keepdim=True)
    longest_side = pairs.amax((1, 2, 3), keepdim=True)  # of their bounding box, so at most their diameter
    cells = (pairs / longest_side * _LAST_CELL).nan_to_num(0).round().int()
    codes = curve_codes(cells.flatten(0, 2) >> 3, "hilbert", bits=21)
    order = codes.view(cells.shape[:3]).argsort(stable=True)
    cells = cells.gather(2, order[..., None].expand_as(cells))
    match = _match_cells(cells[:, 0], cells[:, 1], int(min(tolerance, 1) * _LAST_CELL) - _ROUNDING)
    return match.scatter(1, order[:, 0], order[:, 1].gather(1, match))


def earth_movers_distance(xyz1: Tensor, xyz2: Tensor, *, tolerance: float = 1e-3) -> Matching:
    """Matches two clouds of equal size one to one, so that the mean distance is close to the least possible.

    That mean, `dist.mean(-1)`, is the earth mover's distance. If a pair of clouds has a non-finite point,
    all its distances are NaN. Memory is linear in `N`, which may be up to 65,536, but time grows with `N²`.

    Args:
        xyz1: Positions `[B, N, 3]`, or one cloud `[N, 3]`.
        xyz2: The positions to match them with, of the same shape.
        tolerance: How far the mean may be above the least possible, as a share of the diameter of the two
            clouds together. It is at least 1e-6.

    Returns:
        `Matching(dist, idx)`, each `[..., N]`. The distances have gradients for both clouds. They are
        float64 if either input is float64 or integer, and otherwise float32.

    Example:
        >>> xyz1, xyz2 = torch.tensor([[[0.0, 0, 0], [0, 9, 0]], [[3, 9, 4], [0, 1, 0]]])
        >>> earth_movers_distance(xyz1, xyz2)
        Matching(dist=tensor([1., 5.]), idx=tensor([1, 0]))
    """
    check = Checker("earth_movers_distance")
    check.tensor("xyz1", xyz1, POSITIONS, ("B", "N", 3), ("N", 3))
    check.tensor("xyz2", xyz2, POSITIONS, (*xyz1.shape[:-2], "N", 3))
    points = xyz1.shape[-2]
    if xyz2.shape[-2] != points:
        raise check.error(f"xyz1 and xyz2 must have equally many points, got {points} and {xyz2.shape[-2]}")
    tolerance = check.real("tolerance", tolerance)
    if not tolerance >= LEAST_TOLERANCE:
        raise check.error(f"tolerance must be at least {LEAST_TOLERANCE}, got {tolerance}")

    dtype = distance_dtype(xyz1, xyz2)
    a, b = (xyz.to(dtype) if xyz.dim() == 3 else xyz.to(dtype)[None] for xyz in (xyz1, xyz2))
    pairs = torch.stack([a.detach(), b.detach()], 1).double()
    idx = _match(pairs, tolerance) if points else pairs.new_empty(a.shape[:2], dtype=torch.int64)
    rows = packed_rows(idx[..., None], b, check.op)
    dist2 = neighbour_dist2(b.flatten(0, 1), a.flatten(0, 1), rows).view(idx.shape)
    touching = dist2 == 0  # where the root has no derivative
    dist = dist2.masked_fill(touching, 1).sqrt().masked_fill(touching, 0)
    dist = dist * torch.where(pairs.isfinite().flatten(1).all(1, keepdim=True), 1, math.nan).to(dtype)
    return Matching(dist.view(xyz1.shape[:-1]), idx.view(xyz1.shape[:-1]))
