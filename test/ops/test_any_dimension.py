"""Sampling and searches beyond three dimensions, where other trees and a filter take over."""

import math

import pytest
import torch

from points_kernels import ball_query, furthest_point_sample, knn, radius_search
from support import oracles
from support.clouds import NON_FINITE, assert_equal, batch_of

DIMS = [1, 2, 4, 8, 9, 67]


def lattice(count, dims):
    points = torch.randint(4, (count, dims)) * 0.1
    points[5:8, -1] = NON_FINITE
    return points


def far_clusters(count, dims):
    """Each is tiny beside its distance from the mean, so a matrix product loses every digit."""
    return lattice(count, dims) * 0.01 + 1000 * torch.randn(3, dims)[torch.randint(3, (count,))]


KINDS = {
    "lattice": lattice,
    "random": lambda count, dims: torch.randn(count, dims, dtype=torch.float64),
    "far clusters": far_clusters,
    "overflowing": lambda count, dims: torch.randn(count, dims) * 10 ** (torch.rand(count, 1) * 75 - 38),
    "underflowing": lambda count, dims: lattice(count, dims) * 1e-21,
}


def assert_searches_match(device, x, y, slots):
    moved = x.to(device), y.to(device)
    nearest = oracles.search(x, y, slots)
    radius = float(nearest[1][:, -1].median().sqrt())  # on a lattice, many points lie at just this distance
    lowest = oracles.search(x, y, slots, radius, False)
    idx, dist2 = oracles.search(x, y, len(x), radius, False, inclusive=False)
    lists = radius_search(*moved, radius, inclusive=False)
    actual = *knn(*moved, slots), *ball_query(radius, slots, *moved), lists.offsets.diff(), *lists[1:]
    expected = *nearest, *lowest, (idx >= 0).sum(1), idx[idx >= 0], dist2[idx >= 0]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_equal(ours, theirs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dims", DIMS)
def test_searches_match_brute_force(device, kind, dims):
    points = KINDS[kind](260, dims)
    assert_searches_match(device, points[:201], points[150:], 6)
    assert_searches_match(device, points, points[:9], 1)


@pytest.mark.full_if_emulated
@pytest.mark.parametrize(("dims", "slots"), [(4, 1), (5, 140), (12, 140)])
def test_searches_of_a_large_cloud(device, dims, slots):
    x = lattice(4500, dims)
    assert_searches_match(device, x, x[:150], slots)


@pytest.mark.parametrize("dims", [4, 20])
def test_a_cloud_on_itself(device, dims):
    x = lattice(300, dims)
    moved = x.to(device)
    assert_equal(knn(moved, moved, 5).idx, oracles.search(x, x, 5)[0])
    assert (knn(moved * math.nan, moved, 5).idx == -1).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dims", DIMS)
def test_sampling_matches_brute_force(device, kind, dims):
    xyz = KINDS[kind](140, dims).view(2, 70, dims)
    expected = torch.stack([oracles.furthest_point_sample(cloud, 70, 6) for cloud in xyz])
    assert_equal(furthest_point_sample(xyz.to(device), 70, start=6), expected)


def test_sampling_packed_clouds(device):
    xyz, batch = lattice(5030, 5), batch_of([30, 0, 5000])
    picks = furthest_point_sample(xyz.to(device), torch.tensor([4, 0, 40]), batch=batch.to(device))
    expected = oracles.furthest_point_sample(xyz[:30], 4), oracles.furthest_point_sample(xyz[30:], 40) + 30
    assert_equal(picks, torch.cat(expected))


def test_points_need_a_coordinate():
    with pytest.raises(ValueError, match="furthest_point_sample: xyz must have at least one coordinate"):
        furthest_point_sample(torch.empty(5, 0), 2)
