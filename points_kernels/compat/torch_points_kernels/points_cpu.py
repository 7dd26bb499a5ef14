"""What data loaders call directly.

Unless sorted, a ball over its cap keeps a random subset, drawn from torch's generator.
"""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, POSITIONS, acc_dtype
from ...ops.interpolate import spread
from ...ops.sampling import furthest_point_sample
from .._common.neighbours import Hits, find_hits
from .knn import knn
from .torchpoints import three_interpolate

__all__ = [
    "ball_query",
    "batch_ball_query",
    "dense_ball_query",
    "dense_knn",
    "fps",
    "knn_interpolate",
    "knn_interpolate_grad",
]


def _capped(hits: Hits, max_num: int, sort: bool) -> Hits:
    if sort:
        return hits.first(max_num if max_num > 0 else hits.width(), hits.dist2)
    if max_num <= 0 or hits.width() <= max_num:
        return hits
    overflows = (hits.counts > max_num)[hits.balls()]
    return hits.first(max_num, torch.rand_like(hits.dist2) * overflows)


def _search(
    x: Tensor,
    y: Tensor,
    radius: float,
    max_num: int,
    sort: bool,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
) -> Hits:
    return find_hits(x, y, radius, batch_x, batch_y, max_num, lambda hits: _capped(hits, max_num, sort))


def _wants_edges(op: str, mode: int, modes: tuple[int, ...] = (0, 1)) -> bool:
    if mode not in modes:
        raise ValueError(f"{op}: mode must be {' or '.join(map(str, modes))}, got {mode!r}")
    return mode == 1


def _table(hits: Hits, max_num: int) -> tuple[Tensor, Tensor]:
    return hits.table(max_num if max_num > 0 else hits.width())


def _dense_table(hits: Hits, max_num: int) -> tuple[Tensor, Tensor]:
    idx, dist2 = _table(hits, max_num)
    return idx.where(idx >= 0, idx[:, :1].clamp(min=0)), dist2


def _edges(hits: Hits) -> tuple[Tensor, Tensor]:
    return torch.stack([hits.idx, hits.balls()], dim=1), hits.dist2[:, None]


def ball_query(
    support: Tensor, querry: Tensor, radius: float, max_num: int = -1, mode: int = 0, sorted: bool = False
) -> tuple[Tensor, Tensor]:
    """Searches one `[N, 3]` cloud.

    Mode 0 gives `[M, W]` indices and squared distances, padded as dense mode is. Mode 1 gives `[E, 2]` rows
    of (support, query) and `[E, 1]` squared distances; an empty ball has the one row (0, query), at -1.
    """
    Checker("ball_query").tensor("support", support, POSITIONS, ("N", 3))
    hits = _search(support, querry, radius, max_num, sorted)
    if not _wants_edges("ball_query", mode):
        return _dense_table(hits, max_num)
    rows = hits.counts.clamp(min=1)
    real = (hits.counts > 0).repeat_interleave(rows)
    idx = hits.idx.new_zeros(real.shape).masked_scatter_(real, hits.idx)
    return _edges(Hits(rows, idx, hits.dist2.new_full(real.shape, -1).masked_scatter_(real, hits.dist2)))


def batch_ball_query(
    support: Tensor,
    querry: Tensor,
    support_batch: Tensor,
    query_batch: Tensor,
    radius: float,
    max_num: int = -1,
    mode: int = 0,
    sorted: bool = False,
) -> tuple[Tensor, Tensor]:
    """`ball_query` of packed clouds. Mode 0 pads with -1, and in mode 1 an empty ball has no row."""
    Checker("batch_ball_query").tensor("support", support, POSITIONS, ("N", 3))
    hits = _search(support, querry, radius, max_num, sorted, support_batch, query_batch)
    return _edges(hits) if _wants_edges("batch_ball_query", mode) else _table(hits, max_num)


def dense_ball_query(
    queries: Tensor, support: Tensor, radius: float, max_num: int = -1, mode: int = 0, sorted: bool = False
) -> tuple[Tensor, Tensor]:
    """`ball_query` in mode 0 of `[B, N, 3]` clouds. The queries come first."""
    Checker("dense_ball_query").tensor("support", support, POSITIONS, ("B", "N", 3))
    _wants_edges("dense_ball_query", mode, (0,))
    idx, dist2 = _dense_table(_search(support, queries, radius, max_num, sorted), max_num)
    return idx.unflatten(0, queries.shape[:2]), dist2.unflatten(0, queries.shape[:2])


def dense_knn(support: Tensor, querry: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return knn(support, querry, k)


def fps(points: Tensor, num_samples: int, random: bool) -> Tensor:
    return furthest_point_sample(points, num_samples, start="random" if random else 0)


def knn_interpolate(features: Tensor, idx: Tensor, weights: Tensor) -> Tensor:
    return three_interpolate(features, idx, weights)


def knn_interpolate_grad(grad_out: Tensor, idx: Tensor, weights: Tensor, m: int) -> Tensor:
    """The `[B, C, m]` gradient of `knn_interpolate`'s features."""
    check = Checker("knn_interpolate_grad")
    clouds, _, queries = check.tensor("grad_out", grad_out, FLOATS, ("B", "C", "n")).shape
    idx = check.indices("idx", idx, (clouds, queries, "k"))
    weights = check.tensor("weights", weights, FLOATS, idx.shape).to(acc_dtype(grad_out.dtype))
    return spread(grad_out, idx, weights, check.integer("m", m, 0))
