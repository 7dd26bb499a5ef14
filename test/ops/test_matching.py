import math
import time

import pytest
import torch
from scipy.optimize import linear_sum_assignment

import points_kernels as pk
from support.clouds import FLOATS, KINDS, NON_FINITE, assert_equal, lattice


def padded(count):
    return torch.rand(count, 3) * (torch.arange(count)[:, None] < count // 4)


def both(kind):
    return lambda count: (KINDS[kind](count), KINDS[kind](count))


PAIRS = {
    **{kind: both(kind) for kind in ("random", "lattice", "line", "coincident", "outlier", "georeferenced")},
    "shifted lattice": lambda count: (lattice(count), lattice(count) + torch.tensor([0.15, 0, 0])),
    "far apart": lambda count: (torch.rand(count, 3), torch.rand(count, 3) + 30),
    "one place and a cloud": lambda count: (torch.zeros(count, 3), torch.randn(count, 3)),
    "a cloud and one place": lambda count: (torch.randn(count, 3), torch.zeros(count, 3)),
    "padded": lambda count: (padded(count), padded(count)),
    "corners": lambda count: torch.randint(2, (2, count, 3)),
    "tiny": lambda count: torch.rand(2, count, 3, dtype=torch.float64) * 1e-100,
}


def distances(a, b):
    return (a.double()[:, None] - b.double()).norm(dim=2)


def assert_near_the_optimum(a, b, matching, tolerance):
    dist, idx = (result.cpu() for result in matching)
    assert_equal(idx.sort().values, torch.arange(len(a)))
    costs, points = distances(a, b), torch.cat([a, b])
    matched = costs[torch.arange(len(a)), idx]
    torch.testing.assert_close(dist.double(), matched, rtol=4 * torch.finfo(dist.dtype).eps, atol=0)
    least = costs[linear_sum_assignment(costs)].mean()
    assert matched.mean() - least <= tolerance * distances(points, points).max()


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("kind", PAIRS)
def test_is_within_its_tolerance_of_the_optimum(kind):
    for count in (1, 2, 3, 31, 32, 33, 65, *torch.randint(4, 200, (4,)).tolist(), 530):
        tolerance = 1e-6 if count % 3 == 2 else 10 ** -float(torch.rand(()) * 6)
        a, b = PAIRS[kind](count)
        assert_near_the_optimum(a, b, pk.earth_movers_distance(a, b, tolerance=tolerance), tolerance)


@pytest.mark.parametrize(
    ("kind", "count", "tolerance"),
    [
        ("random", 2, 1e-6),
        ("corners", 9, 1e-6),
        ("padded", 33, 0.01),
        ("shifted lattice", 70, 0.01),
        pytest.param("random", 130, 1e-3, marks=pytest.mark.full),
        pytest.param("one place and a cloud", 40, 1e-5, marks=pytest.mark.full),
        pytest.param("random", 1060, 0.1, marks=pytest.mark.full),  # more leaves than a warp has lanes
    ],
)
def test_cuda_gives_the_same_matching_with_no_sync(on_gpu, kind, count, tolerance):
    a, b = PAIRS[kind](count)
    expected = pk.earth_movers_distance(a, b, tolerance=tolerance)
    with on_gpu() as gpu:
        actual = pk.earth_movers_distance(a.to(gpu.device), b.to(gpu.device), tolerance=tolerance)
    assert gpu.launched("auction_kernel") and gpu.syncs == 0
    assert_equal(actual.idx, expected.idx)
    assert_equal(actual.dist, expected.dist)


def test_each_pair_is_matched_as_if_alone(device):
    a, b = torch.rand(2, 3, 7, 3) * torch.tensor([1, 1e-3, 1e3])[:, None, None]
    together = pk.earth_movers_distance(a.to(device), b.to(device))
    for at in range(3):
        assert_near_the_optimum(a[at], b[at], [result[at] for result in together], 1e-3)
        assert_equal(together.idx[at], pk.earth_movers_distance(a[at].to(device), b[at].to(device)).idx.cpu())


@pytest.mark.cpu_kernels
def test_every_processor_gives_the_same_matching():
    """Many matchings are optimal here, so a tie that went another way would change the checksum."""
    steps = torch.arange(600)
    a, b = (torch.stack([steps % 7, steps * step % 11, steps % 5], 1) for step in (1, 3))
    assert int((pk.earth_movers_distance(a, b + 1).idx * steps).sum()) == 55_239_608


def test_a_shuffled_copy_is_at_exactly_zero_with_no_gradient(device):
    a, order = torch.rand(300, 3, requires_grad=True), torch.randperm(300)
    dist, idx = pk.earth_movers_distance(a.to(device), a.detach()[order].to(device), tolerance=0.5)
    assert_equal(idx, order.argsort())
    assert not dist.any() and not torch.autograd.grad(dist.sum(), a)[0].any()


@pytest.mark.parametrize("value", NON_FINITE.tolist())
@pytest.mark.parametrize("side", [0, 1])
def test_a_non_finite_point_spoils_its_own_pair_alone(device, value, side):
    clouds = torch.rand(2, 2, 5, 3)
    clouds[side, 0, 3, 1] = value
    dist, idx = pk.earth_movers_distance(*clouds.to(device))
    assert dist[0].isnan().all()
    assert_equal(idx[0].sort().values, torch.arange(5))
    assert_near_the_optimum(*clouds[:, 1], (dist[1], idx[1]), 1e-3)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0, 3), (0, 5, 3)])
