"""Searches of the space between two radii. They find every point of a ball, and then keep a few."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ..._core.checks import Checker
from ...ops.search import NeighbourLists, Neighbours, SearchInput, ball_query, radius_search
from ...ops.spaced_neighbours import spaced_neighbours

_COINCIDENT_DIST2 = 1e-5  # a point this near the centre is in the shell, whatever the two radii

# The centres go in parts, so that memory stays in proportion to the result. Each part costs a new tree.
_MIN_HITS_AT_ONCE = 2**20
_MAX_HITS_AT_ONCE = 2**28
_HITS_AT_ONCE_PER_SLOT = 8
_SAMPLING_STEP = 13  # of the centres: a prime, so that it does not fall in step with a LiDAR's rings


def _search(clouds: SearchInput, radius: float, points: slice, centres: slice) -> NeighbourLists:
    x, y, batch_x, batch_y = clouds
    if batch_x is not None and batch_y is not None:
        batch_x, batch_y = batch_x[points], batch_y[centres]
    return radius_search(x[points], y[centres], radius, batch_x=batch_x, batch_y=batch_y, inclusive=False)


def _parts(clouds: SearchInput, radius: float, slots: int) -> list[slice]:
    """Runs of centres whose hits fit in memory, as estimated by searching samples of points and centres."""
    centres = len(clouds.y)
    room = min(max(_MIN_HITS_AT_ONCE, _HITS_AT_ONCE_PER_SLOT * slots * centres), _MAX_HITS_AT_ONCE)
    if len(clouds.x) * centres <= room:
        return [slice(None)]
    # Even if every point is in every ball, the sample's hits fit.
    point_step = max(_SAMPLING_STEP, math.ceil(len(clouds.x) * centres / (_SAMPLING_STEP * room)))
    sample = _search(clouds, radius, slice(None, None, point_step), slice(None, None, _SAMPLING_STEP))
    part_numbers = sample.offsets[:-1] * (point_step * _SAMPLING_STEP) // room
    starts = (part_numbers.diff().nonzero()[:, 0] + 1) * _SAMPLING_STEP
    return [slice(*bounds) for bounds in pairwise([0, *starts.tolist(), centres])]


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
        tables = [
            thin(self._within(_search(clouds, reach, slice(None), part)), self.nsample)
            for part in _parts(clouds, reach, self.nsample)
        ]
        return tables[0] if len(tables) == 1 else Neighbours(*map(torch.cat, zip(*tables, strict=True)))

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
