import math

import numpy as np
import pytest
import torch

from points_kernels import voxelize
from support.clouds import KINDS, assert_equal, batch_of


def assert_matches_numpy(device, points, size, batch=None, origin=None):
    voxels = voxelize(
        points.to(device), size, batch=None if batch is None else batch.to(device), origin=origin
    )
    finite = np.flatnonzero(points.isfinite().all(1))
    cells = np.floor(
        (points.double().numpy()[finite] - np.asarray(0 if origin is None else origin)) / np.asarray(size)
    )
    ids = np.zeros(len(finite)) if batch is None else batch.numpy()[finite]
    sites = np.column_stack([ids, cells]).astype(np.int32)
    coords, first, found, counts = np.unique(sites, True, True, True, axis=0)
    inverse = np.full(len(points), -1)
    inverse[finite] = found.ravel()
    for ours, theirs in zip(voxels, (coords, inverse, finite[first], counts), strict=True):
        assert_equal(ours, torch.from_numpy(theirs))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "overflowing"])
@pytest.mark.parametrize("points", [1, 40, 3000])
def test_matches_numpy(device, kind, points):
    assert_matches_numpy(device, KINDS[kind](points) - 0.4, 0.1)


def test_batches_sizes_and_origin(device):
    batch = batch_of([0, 15_000, 0, 1, 25_000])
    points = KINDS["non-finite"](len(batch))
    assert_matches_numpy(device, points, (0.02, 0.1, 0.3), batch, origin=torch.tensor([0.5, -1, 0.25]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_narrow_positions(device, dtype):
    assert_matches_numpy(device, (torch.randn(500, 3) * 9).to(dtype), 0.7)


def test_the_whole_int32_range(device):
    corners = torch.tensor([-(2**31), -1, 0, 2**31 - 1])
    points = corners[torch.randint(4, (400, 3))]
    assert_matches_numpy(device, points, 1, batch_of([200, 200]) * (2**31 - 1))


def test_origin_keeps_distant_points_distinct(device):
    points = torch.tensor(
        [[0, 5e6 + 0.0105 * step, 0] for step in range(3)], dtype=torch.float64, device=device
    )
    with pytest.raises(ValueError, match=r"voxelize: .* beyond int32; pass an origin"):
        voxelize(points, 0.001)
    assert voxelize(points, 0.002, origin=(0, 5e6, 0)).coords[:, 2].tolist() == [0, 5, 10]


@pytest.mark.parametrize("points", [0, 70])
def test_no_finite_points(device, points):
    assert_matches_numpy(device, torch.full((points, 3), math.nan), 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"voxel_size": 0}, ValueError, "voxel_size must be above 0"),
        ({"voxel_size": math.inf}, ValueError, "voxel_size must be finite"),
        ({"voxel_size": (1, 2)}, ValueError, "voxel_size must be one value or three, got 2"),
        ({"voxel_size": None}, TypeError, "voxel_size must be a number, got NoneType"),
        ({"voxel_size": 1, "origin": (0, math.nan, 0)}, ValueError, "origin must be finite"),
        ({"voxel_size": 1, "batch": torch.tensor([1, 0])}, ValueError, "batch must ascend"),
        ({"voxel_size": 1, "batch": torch.tensor([0, 2**31])}, ValueError, "batch must fit int32"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"voxelize: {message}"):
        voxelize(torch.rand(2, 3), **arguments)
