"""The conventions that the point libraries share, as plain loops over one cloud."""

import numpy as np
import pytest
import torch

from points_kernels.compat._common import neighbours, shortcuts
from support.oracles import squared_distances


def cells(*shape, side=4):
    """Points on a coarse grid, so that many coincide, tie, or lie exactly on a ball's boundary."""
    return torch.randint(side, shape) * 0.25


def sample(xyz, count, start=0, eligible=None):
    """Nothing stops a repeat: once every gap is 0, the first eligible row wins each time."""
    gaps = np.full(len(xyz), np.inf) if eligible is None else np.where(eligible, np.inf, -1)
    picks = [start]
    while len(picks) < count:
        gaps = np.minimum(gaps, squared_distances(xyz, xyz[picks[-1], None])[0])
        picks.append(int(gaps.argmax()))
    return picks[:count]


def inside(x, y, radius):
    """For each centre, the rows strictly within `radius`."""
    return [np.flatnonzero(row < np.float32(radius) ** 2).tolist() for row in squared_distances(x, y)]


def nearest(x, y, k):
    return [np.argsort(row, kind="stable")[:k].tolist() for row in squared_distances(x, y)]


def per_cloud(search, x, y, sizes_x, sizes_y):
    """A search of each packed cloud, as rows of the whole `x`."""
    found, first = [], 0
    for support, centres in zip(x.split(sizes_x), y.split(sizes_y), strict=True):
        found += [[first + row for row in rows] for rows in search(support, centres)]
        first += len(support)
    return found


def padded(lists, width, fill):
    return [[*items, *[fill] * width][:width] for items in lists]


def count_hits(monkeypatch):
    """A list that gains the number of hits of each search of whole balls."""
    hits, radius_search = [], neighbours.radius_search

    def counting_search(*arguments, **options):
        found = radius_search(*arguments, **options)
        hits.append(len(found.idx))
        return found

    monkeypatch.setattr(neighbours, "radius_search", counting_search)
    return hits


@pytest.fixture(params=["with shortcuts", "as on a GPU"])
def either_path(request, monkeypatch):
    """The emulator's tensors are on the CPU, so by itself it would take the CPU's shortcuts too."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(shortcuts, "is_eager", lambda: False)
