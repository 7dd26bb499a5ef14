"""Neighbour searches. The derivatives of their distances are in distances.py."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import INDICES, POSITIONS, distance_dtype
from .._core.library import define, dynamic_size
from .._core.torch_internals import is_eager
from .batch import Batch, check_batch


class Neighbours(NamedTuple):
    """What `knn` and `ball_query` return: `K` slots for each of `M` centres."""

    idx: Tensor
    """int64 `[..., M, K]`: each neighbour's index among the points that were searched."""
    dist2: Tensor
    """`[..., M, K]`: the squared distances. A slot with no neighbour holds -1."""

    def edges(self) -> Tensor:
        """Turns the result of a packed search into the edges of a graph, and leaves out the empty slots.

        Returns:
            int64 `[2, E]`. The first row holds each edge's centre, and the second its neighbour.

        Example:
            >>> x = torch.tensor([[0.0], [1], [5]])
            >>> ball_query(1.0, 2, x, x).edges()
            tensor([[0, 0, 1, 1, 2],
                    [0, 1, 0, 1, 2]])
        """
        Checker("Neighbours.edges").tensor("idx", self.idx, INDICES, ("M", "K"))
        centres, slots = (self.idx >= 0).nonzero().unbind(1)
        return torch.stack([centres, self.idx[centres, slots]])


class ThreeNearest(NamedTuple):
    """What `three_nn` returns."""

    dist: Tensor
    """`[..., M, 3]`: the distances, which are not squared. A missing neighbour is at infinity."""
    idx: Tensor
    """int64 `[..., M, 3]`: the neighbours' indices, or -1 for a missing one."""


class NeighbourLists(NamedTuple):
    """What `radius_search` returns: the neighbours of all `M` centres, one list after another."""

    offsets: Tensor
    """int64 `[M + 1]`: the neighbours of centre `i` are `idx[offsets[i] : offsets[i + 1]]`."""
    idx: Tensor
    """int64 `[E]`: each neighbour's row among the points that were searched."""
    dist2: Tensor
    """`[E]`: the squared distances."""


class SearchInput(NamedTuple):
    """A checked support `x` and its centres `y`, with their batch ids, as the search ops take them."""

    x: Tensor
    y: Tensor
    batch_x: Tensor | None
    batch_y: Tensor | None


