"""Surface normals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import POSITIONS, widen_positions
from .._core.library import define
from .batch import packed_rows
from .gather import take_rows
from .search import SearchInput, nearest


@define("fit_normals(Tensor xyz, Tensor idx) -> Tensor")
def _fit_normals(xyz: Tensor, idx: Tensor) -> Tensor:
    return xyz.new_empty(idx.shape[0], 3)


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
    fewer than three or lie on a line. Normals are constants, with no gradient.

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
    [xyz] = widen_positions(check.tensor("xyz", xyz, POSITIONS, ("B", "N", 3), ("N", 3)))
    batch, k = check.batch("batch", batch, xyz), check.integer("k", k, 3)
    idx = nearest(check, SearchInput(xyz, xyz, batch, batch), k).idx
    normals = _fit_normals(xyz.flatten(0, -2), packed_rows(idx, xyz, check.op)).view(xyz.shape)
    if viewpoint is None:
        return normals
    x, y, z = ((_viewpoints(check, viewpoint, xyz, batch) - xyz) * normals).unbind(-1)
    return torch.where((x + y + z < 0).unsqueeze(-1), -normals, normals)