def test_empty_clouds(device, shape):
    a = torch.rand(shape, device=device, requires_grad=True)
    dist, idx = pk.earth_movers_distance(a, a)
    assert dist.shape == idx.shape == shape[:-1] and idx.dtype == torch.int64
    assert torch.autograd.grad(dist.sum(), a)[0].shape == shape


@pytest.mark.parametrize("dtype", FLOATS)
def test_measures_in_at_least_float32(dtype):
    a, b = (torch.rand(2, 30, 3) * 900).to(dtype).requires_grad_()
    matching = pk.earth_movers_distance(a, b)
    assert matching.dist.dtype == torch.promote_types(dtype, torch.float32)
    assert torch.autograd.grad(matching.dist.sum(), a)[0].dtype == dtype
    assert_near_the_optimum(a.detach(), b.detach(), [result.detach() for result in matching], 1e-3)


def test_gradients():
    a, b = torch.rand(2, 2, 6, 3, dtype=torch.float64).unbind()
    inputs = a.requires_grad_(), b.requires_grad_()
    assert torch.autograd.gradcheck(lambda a, b: pk.earth_movers_distance(a, b).dist, inputs)


@pytest.mark.full
@pytest.mark.parametrize("kind", PAIRS)
def test_ties_start_no_price_war(kind):
    """Each takes under a second of one core."""
    began = time.process_time()
    idx = pk.earth_movers_distance(*PAIRS[kind](4096), tolerance=1e-5).idx
    assert time.process_time() - began < 20
    assert_equal(idx.sort().values, torch.arange(4096))


def test_refuses_bad_arguments():
    a = torch.rand(2, 5, 3)
    with pytest.raises(ValueError, match="xyz1 and xyz2 must have equally many points, got 5 and 4"):
        pk.earth_movers_distance(a, a[:, :4])
    with pytest.raises(ValueError, match=r"xyz2 must have shape \[2, N, 3\], got \[1, 5, 3\]"):
        pk.earth_movers_distance(a, a[:1])
    for tolerance in (0, 9e-7, math.nan):
        with pytest.raises(ValueError, match="tolerance must be at least 1e-06"):
            pk.earth_movers_distance(a, a, tolerance=tolerance)
    large = torch.zeros(65537, 3)
    assert not pk.earth_movers_distance(large[1:], large[1:]).dist.any()
    with pytest.raises(ValueError, match="a cloud must have at most 65536 points, got 65537"):
        pk.earth_movers_distance(large, large)
