import itertools
import math

import pytest
import torch

import points_kernels as pk
from support.clouds import FLOATS, assert_equal, assert_rounded

AWKWARD = torch.tensor(
    [[0, 0, 0], [0.5, -0.5, 0], [-1, -1, -1], [1, 1, 1], [1e30, 0, 0], [0, math.nan, 0], [0, 0, -math.inf]]
)


def clouds(dtype):
    """Two clouds that reach past the grid on every side."""
    return torch.cat([torch.rand(2, 30, 3) * 3 - 1.5, AWKWARD.expand(2, -1, -1)], dim=1).to(dtype)


def tent_sums(points, scale):
    vertices = torch.cartesian_prod(*[torch.arange(-scale, scale)] * 3)
    kept = points[points.isfinite().all(1) & (points != 0).any(1)]
    return (1 - (kept[:, None] * scale - vertices).abs()).clamp(min=0).prod(-1).sum(0)


def cube_around(point, cube, n):
    side, nothing = cube.shape[1], cube.new_zeros(len(cube))
    if not point.isfinite().all():
        return nothing.expand((2 * n) ** 3, -1)
    cell = [math.floor(u) for u in ((point + 1) * side / 2).tolist()]
    vertices = itertools.product(*(range(f - n + 1, f + n + 1) for f in cell))
    return torch.stack([cube[(..., *v)] if 0 <= min(v) <= max(v) < side else nothing for v in vertices])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [1, 4])
def test_gridding(device, dtype, scale):
    points = clouds(dtype)
    exact = torch.stack([tent_sums(cloud.double(), scale) for cloud in points])
    assert_rounded(pk.gridding(points.to(device), scale), exact, torch.promote_types(dtype, torch.float32))


def test_gridding_gradient(device):
    points, weights = clouds(torch.float64).requires_grad_(), torch.randn(2, 216, dtype=torch.float64)
    [actual] = torch.autograd.grad(pk.gridding(points.to(device), 3).cpu(), points, weights)
    [expected] = torch.autograd.grad(torch.stack([tent_sums(cloud, 3) for cloud in points]), points, weights)
    smooth = [*range(31), 34, 35, 36]  # the tent has a kink at each vertex
    torch.testing.assert_close(actual[:, smooth], expected[:, smooth])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("side", "n"), [(1, 1), (5, 1), (4, 2)])
def test_cubic_feature_sampling(device, dtype, side, n):
    points = clouds(torch.float32).requires_grad_()
    cubes = torch.randn(2, 3, side, side, side).to(dtype).requires_grad_()
    exact = cubes.detach().double().requires_grad_()
    expected = torch.stack([torch.stack([cube_around(p, exact[b], n) for p in points[b]]) for b in range(2)])
    actual = pk.cubic_feature_sampling(points.to(device), cubes.to(device), n).cpu()
    assert_equal(actual, expected.to(dtype))
    grad = torch.randn_like(actual)
    to_points, to_cubes = torch.autograd.grad(actual, (points, cubes), grad)
    assert_equal(to_points, torch.zeros_like(points))
    assert_rounded(to_cubes, torch.autograd.grad(expected, exact, grad.double())[0], dtype)


@pytest.mark.parametrize(("count", "size"), [(0, 4), (2, 0)])
def test_empty_input(device, count, size):
    points, cubes = torch.rand(count, size, 3).to(device), torch.rand(count, 5, 2, 2, 2).to(device)
    assert_equal(pk.gridding(points, 2), torch.zeros(count, 64))
    assert pk.cubic_feature_sampling(points, cubes).shape == (count, size, 8, 5)


def test_bad_arguments():
    points = torch.rand(1, 4, 3)
    with pytest.raises(ValueError, match=r"gridding: ptcloud must have shape \[B, N, 3\], got \[4, 3\]"):
        pk.gridding(points[0], 2)
    with pytest.raises(ValueError, match="gridding: scale must be at most 645, got 646"):
        pk.gridding(points, 646)
    with pytest.raises(ValueError, match=r"cubic_features must have shape \[1, 2, 3, 3, 3\], got"):
        pk.cubic_feature_sampling(points, torch.rand(1, 2, 3, 3, 4))
