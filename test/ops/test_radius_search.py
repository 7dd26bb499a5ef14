import math

import pytest
import torch

import points_kernels as pk
from support import oracles
from support.clouds import FLOATS, KINDS, assert_equal, batch_of


def assert_finds_every_hit(device, x, y, radius, dtype=None, **batches):
    dtype = dtype or x.dtype
    idx, dist2 = oracles.search(x.to(dtype), y.to(dtype), len(x), radius, False, **batches)
    moved = {name: batch.to(device) for name, batch in batches.items()}
    found = pk.radius_search(x.to(device), y.to(device), radius, **moved)
    assert_equal(found.offsets, torch.cat([idx.new_zeros(1), (idx >= 0).sum(1).cumsum(0)]))
    assert_equal(found.idx, idx[idx >= 0])
    assert_equal(found.dist2, dist2[idx >= 0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("radius", [0, 0.1, math.inf])
def test_matches_the_oracle(device, kind, radius):
    x = KINDS[kind](150)
    assert_finds_every_hit(device, x, x[::3], radius)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("kind", KINDS)
def test_clouds_large_enough_for_the_tree(kind):
    x = KINDS[kind](4500)
    assert_finds_every_hit("cpu", x, x[::15], 0.2)


@pytest.mark.cpu_kernels
def test_a_large_cloud_on_itself_among_small_ones():
    x, batch = torch.rand(4400, 3), batch_of([50, 0, 4300, 50])
    assert_finds_every_hit("cpu", x, x, 0.1, batch_x=batch, batch_y=batch)


def test_clouds_are_matched_by_id(device):
    batches = {"batch_x": batch_of([30, 0, 20, 9]), "batch_y": batch_of([5, 4, 0, 6, 2]).int()}
    assert_finds_every_hit(device, torch.rand(59, 3), torch.rand(17, 3), 0.5, **batches)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32])
def test_any_position_dtype(device, dtype):
    x = (torch.rand(40, 3) * 9).to(dtype)
    wide = torch.float64 if dtype in (torch.float64, torch.int32) else torch.float32
    assert_finds_every_hit(device, x, x, 3, wide)


@pytest.mark.parametrize("sizes", [(0, 5), (5, 0), (0, 0)])
def test_empty_input(device, sizes):
    assert_finds_every_hit(device, *(torch.rand(size, 3) for size in sizes), 1)


def test_bad_arguments():
    x = torch.rand(4, 3)
    with pytest.raises(ValueError, match=r"radius_search: x must have shape \[N, D\], got \[1, 4, 3\]"):
        pk.radius_search(x[None], x[None], 1)
    with pytest.raises(ValueError, match="radius_search: radius must be at least 0, got nan"):
        pk.radius_search(x, x, math.nan)
    with pytest.raises(ValueError, match="radius_search: batch_x must ascend"):
        pk.radius_search(x, x, 1, batch_x=torch.tensor([1, 0, 0, 0]), batch_y=batch_of([4]))


def test_a_result_large_enough_to_be_counted_first():
    x, batch = torch.rand(13_000, 3), torch.arange(13_000) // 6500
    offsets, idx, _ = pk.radius_search(x, x, 2, batch_x=batch, batch_y=batch)
    assert_equal(offsets, 6500 * torch.arange(13_001))
    assert torch.equal(idx.view(2, 6500, 6500), torch.arange(13_000).view(2, 1, 6500).expand(-1, 6500, -1))
