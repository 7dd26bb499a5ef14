"""Sampling and searches. Indices are int32 rows of the whole tensor, and distances are not squared."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Checker
from ...ops import search
from ...ops.batch import Batch
from .._common.neighbours import Hits, find_hits
from .._common.sampling import sample_packed
from ._offsets import clouds_of, counts_of

_MISSING_DISTANCE = 1e5
_COINCIDENT_DIST2 = 1e-5  # so near a point is in the ball, whatever the two radii


class Clouds(NamedTuple):
    """A search's support and centres."""

    xyz: Tensor
    new_xyz: Tensor
    batch: Batch
    new_batch: Batch

    @staticmethod
    def of(
        check: Checker, xyz: Tensor, offset: Tensor | None, new_xyz: Tensor | None, new_offset: Tensor | None
    ) -> "Clouds":
        """Unless both `new_xyz` and `new_offset` are given, the points are their own centres."""
        batch = clouds_of(check, "", xyz, offset)
        if new_xyz is None or new_offset is None:
            return Clouds(xyz, xyz, batch, batch)
        return Clouds(xyz, new_xyz, batch, clouds_of(check, "new_", new_xyz, new_offset, batch.size()))

    def nearest(self, check: Checker, k: int) -> tuple[Tensor, Tensor]:
        """As `knn_query`, but with int64 indices."""
        clouds = search.check_search(check, self.xyz, self.new_xyz, self.batch, self.new_batch, 3)
        idx, dist2 = search.nearest(check, clouds, k)
        return idx, _distances(dist2)


def _distances(dist2: Tensor) -> Tensor:
    return dist2.sqrt_().nan_to_num_(nan=_MISSING_DISTANCE, posinf=math.inf)  # the root of -1 is NaN


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """`[new_offset[-1]]` picks. Each cloud gives as many as `new_offset` says, from its first row on."""
    check = Checker("farthest_point_sampling")
    clouds = clouds_of(check, "", xyz, offset)
    counts = counts_of(check, "new_offset", new_offset, clouds.size())
    check.contents(counts >= 0, "new_offset must ascend from 0", new_offset.tolist)
    return sample_packed(check, xyz, clouds, counts).int()


def knn_query(
    nsample: int,
    xyz: Tensor,
    offset: Tensor | None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(idx, dist)`, each `[M, nsample]`, nearest first. A small cloud pads them with -1 and 1e5."""
    check = Checker("knn_query")
    clouds = Clouds.of(check, xyz, offset, new_xyz, new_offset)
    idx, dist = clouds.nearest(check, check.integer("nsample", nsample, 1))
    return idx.int(), dist


class _Shell(NamedTuple):
    """The space between two radii, of which each centre keeps `nsample` points."""

    nsample: int
    outer: float
    inner: float

    @staticmethod
    def of(check: Checker, nsample: int, max_radius: object, min_radius: object) -> "_Shell":
        outer, inner = check.radius("max_radius", max_radius), check.real("min_radius", min_radius)
        if not inner < outer:
            raise AssertionError(f"{check.op}: min_radius must be below max_radius, got {inner} and {outer}")
        return _Shell(check.integer("nsample", nsample, 1), outer, inner)

    def is_a_ball(self) -> bool:
        return self.inner**2 < _COINCIDENT_DIST2 < self.outer**2

    def search(self, clouds: Clouds, *, spaced: bool) -> tuple[Tensor, Tensor]:
        """Keeps the lowest indices, or if `spaced`, evenly spaced ranks by distance."""
        reach = max(self.outer, 2 * math.sqrt(_COINCIDENT_DIST2))
        hits = find_hits(
            clouds.xyz,
            clouds.new_xyz,
            reach,
            clouds.batch.ids(),
            clouds.new_batch.ids(),
            self.nsample,
            lambda hits: self._thin(hits, spaced),
        )
        return hits.table(self.nsample)

    def _thin(self, hits: Hits, spaced: bool) -> Hits:
        dist2, balls = hits.dist2, hits.balls()
        inner2, outer2 = torch.tensor([self.inner, self.outer], dtype=torch.float32).square().tolist()
        [order] = ((dist2 <= _COINCIDENT_DIST2) | ((dist2 >= inner2) & (dist2 < outer2))).nonzero().unbind(1)
        balls = balls[order]
        counts = balls.bincount(minlength=len(hits.counts))
        slots = torch.arange(self.nsample, device=counts.device)
        ranks = slots
        if spaced:
            # A non-negative float's bits sort as it does, so one integer sort orders every ball.
            order = order[(balls << 32 | dist2[order].view(torch.int32)).argsort(stable=True)]
            ranks = (slots * (counts.float() / self.nsample).clamp(min=1)[:, None]).long()
        kept = order[((counts.cumsum(0) - counts)[:, None] + ranks)[slots < counts[:, None]]]
        return Hits(counts.clamp(max=self.nsample), hits.idx[kept], dist2[kept])


def ball_query(
    nsample: int,
    max_radius: float | None,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor | None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(idx, dist)` of the points between the radii or at the centre, nearest first, then -1 and 1e5.

    Of more than `nsample`, it keeps some at evenly spaced ranks.
    """
    check = Checker("ball_query")
    shell = _Shell.of(check, nsample, max_radius, min_radius)
    idx, dist2 = shell.search(Clouds.of(check, xyz, offset, new_xyz, new_offset), spaced=True)
    return idx.int(), _distances(dist2)


def random_ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `ball_query`, but it keeps the first `nsample` in a random order of each cloud."""
    check = Checker("random_ball_query")
    shell = _Shell.of(check, nsample, max_radius, min_radius)
    clouds = Clouds.of(check, xyz, offset, new_xyz, new_offset)
    ids, new_ids = clouds.batch.ids(), clouds.new_batch.ids()
    order = torch.randperm(len(xyz), device=xyz.device)
    if clouds.batch.size() > 1:
        order = order[ids[order].argsort(stable=True)]
    shuffled = xyz.detach().index_select(0, order)
    if shell.is_a_ball():
        idx, dist2 = search.ball_query(
            shell.outer, shell.nsample, shuffled, clouds.new_xyz, None, ids, new_ids, inclusive=False
        )
    else:
        idx, dist2 = shell.search(clouds._replace(xyz=shuffled), spaced=False)
    rows = torch.nn.functional.pad(order.int(), (0, 1), value=-1)  # which index -1 reads
    return rows.take(idx), _distances(dist2)
