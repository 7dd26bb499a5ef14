"""The GPU's search for many centres in many dimensions, which must give brute force's bits."""

import pytest
import torch

import points_kernels as pk
from emulator import emulated
from support import oracles
from support.clouds import NON_FINITE, assert_equal, batch_of

CENTRES = 1024  # enough for tiles on any real GPU


def lattice(count, dims, dtype=torch.float32):
    """Rounding decides its many near ties. Three points are not finite, and one is infinitely far away."""
    points = torch.randint(4, (count, dims)).to(dtype) * 0.1
    points[5:8, -1] = NON_FINITE
    points[9, 0] = torch.finfo(dtype).max
    return points


def many(gpu, few):
    return CENTRES if gpu.device.type == "cuda" else few


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_equal(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("dims", "k"), [(9, 1), (16, 32), (17, 33), (64, 20), (35, 64), (12, 150), (12, 280)]
)
def test_any_width_and_k(on_gpu, dtype, dims, k):
    with on_gpu() as gpu:
        x, y = lattice(270, dims, dtype), lattice(many(gpu, 21), dims, dtype)
        found = pk.knn(x.to(gpu.device), y.to(gpu.device), k)
    assert gpu.launched("search_tiled_kernel")
    assert_same(found, oracles.search(x, y, k))


@pytest.mark.parametrize("k", [5, 70])
def test_a_block_whose_centres_are_of_several_clouds(on_gpu, k):
    with on_gpu() as gpu:
        batch_x, batch_y = batch_of([130, 0, 3, 200, 128, 1]), batch_of([11, 2, 1, 0, many(gpu, 23), 5, 2])
        x, y = lattice(len(batch_x), 10), lattice(len(batch_y), 10)
        batches = {"batch_x": batch_x.to(gpu.device), "batch_y": batch_y.to(gpu.device)}
        found = pk.knn(x.to(gpu.device), y.to(gpu.device), k, **batches)
    assert gpu.launched("search_tiled_kernel")
    assert_same(found, oracles.search(x, y, k, batch_x=batch_x, batch_y=batch_y))


def test_many_packed_clouds_with_a_centre_each_get_a_warp_each():
    x, y, ids = torch.randn(40 * 30, 10), torch.randn(40, 10), torch.arange(40)
    batches = {"batch_x": ids.repeat_interleave(30), "batch_y": ids}
    with emulated() as gpu:
        found = pk.knn(x, y, 3, **batches)
    assert not gpu.launched("search_tiled_kernel")
    assert_same(found, oracles.search(x, y, 3, **batches))


def test_dense_balls_repeat_their_nearest_point(on_gpu):
    with on_gpu() as gpu:
        x, y = lattice(3 * 140, 10).view(3, -1, 10), lattice(3 * many(gpu, 11), 10).view(3, -1, 10)
        found = pk.ball_query(0.5, 70, x.to(gpu.device), y.to(gpu.device), sort=True)
    assert gpu.launched("search_tiled_kernel")
    assert_same(found, pk.ball_query(0.5, 70, x, y, sort=True))
    assert (found.dist2[..., -1] < 0).any() and (found.dist2[..., -1] > 0).any()


def test_a_cloud_with_no_points(on_gpu):
    with on_gpu() as gpu:
        y = lattice(many(gpu, 20), 10).to(gpu.device)
        found = pk.knn(y[:0], y, 3)
    assert (found.idx == -1).all() and (found.dist2 == -1).all()


def test_a_point_is_read_once_for_many_centres():
    x = torch.randn(256, 32)
    with emulated() as gpu:
        pk.knn(x, x[:64], 4)
    assert sum(launch.bytes_read for launch in gpu.launches) < 64 * x.nbytes / 8
