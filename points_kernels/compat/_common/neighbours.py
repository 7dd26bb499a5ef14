"""Ball queries that list every point in a ball, for callers that need all of them or a random subset."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops.search import radius_search
from .runs import places_in_runs

_MIN_HITS_AT_ONCE = 2**19  # each part builds a new tree, so it should not be smaller than this
_SAMPLED_BALLS = 64  # the fullest of about this many balls decides how many queries a part takes


class Hits(NamedTuple):
    """The number of hits in each ball, and the hits of all balls in one flat list, ball after ball."""

    counts: Tensor
    idx: Tensor
    dist2: Tensor

    def width(self) -> int:
        """The size of the fullest ball, but at least 1."""
        return max(int(self.counts.max()), 1) if len(self.counts) else 1

    def balls(self) -> Tensor:
        """The ball that each hit belongs to."""
        return torch.repeat_interleave(self.counts)

    def first(self, limit: int, keys: Tensor) -> "Hits":
        """Up to `limit` hits of each ball, by ascending key. It is quickest if keys spread evenly up to 1."""
        # Sorting is the main cost. Of evenly spread keys, about `2 * limit` in each ball are below this
        # bound, so only those are sorted. A ball with fewer than `limit` below it has all its hits sorted.
        balls = self.balls()
        likely = keys <= (2 * limit / self.counts)[balls]
        short = balls[likely].bincount(minlength=len(self.counts)) < limit
        [candidates] = (likely | short[balls]).nonzero(as_tuple=True)
        order = candidates[keys[candidates].argsort(stable=True)]
        balls, places = balls[order].sort(stable=True)
        kept = order[places][places_in_runs(balls) < limit]
        return Hits(self.counts.clamp(max=limit), self.idx[kept], self.dist2[kept])

    def table(self, width: int) -> tuple[Tensor, Tensor]:
        """`[balls, width]`, padded with -1."""
        filled = torch.arange(width, device=self.counts.device) < self.counts[:, None]
        idx, dist2 = (hits.new_full(filled.shape, -1).masked_scatter_(filled, hits) for hits in self[1:])
        return idx, dist2


def find_hits(
    x: Tensor,
    y: Tensor,
    radius: float,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    limit: int = 0,
    thin: Callable[[Hits], Hits] = lambda hits: hits,
) -> Hits:
    """The points of `x` within `radius` of each point of `y`. In dense clouds, indices count within a cloud.

    If `thin` leaves each ball no more than `limit` hits, the queries go in parts, and memory stays in
    proportion to the result.
    """
    check = Checker("ball_query")
    dense = check.tensor("support", x, POSITIONS, ("B", "N", 3), ("N", 3)).dim() == 3
    check.tensor("queries", y, POSITIONS, (*x.shape[:-2], "M", 3))
    if dense:
        batch_x, batch_y = (
            torch.arange(len(x), device=x.device).repeat_interleave(p.shape[1]) for p in (x, y)
        )
    support, queries = x.flatten(0, -2), y.flatten(0, -2)

    def search(rows: slice) -> Hits:
        ids = None if batch_y is None else batch_y[rows]
        offsets, idx, dist2 = radius_search(support, queries[rows], radius, batch_x=batch_x, batch_y=ids)
        return Hits(offsets.diff(), idx % x.shape[1] if dense else idx, dist2.float())

    if limit <= 0 or len(support) * len(queries) <= _MIN_HITS_AT_ONCE:
        return thin(search(slice(None)))
    if batch_y is not None:  # a search sees only its own part, and would miss a fall between two
        ids = check.indices("batch_y", batch_y, queries.shape[:1])
        check.contents(ids.diff() >= 0, "batch_y must ascend", lambda: "ids that fall")
    fullest = search(slice(None, None, 1 + len(queries) // _SAMPLED_BALLS)).width()
    step = max(1, max(_MIN_HITS_AT_ONCE, limit * len(queries)) // fullest)
    parts = [thin(search(slice(first, first + step))) for first in range(0, len(queries), step)]
    return Hits(*map(torch.cat, zip(*parts, strict=True)))
