"""Moves values between points and the vertices of a regular grid."""

import math

import torch
from torch import Tensor

from .._core.checks import MAX_ROWS, Checker
from .._core.dtypes import FLOATS, POSITIONS, distance_dtype
from .gather import group_rows
from .interpolate import spread

_MAX_SCALE = 645  # the largest whose (2 * scale)³ vertices can be numbered in int32


def _per_corner(along_axes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits `[..., 3, K]` into its axes, shaped to broadcast to `[..., K, K, K]`."""
    x, y, z = along_axes.unbind(-2)
    return x[..., :, None, None], y[..., None, :, None], z[..., None, None, :]


def trilinear_weights(u: Tensor) -> Tensor:
    """`[..., 8]` weights of the vertices `floor(u) + {0, 1}³`, z fastest. They are always finite."""
    u = torch.where(u.isfinite(), u, 0)
    fraction = u - u.detach().floor()
    x, y, z = _per_corner(torch.stack([1 - fraction, fraction], dim=-1))
    return (x * y * z).flatten(-3)


def _vertices(u: Tensor, reach: int, lowest: int, side: int) -> Tensor:
    """Numbers the `(2 * reach)³` vertices around each of `u`, z fastest, with -1 outside the grid.

    The grid has `side` vertices along each axis, from `lowest`.
    """
    cells = u.detach().floor().nan_to_num(nan=math.inf).clamp(-MAX_ROWS, MAX_ROWS).long() - lowest
    steps = cells[..., None] + torch.arange(1 - reach, 1 + reach, device=u.device)
    # Far enough below zero to keep the number negative, whatever the other axes add.
    x, y, z = _per_corner(steps.masked_fill((steps < 0) | (steps >= side), -(side**3) - 1))
    return ((x * side + y) * side + z).clamp(min=-1).flatten(-3)


def check_scale(check: Checker, scale: int) -> int:
    scale = check.integer("scale", scale, 1)
    if scale > _MAX_SCALE:
        raise check.error(f"scale must be at most {_MAX_SCALE}, got {scale}")
    return scale


def spread_on_grid(u: Tensor, scale: int) -> Tensor:
    """`gridding` of float32 or float64 points that are already scaled, all-zero ones included."""
    idx, ones = _vertices(u, 1, -scale, 2 * scale), u.new_ones(u.shape[0], 1, u.shape[1])
    return spread(ones, idx, trilinear_weights(u), (2 * scale) ** 3).squeeze(1)


def gridding(ptcloud: Tensor, scale: int) -> Tensor:
    """Adds each point's trilinear weights to the eight grid vertices around it.

    The vertices are at `v / scale`, for `v` from `-scale` to `scale - 1` on each axis. Weight that falls
    outside them is discarded. Points at exactly (0, 0, 0) are padding, and add nothing.

    Args:
        ptcloud: `[B, N, 3]` positions, which get a gradient.
        scale: The number of vertices in a unit of length.

    Returns:
        `[B, (2 * scale)³]`, x slowest: float64 for float64 or integer input, otherwise float32.

    Example:
        >>> gridding(torch.tensor([[[-0.25, 0, 0]]]), 1)
        tensor([[0.0000, 0.0000, 0.0000, 0.2500, 0.0000, 0.0000, 0.0000, 0.7500]])
    """
    check = Checker("gridding")
    points = check.tensor("ptcloud", ptcloud, POSITIONS, ("B", "N", 3)).to(distance_dtype(ptcloud))
    scale = check_scale(check, scale)
    return spread_on_grid((points * scale).masked_fill((points == 0).all(-1, keepdim=True), math.nan), scale)


def check_cubes(check: Checker, points: Tensor, cubes: Tensor, reach: int) -> int:
    """Checks the arguments of `cubic_feature_sampling`, and returns `reach` as an int."""
    check.tensor("ptcloud", points, POSITIONS, ("B", "N", 3))
    check.tensor("cubic_features", cubes, FLOATS, (points.shape[0], "C", "m", "m", "m"))
    check.tensor("cubic_features", cubes, FLOATS, (*cubes.shape[:3], cubes.shape[2], cubes.shape[2]))
    reach = check.integer("neighborhood_size", reach, 1)
    check.result_fits("neighborhood_size", *points.shape[:2], (2 * reach) ** 3, cubes.shape[1])
    return reach


def sample_cubes(u: Tensor, cubes: Tensor, reach: int) -> Tensor:
    """`cubic_feature_sampling` at float32 or float64 points that are already in grid units."""
    rows = cubes.flatten(2).mT
    if u.requires_grad:  # an empty sum changes nothing, and gives the points a gradient of zeros
        rows = rows + u[..., :0].sum().to(rows.dtype)
    return group_rows(rows, _vertices(u, reach, 0, cubes.shape[2]), "cubic_feature_sampling")


def cubic_feature_sampling(ptcloud: Tensor, cubic_features: Tensor, neighborhood_size: int = 1) -> Tensor:
    """Collects the features of the grid vertices around each point. A vertex outside the grid gives zeros.

    Args:
        ptcloud: `[B, N, 3]` positions. Vertex `v` of an axis is at `2 * v / m - 1`.
        cubic_features: The grid's features, `[B, C, m, m, m]`, indexed by x, y and z.
        neighborhood_size: How many vertices, `n`, to take on each side of a point, along each axis.

    Returns:
        `[B, N, (2 * n)³, C]`, x slowest, in the features' dtype.

    Example:
        >>> cubes = torch.arange(8.0).view(1, 1, 2, 2, 2)
        >>> cubic_feature_sampling(torch.tensor([[[0.5, -0.5, -0.5]]]), cubes).flatten()
        tensor([4., 5., 6., 7., 0., 0., 0., 0.])
    """
    reach = check_cubes(Checker("cubic_feature_sampling"), ptcloud, cubic_features, neighborhood_size)
    u = (ptcloud.to(distance_dtype(ptcloud)) + 1) * cubic_features.shape[2] / 2
    return sample_cubes(u, cubic_features, reach)
