"""Sampling and searches on `[N, D]` points with sorted batch vectors. Indices are int64 rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.checks import Checker
from ...ops.batch import Batch
from ...ops.search import SearchInput
from .._common import point_graphs
from .._common.point_graphs import as_points, search_input


def _clouds(
    check: Checker, x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None
) -> SearchInput:
    x, y = as_points(check, "x", x), as_points(check, "y", y)
    # An empty tensor need not have the other's columns.
    if x.shape[1] != y.shape[1] or x.shape[1] == 0:
        x = x if x.shape[0] else x.new_empty(0, max(y.shape[1], 1))
        y = y if y.shape[0] else y.new_empty(0, x.shape[1])
    return search_input(check, x, y, batch_x, batch_y)


def _directed(check: Checker, edges: Tensor, flow: str) -> Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise AssertionError(
            f"{check.op}: flow must be 'source_to_target' or 'target_to_source', got {flow!r}"
        )
    return edges.flip(0) if flow == "source_to_target" else edges


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """Rows of a `ratio` of each cloud, by default half, in picking order. `ptr` overrides `batch`."""
    check = Checker("fps")
    points = as_points(check, "src", src)
    if ptr is None and batch is not None:
        ptr = Batch.from_ids(check, "batch", batch, points.shape[0], batch_size).offsets()
    elif ptr is None:
        ptr = torch.arange(2, device=points.device) * points.shape[0]
    offsets = torch.as_tensor(ptr, device=points.device)
    return point_graphs.fps(check, points, offsets, 0.5 if ratio is None else ratio, random_start)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`[2, E]`: rows of `y`, and of their `k` nearest in `x`. `batch_size` has no effect."""
    # PyG up to 2.7 turns this package off unless the docstring above names `batch_size`.
    check = Checker("knn")
    return point_graphs.knn(check, _clouds(check, x, y, batch_x, batch_y), k, cosine)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`[2, E]`: by default, edges to each point from its `k` nearest others."""
    check = Checker("knn_graph")
    k = check.integer("k", k, 0)
    edges = point_graphs.knn(check, _clouds(check, x, x, batch, batch), k if loop else k + 1, cosine)
    if not loop:
        edges = edges.gather(1, (edges[0] != edges[1]).nonzero().T.expand(2, -1))
    return _directed(check, edges, flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """`[2, E]`: rows of `y`, and the lowest rows of `x` that are strictly within `r` of each."""
    check = Checker("radius")
    clouds = _clouds(check, x, y, batch_x, batch_y)
    return point_graphs.radius(check, clouds, r, max_num_neighbors, ignore_same_index)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`[2, E]`: by default, edges to each point from the others that are strictly within `r`."""
    check = Checker("radius_graph")
    edges = point_graphs.radius(check, _clouds(check, x, x, batch, batch), r, max_num_neighbors, not loop)
    return _directed(check, edges, flow)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each point of `x`, the nearest row of `y` in its cloud."""
    check = Checker("nearest")
    return point_graphs.nearest(check, _clouds(check, x, y, batch_x, batch_y))
