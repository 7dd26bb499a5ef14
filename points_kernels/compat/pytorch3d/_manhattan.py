"""Nearest neighbours by L1 distance, found among the nearest by L2.

No L1 distance is below the L2 one. So once a query's k-th best candidate is nearer by L1 than its last
candidate is by L2, no other point can do better. Queries that fall short try again with more candidates.
"""

import math

import torch
from torch import Tensor

from ...ops.gather import gather
from ...ops.search import Neighbours, knn
from .._common.runs import distinct_points, places_in_runs

_VALUES_AT_ONCE = 2**22  # bounds the candidates' coordinates in memory, however many a query needs
_ROUNDING = 1e-4  # more than either distance can be off by
_MANY_CANDIDATES_PER_SLOT = 32  # a query that needs more is likely to be wading through padding


def _best_candidates(
    x: Tensor, y: Tensor, ids_x: Tensor, ids_y: Tensor, k: int, candidates: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of `x`, their L1 distances, and which queries those settle."""
    found = knn(x, y, candidates, batch_x=ids_x, batch_y=ids_y)
    rows = found.idx.sort(1).values  # so that ties go to the lowest
    dist = (gather(x, rows, "knn_points") - y[:, None]).abs_().sum(2).masked_fill_(rows < 0, math.inf)
    dist, order = (part[:, :k] for part in dist.sort(dim=1, stable=True))
    settled = (found.idx[:, -1] < 0) | (dist[:, -1] <= found.dist2[:, -1].sqrt() * (1 - _ROUNDING))
    return rows.gather(1, order), dist, settled


def _without_spare_copies(x: Tensor, ids: Tensor, k: int) -> Tensor:
    """Only the first `k` points at one position can be picked. The rest become NaN, and are never found."""
    positions, rows = distinct_points(x, ids)[1].sort(stable=True)
    return x.index_fill(0, rows[places_in_runs(positions) >= k], math.nan)


def nearest_by_l1(x: Tensor, y: Tensor, k: int) -> Neighbours:
    """As the native `knn` of dense clouds, with L1 distances in place of the squared ones."""
    clouds, width, dims = x.shape
    shape = (*y.shape[:2], k)
    ids_x, ids_y = (torch.arange(clouds, device=x.device).repeat_interleave(p.shape[1]) for p in (x, y))
    x, y = x.flatten(0, 1), y.flatten(0, 1)
    rows, dist = ids_y.new_empty(len(y), k), y.new_empty(len(y), k)

    pending, candidates = torch.arange(len(y), device=y.device), 2 * k + 2
    while len(pending):
        if candidates > _MANY_CANDIDATES_PER_SLOT * k:
            x = _without_spare_copies(x, ids_x, k)
        unsettled = []
        for part in pending.split(max(1, _VALUES_AT_ONCE // (candidates * dims))):
            rows[part], dist[part], settled = _best_candidates(x, y[part], ids_x, ids_y[part], k, candidates)
            unsettled.append(part[~settled])
        pending, candidates = torch.cat(unsettled), min(4 * candidates, width + 1)

    missing = (rows < 0).view(shape)
    idx = (rows - width * ids_y[:, None]).view(shape)
    # Copies, since autograd forbids editing a view that the original's Function returns.
    return Neighbours(idx.masked_fill(missing, -1), dist.view(shape).masked_fill(missing, -1))
