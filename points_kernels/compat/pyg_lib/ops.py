"""The point ops. A `ptr` holds the row at which each cloud starts, then the end; None means one cloud.

No other op's name may exist here, since PyG turns on each feature whose name it finds.
"""

from typing import NoReturn

from torch import Tensor

from ..._core.checks import Checker
from ...ops.batch import Batch
from ...ops.search import SearchInput
from .._common import point_graphs
from .._common.point_graphs import as_points, grid_cluster, search_input

__all__ = ["fps", "grid_cluster", "knn", "nearest", "radius"]


def _clouds(check: Checker, x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> SearchInput:
    x, y = as_points(check, "x", x), as_points(check, "y", y)
    if ptr_x is None:  # the original's CPU kernels then ignore ptr_y
        return search_input(check, x, y, None, None)
    batch_x = Batch.from_offsets(check, "ptr_x", ptr_x, x.shape[0])
    batch_y = None if ptr_y is None else Batch.from_offsets(check, "ptr_y", ptr_y, y.shape[0])
    return search_input(check, x, y, batch_x, batch_y)


def fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    """The rows of a `ratio` of each cloud, in the order of picking."""
    check = Checker("fps")
    return point_graphs.fps(check, as_points(check, "src", src), ptr, ratio, random_start)


def knn(
    x: Tensor,
    y: Tensor,
    k: int = 1,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    """`[2, E]`: rows of `y`, and of their `k` nearest in `x`."""
    check = Checker("knn")
    return point_graphs.knn(check, _clouds(check, x, y, ptr_x, ptr_y), k, cosine)


def radius(
    x: Tensor,
    y: Tensor,
    r: float = 1.0,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    """`[2, E]`: rows of `y`, and the lowest rows of `x` that are strictly within `r` of each."""
    check = Checker("radius")
    clouds = _clouds(check, x, y, ptr_x, ptr_y)
    return point_graphs.radius(check, clouds, r, max_num_neighbors, ignore_same_index)


def nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None) -> Tensor:
    """For each point of `x`, the nearest row of `y` in its cloud."""
    check = Checker("nearest")
    return point_graphs.nearest(check, _clouds(check, x, y, ptr_x, ptr_y))


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"pyg_lib.ops.{name} is left out of points_kernels' layer: it has only {', '.join(__all__)}"
    )
