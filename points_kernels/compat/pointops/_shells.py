"""Searches of the space between two radii. They find every point of a ball, and then keep a few."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ..._core.checks import Checker
from ...ops.search import NeighbourLists, Neighbours, SearchInput, ball_query
from ...ops.spaced_neighbours import spaced_neighbours
from .._common.neighbours import Balls

_COINCIDENT_DIST2 = 1e-5  # a point this near the centre is in the shell, whatever the two radii

# How many hits to find before thinning them. More take more memory, and fewer take more trees.
_MIN_HITS_AT_ONCE = 2**20
_HITS_AT_ONCE_PER_SLOT = 8


class Shell(NamedTuple):
    """The space between two radii, of which each centre keeps `nsample` points."""

    nsample: int
    outer: float
    inner: float

    @staticmethod
    def of(check: Checker, nsample: int, max_radius: object, min_radius: object) -> "Shell":
        outer, inner = check.radius("max_radius", max_radius), check.real("min_radius", min_radius)
        if not inner < outer:
            raise AssertionError(f"{check.op}: min_radius must be below max_radius, got {inner} and {outer}")
        return Shell(check.integer("nsample", nsample, 1), outer, inner)

    def spaced(self, clouds: SearchInput) -> Neighbours:
        """The points at evenly spaced ranks by distance."""
        return self._thinned(clouds, spaced_neighbours)

    def lowest(self, clouds: SearchInput) -> Neighbours:
        """The points with the lowest indices."""
        if not self._is_a_ball():
            return self._thinned(clouds, _first_of_each)
        x, y, batch_x, batch_y = clouds
        return ball_query(self.outer, self.nsample, x, y, None, batch_x, batch_y, inclusive=False)

    def _is_a_ball(self) -> bool:
        return self.inner**2 < _COINCIDENT_DIST2 < self.outer**2

    def _thinned(self, clouds: SearchInput, thin: Callable[[NeighbourLists, int], Neighbours]) -> Neighbours:
        reach = self.outer if self._is_a_ball() else max(self.outer, 2 * math.sqrt(_COINCIDENT_DIST2))
        room = max(_MIN_HITS_AT_ONCE, _HITS_AT_ONCE_PER_SLOT * self.nsample * len(clouds.y))
        parts, ball_of_centre = Balls(clouds, reach, inclusive=False).in_parts(room)
        tables = [thin(lists, self.nsample) for lists in map(self._within, parts)]
        idx, dist2 = tables[0] if len(tables) == 1 else map(torch.cat, zip(*tables, strict=True))
        if ball_of_centre is not None:
            idx, dist2 = idx[ball_of_centre], dist2[ball_of_centre]
        return Neighbours(idx, dist2)

    def _within(self, balls: NeighbourLists) -> NeighbourLists:
        if self._is_a_ball():
            return balls
        dist2 = balls.dist2.float()
        inner2, outer2 = torch.tensor([self.inner, self.outer], dtype=torch.float32).square().tolist()
        inside = (dist2 <= _COINCIDENT_DIST2) | ((dist2 >= inner2) & (dist2 < outer2))
        [kept] = inside.nonzero(as_tuple=True)
        return NeighbourLists(torch.searchsorted(kept, balls.offsets), balls.idx[kept], dist2[kept])


def _first_of_each(lists: NeighbourLists, slots: int) -> Neighbours:
    entries = lists.offsets[:-1, None] + torch.arange(slots, device=lists.idx.device)
    entries.masked_fill_(entries >= lists.offsets[1:, None], -1)
    idx, dist2 = (pad(values, (0, 1), value=-1)[entries] for values in (lists.idx, lists.dist2))
    return Neighbours(idx, dist2)