def _fake_neighbours(y: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    shape = (*y.shape[:-1], slots)
    return y.new_empty(shape, dtype=torch.int64), y.new_empty(shape)


@define("knn(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y, SymInt k, str caller) -> (Tensor, Tensor)")
def knn_op(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, k: int, caller: str
) -> tuple[Tensor, Tensor]:
    return _fake_neighbours(y, k)


@define(
    "ball_query(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y, float radius, SymInt nsample,"
    " bool sort, bool inclusive=True) -> (Tensor, Tensor)"
)
def ball_query_op(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    radius: float,
    nsample: int,
    sort: bool,
    inclusive: bool = True,
) -> tuple[Tensor, Tensor]:
    return _fake_neighbours(y, nsample)


@define(
    "radius_search(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y, float radius,"
    " bool inclusive=True) -> (Tensor, Tensor, Tensor)"
)
def radius_search_op(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    radius: float,
    inclusive: bool = True,
) -> tuple[Tensor, ...]:
    hits = dynamic_size()
    offsets, idx = (y.new_empty(length, dtype=torch.int64) for length in (y.shape[0] + 1, hits))
    return offsets, idx, y.new_empty(hits)


def _batch_ids(check: Checker, name: str, batch: Tensor | Batch | None, points: Tensor) -> Tensor | None:
    checked = check_batch(check, name, batch, points)
    return None if checked is None else checked.ids()


def at_least_3d(points: Tensor) -> Tensor:
    """Zeros leave every distance as it is, and let the fastest kernels serve."""
    return torch.nn.functional.pad(points, (0, 3 - points.shape[-1])) if points.shape[-1] < 3 else points


def check_search(
    check: Checker,
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | Batch | None,
    batch_y: Tensor | Batch | None,
    dims: int | str,
    names: tuple[str, str] = ("x", "y"),
    *,
    detach: bool = True,
) -> SearchInput:
    """Checks a search's positions and batches, and widens the positions.

    It detaches them unless told not to, as the searches of other libraries give no gradient.
    """
    check.tensor(names[0], x, POSITIONS, ("B", "N", dims), ("N", dims))
    check.tensor(names[1], y, POSITIONS, (*x.shape[:-2], "M", x.shape[-1]))
    if x.shape[-1] == 0:
        raise check.error(f"{names[0]} must have at least one coordinate, got shape {list(x.shape)}")
    dtype = distance_dtype(x, y)
    x, y = (at_least_3d((points.detach() if detach else points).to(dtype)) for points in (x, y))
    ids_x = _batch_ids(check, f"batch_{names[0]}", batch_x, x)
    ids_y = _batch_ids(check, f"batch_{names[1]}", batch_y, y)
    return SearchInput(x, y, ids_x, ids_y)


def nearest(check: Checker, clouds: SearchInput, k: int) -> Neighbours:
    """kNN of checked clouds."""
    return Neighbours(*knn_op(*clouds, check.integer("k", k, 1), check.op))


def knn(
    x: Tensor, y: Tensor, k: int, *, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Neighbours:
    """Finds the exact `k` nearest points of `x` to each point of `y`, nearest first, in any dimension.

    Args:
        x: The points to search, dense `[B, N, D]` or packed `[N, D]`.
        y: The centres, whose neighbours are wanted: `[B, M, D]` or `[M, D]`.
        k: The number of neighbours for each centre. Where a cloud has fewer, -1 pads both results.
        batch_x, batch_y: The ascending cloud ids of packed points, `[N]` and `[M]`. Give both or neither.

    Returns:
        `Neighbours(idx, dist2)`, each `[..., M, k]`. The distances have gradients for `x` and `y`.

    Example:
        >>> knn(torch.tensor([[0.0], [4], [5]]), torch.tensor([[3.0]]), 2)
        Neighbours(idx=tensor([[1, 2]]), dist2=tensor([[1., 4.]]))
    """
    check = Checker("knn")
    return nearest(check, check_search(check, x, y, batch_x, batch_y, "D", detach=False), k)


def _roots(dist2: Tensor) -> Tensor:
    """-1 gives infinity. There, and at 0, the derivative is 0."""
    if is_eager() and not dist2.requires_grad:
        return dist2.sqrt_().nan_to_num_(nan=math.inf, posinf=math.inf)  # the root of -1 is NaN
    flat = dist2 <= 0
    return dist2.masked_fill(flat, 1).sqrt().masked_fill(flat, 0).masked_fill(dist2 < 0, math.inf)


def three_nn(
    unknown: Tensor, known: Tensor, *, batch_unknown: Tensor | None = None, batch_known: Tensor | None = None
) -> ThreeNearest:
    """Finds the three nearest `known` points to each `unknown` one.

    The arguments and the results are in the order of PointNet++'s original op, which is the reverse of
    `knn`'s.

    Args:
        unknown: The centres, whose neighbours are wanted: dense `[B, M, 3]` or packed `[M, 3]`.
        known: The points to search, `[B, N, 3]` or `[N, 3]`.
        batch_unknown, batch_known: The ascending cloud ids of packed points. Give both or neither.

    Returns:
        `ThreeNearest(dist, idx)`, each `[..., M, 3]`. The distances are not squared, and have gradients.

    Example:
        >>> three_nn(torch.zeros(1, 3), torch.tensor([[3.0, 4, 0], [1, 0, 0]]))
        ThreeNearest(dist=tensor([[1., 5., inf]]), idx=tensor([[ 1,  0, -1]]))
    """
    check = Checker("three_nn")
    names = "known", "unknown"
    clouds = check_search(check, known, unknown, batch_known, batch_unknown, 3, names, detach=False)
    idx, dist2 = nearest(check, clouds, 3)
    return ThreeNearest(_roots(dist2), idx)


def ball_query(
    radius: float,
    nsample: int,
    x: Tensor,
    y: Tensor,
    mode: str | None = None,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    sort: bool = False,
    *,
    inclusive: bool = True,
) -> Neighbours:
    """Finds up to `nsample` points of `x` within `radius` of each point of `y`, in any dimension.

    A ball that holds fewer than `nsample` points leaves slots to spare. For dense input those repeat the
    ball's first point, and for packed input they hold -1. An empty ball is all -1 in both layouts.

    Args:
        radius: The ball's radius.
        nsample: The most neighbours to keep for each centre.
        x: The points to search, dense `[B, N, D]` or packed `[N, D]`.
        y: The centres, `[B, M, D]` or `[M, D]`.
        mode: `"dense"`, or `"partial_dense"` for packed input, as in torch-points-kernels. It is only
            checked against the shape of `x`, so you can leave it out.
        batch_x, batch_y: The ascending cloud ids of packed points, `[N]` and `[M]`. Give both or neither.
        sort: If true, a ball keeps its nearest points, nearest first. Otherwise it keeps those with the
            lowest indices, in ascending order.
        inclusive: Whether a point at exactly `radius` counts. False means `dist2 < radius * radius`.

    Returns:
        `Neighbours(idx, dist2)`, each `[..., M, nsample]`. The distances have gradients for `x` and `y`.

    Example:
        >>> x = torch.tensor([[2.0, 0, 0], [5, 0, 0], [1, 0, 0]])
        >>> ball_query(2.0, 3, x, torch.zeros(1, 3))
        Neighbours(idx=tensor([[ 0,  2, -1]]), dist2=tensor([[ 4.,  1., -1.]]))
    """
    check = Checker("ball_query")
    clouds = check_search(check, x, y, batch_x, batch_y, "D", detach=False)
    if mode is not None:
        mode = check.choice(
            "mode", mode.lower() if isinstance(mode, str) else mode, ("dense", "partial_dense")
        )
        if (mode == "dense") != (x.dim() == 3):
            expected = "[B, N, D]" if mode == "dense" else "[N, D]"
            raise check.error(f"mode {mode!r} needs x of shape {expected}, got {list(x.shape)}")
    radius, nsample = check.radius("radius", radius), check.integer("nsample", nsample, 1)
    return Neighbours(*ball_query_op(*clouds, radius, nsample, bool(sort), bool(inclusive)))


def radius_search(
    x: Tensor,
    y: Tensor,
    radius: float,
    *,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    inclusive: bool = True,
) -> NeighbourLists:
    """Finds every point of `x` within `radius` of each point of `y`, in any dimension.

    It takes packed input only, and lists each centre's neighbours by ascending index.

    Args:
        x: The points to search, `[N, D]`.
        y: The centres, `[M, D]`.
        radius: The ball's radius.
        batch_x, batch_y: The points' ascending cloud ids, `[N]` and `[M]`. Give both or neither.
        inclusive: Whether a point at exactly `radius` counts. False means `dist2 < radius * radius`.

    Returns:
        `NeighbourLists(offsets, idx, dist2)`, of shapes `[M + 1]`, `[E]` and `[E]` for `E` pairs in all.
        The distances have gradients for `x` and `y`.

    Example:
        >>> x = torch.tensor([[0.0, 0, 0], [5, 0, 0], [2, 0, 0]])
        >>> radius_search(x, x[:2], 2.0)
        NeighbourLists(offsets=tensor([0, 2, 3]), idx=tensor([0, 2, 1]), dist2=tensor([0., 4., 0.]))
    """
    check = Checker("radius_search")
    check.tensor("x", x, POSITIONS, ("N", "D"))
    clouds = check_search(check, x, y, batch_x, batch_y, "D", detach=False)
    return NeighbourLists(*radius_search_op(*clouds, check.radius("radius", radius), bool(inclusive)))
