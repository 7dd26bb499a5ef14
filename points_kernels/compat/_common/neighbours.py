"""Ball queries that list every point in a ball, for callers that need all of them or a random subset."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops.search import NeighbourLists, SearchInput, radius_search
from .runs import distinct_points, places_in_runs

# The centres go in parts, so that memory stays in proportion to the result. Each part costs a new tree.
_MIN_HITS_AT_ONCE = 2**19
_MAX_HITS_AT_ONCE = 2**28
_FEW_PARTS = 3  # with no more than these, looking for repeated centres would cost a good share of the search
_SAMPLING_STEP = 13  # of the centres: a prime, so that it does not fall in step with a LiDAR's rings


class Balls(NamedTuple):
    """A radius search, which can be run on some of its points and centres."""

    clouds: SearchInput
    radius: float
    inclusive: bool

    def search(self, points: slice = slice(None), centres: slice = slice(None)) -> NeighbourLists:
        x, y, batch_x, batch_y = self.clouds
        batch_x = None if batch_x is None else batch_x[points]
        batch_y = None if batch_y is None else batch_y[centres]
        return radius_search(
            x[points], y[centres], self.radius, batch_x=batch_x, batch_y=batch_y, inclusive=self.inclusive
        )

    def in_parts(self, room: int) -> tuple[Iterator[NeighbourLists], Tensor | None]:
        """The balls, in parts of about `room` hits.

        Padding repeats one point, and each copy would find all the others. So where balls are crowded,
        centres that coincide share one ball, and the second result is the number of each centre's ball.
        """
        balls, parts, ball_of_centre = self, self.parts(room), None
        if len(parts) > _FEW_PARTS:
            x, y, batch_x, batch_y = self.clouds
            firsts, places = distinct_points(y, batch_y)
            if len(firsts) < len(y):
                distinct = SearchInput(x, y[firsts], batch_x, None if batch_y is None else batch_y[firsts])
                balls, ball_of_centre = self._replace(clouds=distinct), places
                parts = balls.parts(room)
        return (balls.search(centres=part) for part in parts), ball_of_centre

    def parts(self, room: int) -> list[slice]:
        """Runs of centres whose hits fit in memory, as estimated from samples of points and centres."""
        points, centres = len(self.clouds.x), len(self.clouds.y)
        room = min(room, _MAX_HITS_AT_ONCE)
        if points * centres <= room:
            return [slice(None)]
        # Even if every point is in every ball, the sample's hits fit.
        point_step = max(_SAMPLING_STEP, math.ceil(points * centres / (_SAMPLING_STEP * room)))
        sample = self.search(slice(None, None, point_step), slice(None, None, _SAMPLING_STEP))
        part_numbers = sample.offsets[:-1] * (point_step * _SAMPLING_STEP) // room
        starts = (part_numbers.diff().nonzero()[:, 0] + 1) * _SAMPLING_STEP
        return [slice(*bounds) for bounds in pairwise([0, *starts.tolist(), centres])]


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

    def take(self, balls: Tensor) -> "Hits":
        """Those balls, in that order."""
        counts = self.counts[balls]
        shifts = (self.counts.cumsum(0)[balls] - counts.cumsum(0)).repeat_interleave(counts)
        entries = torch.arange(len(shifts), device=shifts.device) + shifts
        return Hits(counts, self.idx[entries], self.dist2[entries])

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
    support, queries = x.detach().flatten(0, -2), y.detach().flatten(0, -2)
    balls = Balls(SearchInput(support, queries, batch_x, batch_y), radius, inclusive=True)

    def thinned(lists: NeighbourLists) -> Hits:
        offsets, idx, dist2 = lists
        return thin(Hits(offsets.diff(), idx % x.shape[1] if dense else idx, dist2.float()))

    if limit <= 0:
        return thinned(balls.search())
    for name, batch, points in (("batch_x", batch_x, support), ("batch_y", batch_y, queries)):
        if batch is not None:  # a search sees only some of the ids, and would miss a fault in the others
            ids = check.indices(name, batch, points.shape[:1])
            check.contents(ids.diff() >= 0, f"{name} must ascend", lambda: "ids that fall")
    parts, ball_of_query = balls.in_parts(max(_MIN_HITS_AT_ONCE, limit * len(queries)))
    hits = Hits(*map(torch.cat, zip(*map(thinned, parts), strict=True)))
    return hits if ball_of_query is None else hits.take(ball_of_query)
