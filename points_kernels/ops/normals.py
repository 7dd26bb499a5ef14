"""Surface normals."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import POSITIONS, distance_dtype
from .._core.library import define, derivative_of
from .batch import packed_rows
from .gather import gather, take_rows
from .interpolate import spread_slots
from .search import SearchInput, nearest

# Of a spread scaled to a trace of 1. Below this, rounding alone chooses the normal, which gets no gradient.
_LEAST_DETERMINANT = 1e-14


@define("fit_normals(Tensor xyz, Tensor idx) -> Tensor")
def _fit_normals(xyz: Tensor, idx: Tensor) -> Tensor:
    return xyz.new_empty(idx.shape[0], 3)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _deviations(xyz: Tensor, idx: Tensor) -> Tensor:
    """float64 `[M, K, 3]`: each neighbour less their mean, or zeros in a spare slot."""
    points, used = gather(xyz, idx, "estimate_normals").double(), idx[:, :, None] >= 0
    mean = points.sum(1, keepdim=True) / used.sum(1, keepdim=True).clamp(min=1)
    return torch.where(used, points - mean, 0)


def _turn(deviations: Tensor, normal: Tensor, push: Tensor) -> Tensor:
    """How a `[M, 1, 3]` normal changes, if its product with the points' spread changes by `push`.

    The normal is the eigenvector of the spread `S` with the least eigenvalue `e`, so this is `-push` times
    the inverse of `S - e` within the plane. It inverts by cofactors, as torch's solvers wait for the GPU.
    """
    spread = deviations.mT @ deviations
    trace = deviations.square().sum((1, 2), keepdim=True)
    trace = torch.where(trace > 0, trace, 1)
    least = _dot(deviations, normal).square().sum(1, keepdim=True)
    identity = torch.eye(3, dtype=spread.dtype, device=spread.device)
    matrix = (spread - least * identity) / trace + normal.mT * normal  # the last term makes it invertible
    cofactors = torch.linalg.cross(matrix.roll(-1, 1), matrix.roll(-2, 1))
    determinant = _dot(cofactors[:, :1], matrix[:, :1])
    defined = determinant > _LEAST_DETERMINANT
    inverse = torch.where(defined, cofactors / (torch.where(defined, determinant, 1) * trace), 0)
    in_plane = push - normal * _dot(push, normal)
    return -(inverse * in_plane.reshape(push.shape[0], 3, 1)).sum(1, keepdim=True)


@derivative_of(_fit_normals, in_backward=False)
class FitNormals(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        xyz, idx, normal = ctx.saved_tensors
        deviations, normal = _deviations(xyz, idx), normal[:, None].double()
        turn = _turn(deviations, normal, grad[:, None].double())
        pulls = turn * _dot(deviations, normal) + normal * _dot(deviations, turn)
        return spread_slots(pulls.to(xyz.dtype), idx, xyz.shape[0]), None

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        xyz, idx = inputs
        deviations, moves = _deviations(xyz, idx), _deviations(tangents[0], idx)
        normal = _fit_normals(xyz, idx)[:, None].double()
        push = (moves * _dot(deviations, normal) + deviations * _dot(moves, normal)).sum(1, keepdim=True)
        return _turn(deviations, normal, push)[:, 0].to(xyz.dtype)


def _viewpoints(check: Checker, viewpoint: object, xyz: Tensor, batch: Tensor | None) -> Tensor:
    """In float64, and in a shape that broadcasts to that of `xyz`."""
    if not isinstance(viewpoint, Tensor):
        values = check.reals("viewpoint", check.sequence("viewpoint", viewpoint, 3))
        return torch.stack([xyz.new_full((), value, dtype=torch.float64) for value in values])
    clouds = xyz.shape[0] if xyz.dim() == 3 else 1 if batch is None else "B"
    views = check.tensor("viewpoint", viewpoint, POSITIONS, (3,), (clouds, 3)).detach().double()
    check.contents(views.isfinite(), "viewpoint must be finite", views.tolist)
    if views.dim() == 2 and batch is not None:
        rule = "viewpoint must have a row for each id in batch"
        check.contents(batch < views.shape[0], rule, lambda: f"{len(views)} for id {int(batch.max())}")
        return take_rows(views, batch, check.op)
    return views.unsqueeze(-2)


def estimate_normals(
    xyz: Tensor,
    k: int = 16,
    *,
    batch: Tensor | None = None,
    viewpoint: Tensor | Sequence[float] | None = None,
) -> Tensor:
    """Fits a plane to each point's `k` nearest points, itself included, and returns its unit normal.

    Where there is no plane the normal is zero: at a point that is not finite, and where the neighbours are
    fewer than three or lie on a line. Elsewhere it has a gradient for the points of its plane.

    Args:
        xyz: Dense `[B, N, 3]` or packed `[N, 3]` positions.
        k: The number of points to fit each plane to, at least 3.
        batch: The ascending cloud ids `[N]` of packed points.
        viewpoint: Where the normals face: one position, or a tensor `[B, 3]` with one for each cloud.
            Without it, each normal's largest component is positive.

    Returns:
        Normals, shaped like `xyz`. They are float64 if `xyz` is float64 or integer, and otherwise float32.

    Example:
        >>> floor = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]])
        >>> estimate_normals(floor, viewpoint=(0, 0, 2))[0]
        tensor([0., 0., 1.])
    """
    check = Checker("estimate_normals")
    xyz = check.tensor("xyz", xyz, POSITIONS, ("B", "N", 3), ("N", 3)).to(distance_dtype(xyz))
    batch, k = check.batch("batch", batch, xyz), check.integer("k", k, 3)
    idx = nearest(check, SearchInput(xyz, xyz, batch, batch), k).idx
    normals = _fit_normals(xyz.flatten(0, -2), packed_rows(idx, xyz, check.op)).view(xyz.shape)
    if viewpoint is None:
        return normals
    x, y, z = ((_viewpoints(check, viewpoint, xyz, batch) - xyz) * normals).unbind(-1)
    return torch.where((x + y + z < 0).unsqueeze(-1), -normals, normals)
