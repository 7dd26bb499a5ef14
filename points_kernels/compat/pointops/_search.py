"""Sampling and searches. Indices are int32 rows of the whole tensor, and distances are not squared."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Checker
from ...ops import search
from ...ops.batch import Batch
from .._common.sampling import sample_packed
from ._offsets import clouds_of, counts_of
from ._shells import Shell

_MISSING_DISTANCE = 1e5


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

    def checked(self, check: Checker) -> search.SearchInput:
        return search.check_search(check, self.xyz, self.new_xyz, self.batch, self.new_batch, 3)

    def nearest(self, check: Checker, k: int) -> tuple[Tensor, Tensor]:
        """As `knn_query`, but with int64 indices."""
        idx, dist2 = search.nearest(check, self.checked(check), k)
        return idx, _distances(dist2)


def _distances(dist2: Tensor) -> Tensor:
    return torch.threshold_(dist2, -1, _MISSING_DISTANCE**2).sqrt_()  # a spare slot holds -1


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
    shell = Shell.of(check, nsample, max_radius, min_radius)
    idx, dist2 = shell.spaced(Clouds.of(check, xyz, offset, new_xyz, new_offset).checked(check))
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
    shell = Shell.of(check, nsample, max_radius, min_radius)
    clouds = Clouds.of(check, xyz, offset, new_xyz, new_offset)
    order = torch.randperm(len(xyz), device=xyz.device)
    if clouds.batch.size() > 1:
        order = order[clouds.batch.ids()[order].argsort(stable=True)]
    shuffled = xyz.detach().index_select(0, order)
    idx, dist2 = shell.lowest(clouds._replace(xyz=shuffled).checked(check))
    rows = torch.nn.functional.pad(order.int(), (0, 1), value=-1)  # index -1 reads the padding, and stays -1
    return rows.take(idx), _distances(dist2)
