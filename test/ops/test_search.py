import math

import numpy as np
import pytest
import torch

from points_kernels import ball_query, knn, three_nn
from support import oracles
from support.clouds import KINDS, assert_equal, batch_of
from support.toolkit import package

# Points, centres and slots on both sides of each switch between scan and tree, and list and selection.
SIZES = [(1, 3, 2), (37, 17, 5), (300, 130, 16), (4500, 150, 33), (4500, 110, 140), (600, 9, 200)]


def assert_found(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_equal(ours, theirs)


def support_and_centres(kind, points, centres):
    """Half of the centres are support points."""
    cloud = KINDS[kind](points + centres // 2)
    return cloud[:points], cloud[torch.arange(-centres, 0) % len(cloud)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("points", "centres", "k"), SIZES)
def test_knn_matches_brute_force(device, kind, points, centres, k):
    x, y = support_and_centres(kind, points, centres)
    assert_found(knn(x.to(device), y.to(device), k), oracles.search(x, y, k))


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("points", "centres", "nsample"), SIZES)
def test_ball_query_matches_brute_force(device, kind, points, centres, nsample, sort):
    x, y = support_and_centres(kind, points, centres)
    for radius in (0.1, 0.5):
        found = ball_query(radius, nsample, x.to(device), y.to(device), sort=sort)
        assert_found(found, oracles.search(x, y, nsample, radius, sort))


@pytest.mark.parametrize("points", [300, 4500])
@pytest.mark.parametrize("radius", [0, math.inf])
def test_extreme_radii(device, points, radius):
    x, y = support_and_centres("non-finite", points, 120)
    assert_found(ball_query(radius, 4, x.to(device), y.to(device)), oracles.search(x, y, 4, radius, False))


@pytest.mark.full_if_emulated
@pytest.mark.parametrize("kind", ["random", "lattice"])
def test_cloud_on_itself_matches_ckdtree(device, kind):
    x = KINDS[kind](5000).double()
    tree, on_device = package("scipy.spatial").cKDTree(x), x.to(device)
    np.testing.assert_allclose(
        knn(on_device, on_device, 9).dist2.sqrt().cpu(), tree.query(x, 9)[0], rtol=1e-12
    )
    balls = tree.query_ball_point(x, 0.12, return_sorted=True)
    assert ball_query(0.12, 8, on_device, on_device).idx.tolist() == [(ball + [-1] * 8)[:8] for ball in balls]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [1, 3, 4])
def test_the_few_nearest_to_many_centres(device, kind, k):
    """A GPU gives each a thread. Its blocks straddle the clouds, and the clouds its tiles."""
    batch_x, batch_y = batch_of([2, 0, 270, 30]), batch_of([70, 9, 1100, 40])
    x, y = support_and_centres(kind, len(batch_x), len(batch_y))
    found = knn(x.to(device), y.to(device), k, batch_x=batch_x.to(device), batch_y=batch_y.to(device))
    assert_found(found, oracles.search(x, y, k, batch_x=batch_x, batch_y=batch_y))
    idx, dist2 = oracles.search(x, y, k, 0.1)
    found = ball_query(0.1, k, *(points.expand(2, -1, -1).to(device) for points in (x, y)), sort=True)
    assert_found((found.idx[1], found.dist2[1]), (torch.where(idx < 0, idx[:, :1], idx), dist2))


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("points", [60, 4500])
@pytest.mark.parametrize("radius", [0, 1, 2, math.inf])
def test_a_strict_radius_leaves_out_the_sphere_itself(device, sort, points, radius):
    x = torch.randint(round(points ** (1 / 3)), (points, 3)).float()
    x[1] = 1e30  # an infinite distance away
    y = x[:150]
    strict = oracles.search(x, y, 70, radius, sort, inclusive=False)
    assert not torch.equal(strict[0], oracles.search(x, y, 70, radius, sort)[0])
    assert_found(ball_query(radius, 70, x.to(device), y.to(device), sort=sort, inclusive=False), strict)


def test_edges_list_each_hit_once(device):
    x, y = torch.rand(40, 3), torch.rand(30, 3)
    idx, _ = oracles.search(x, y, 4, 0.25, False)
    expected = [[centre, row] for centre, rows in enumerate(idx.tolist()) for row in rows if row >= 0]
    assert 0 < len(expected) < idx.numel()
    assert_equal(ball_query(0.25, 4, x.to(device), y.to(device)).edges(), torch.tensor(expected).T)
    assert knn(x[:0].to(device), y.to(device), 2).edges().shape == (2, 0)


@pytest.mark.parametrize("scale", [1, 40])
def test_packed_clouds_are_matched_by_id(device, scale):
    batch_x, batch_y = (
        batch_of([50 * scale, 0, 3, 70 * scale, 0, 9]) << 33,
        batch_of([130, 4, 5, 0, 0, 20, 2]) << 33,
    )
    x, y = torch.rand(len(batch_x), 3), torch.rand(len(batch_y), 3)
    batches = {"batch_x": batch_x, "batch_y": batch_y}
    moved = {name: tensor.to(device) for name, tensor in {"x": x, "y": y, **batches}.items()}
    assert_found(knn(k=5, **moved), oracles.search(x, y, 5, **batches))
    assert_found(
        ball_query(0.3, 5, mode="PARTIAL_DENSE", **moved), oracles.search(x, y, 5, 0.3, False, **batches)
    )
    nearest = three_nn(moved["y"], moved["x"], batch_unknown=moved["batch_y"], batch_known=moved["batch_x"])
    assert_equal(nearest.idx, oracles.search(x, y, 3, **batches)[0])


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize(("clouds", "points", "radius"), [(9, 60, 0.25), (2, 4500, 0.07)])
def test_dense_balls_repeat_their_first_hit(device, sort, clouds, points, radius):
    x, y = torch.rand(clouds, points, 3), torch.rand(clouds, 110, 3) * 1.3
    idx, dist2 = map(
        torch.stack,
        zip(*(oracles.search(*pair, 6, radius, sort) for pair in zip(x, y, strict=True)), strict=True),
    )
    assert {0, 1, 6} <= set((idx >= 0).sum(2).flatten().tolist())
    found = ball_query(radius, 6, x.to(device), y.to(device), "dense", sort=sort)
    assert_found(found, (torch.where(idx < 0, idx[..., :1], idx), dist2))


def test_three_nn_gives_distances_first_and_unsquared(device):
    unknown, known = torch.rand(3, 120, 3), torch.rand(3, 50, 3)
    known[2, 2:] = math.nan
    dist, idx = three_nn(unknown.to(device), known.to(device))
    for cloud in range(3):
        expected, dist2 = oracles.search(known[cloud], unknown[cloud], 3)
        assert_equal(idx[cloud], expected)
        torch.testing.assert_close(dist[cloud].cpu(), torch.where(expected < 0, math.inf, dist2.sqrt()))


@pytest.mark.parametrize(
    ("x_dtype", "y_dtype", "measured"),
    [
        (torch.float16, torch.float16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (torch.int16, torch.float16, torch.float64),
        (torch.int64, torch.int32, torch.float64),
    ],
)
def test_distances_are_measured_in_a_wide_dtype(device, x_dtype, y_dtype, measured):
    x, y = (torch.rand(90, 3) * 3000).to(x_dtype), (torch.rand(20, 3) * 3000).to(y_dtype)
    assert_found(knn(x.to(device), y.to(device), 4), oracles.search(x.to(measured), y.to(measured), 4))


def test_zero_distances_survive_flushed_denormals():
    x = KINDS["coincident"](300)
    torch.set_flush_denormal(True)
    try:
        found = knn(x, x, 4)
    finally:
        torch.set_flush_denormal(False)
    assert_found(found, oracles.search(x, x, 4))


def test_empty_input(device):
    some, none = torch.rand(2, 130, 3, device=device), torch.empty(2, 0, 3, device=device)
    for found in (knn(none, some, 4), ball_query(1, 4, none, some), knn(some * math.nan, some, 4)):
        assert_found(found, (torch.full((2, 130, 4), -1), torch.full((2, 130, 4), -1.0)))
    assert knn(some, none, 4).idx.shape == (2, 0, 4)
    assert ball_query(1, 4, some[:0], some[:0]).dist2.shape == (0, 130, 4)


X, Y, IDS = torch.rand(6, 3), torch.rand(4, 3), batch_of([3, 3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: knn(X, Y, 0), ValueError, "knn: k .* got 0"),
        (lambda: knn(X, Y, 2**40), ValueError, "knn: k .* got 1099511627776"),
        (lambda: knn(X, Y, True), TypeError, "knn: k must be an int, got bool"),
        (lambda: knn(X.numpy(), Y, 1), TypeError, "knn: x must be a Tensor, got ndarray"),
        (lambda: knn(X > 0, Y, 1), TypeError, "knn: x .* got torch.bool"),
        (lambda: knn(X, Y[:, :2], 1), ValueError, r"knn: y must have shape \[M, 3\], got \[4, 2\]"),
        (lambda: knn(X[:, :0], Y[:, :0], 1), ValueError, "knn: x .* at least one coordinate"),
        (lambda: knn(X, Y.to("meta"), 1), ValueError, "knn: y must be on the device of x, cpu, got meta"),
        (lambda: knn(X, Y, 1, batch_x=IDS), ValueError, "knn: batch_x .* batch_y is needed"),
        (lambda: knn(X, X, 1, batch_x=IDS, batch_y=IDS.flip(0)), ValueError, "knn: batch_y must ascend"),
        (lambda: knn(X[None], X[None], 1, batch_x=IDS), ValueError, "knn: batch_x is for packed"),
        (lambda: three_nn(Y[None], X.expand(2, 6, 3)), ValueError, r"three_nn: unknown .* \[2, M, 3\]"),
        (lambda: knn(X[None], X[None], 1).edges(), ValueError, r"edges: idx must have shape \[M, K\]"),
        (lambda: ball_query(-1, 2, X, Y), ValueError, "ball_query: radius .* got -1"),
        (lambda: ball_query(math.nan, 2, X, Y), ValueError, "ball_query: radius .* got nan"),
        (lambda: ball_query("1", 2, X, Y), TypeError, "ball_query: radius must be a number, got str"),
        (lambda: ball_query(1, 0, X, Y), ValueError, "ball_query: nsample .* got 0"),
        (
            lambda: ball_query(1, 2, X, Y, "dense"),
            ValueError,
            r"ball_query: mode 'dense' needs x .* got \[6, 3\]",
        ),
        (lambda: ball_query(1, 2, X, Y, "sparse"), ValueError, "ball_query: mode .* got 'sparse'"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
