"""Clouds of 20 million points, and features past 2³¹ bytes. Each test needs up to 10 GB of memory."""

import pytest
import torch

import points_kernels as pk
from points_kernels import sparse
from support import oracles
from support.clouds import assert_equal
from support.hardware import REAL_GPU

pytestmark = pytest.mark.slow

POINTS = 20_000_000
ROWS, CHANNELS = 2**21 + 64, 256  # in float32, row 2²¹ starts at byte 2³¹


@pytest.fixture(params=["cpu", *REAL_GPU])
def device(request):
    """Emulation would take days."""
    return torch.device(request.param)


def test_sampling_twenty_million_points(device):
    points = torch.rand(POINTS, 3)
    picks = pk.furthest_point_sample(points.to(device), 512).cpu()
    assert picks.min() >= 0 and len(picks.unique()) == 512
    assert_equal(picks[:8], oracles.furthest_point_sample(points, 8))


def test_searching_twenty_million_points(device):
    x, y = torch.rand(POINTS, 3), torch.rand(4096, 3)
    y[-1] = x[-1]
    on_device = x.to(device), y.to(device)
    nearest, balls = pk.knn(*on_device, 8), pk.ball_query(0.01, 200, *on_device)
    lists = pk.radius_search(*on_device, 0.01)
    for row in 0, 4095:
        inside, dist2 = oracles.search(x, y[row, None], 200, 0.01, False)
        hits = inside[inside >= 0]
        assert_equal(balls.idx[row], inside[0])
        assert_equal(lists.idx[lists.offsets[row] : lists.offsets[row + 1]], hits)
        assert_equal(nearest.idx[row], hits[dist2[inside >= 0].argsort(stable=True)[:8]])
    assert_equal(pk.knn(on_device[1], on_device[0], 1).idx[-99:], oracles.search(y, x[-99:], 1)[0])


def test_voxelising_and_convolving_twenty_million_points(device):
    points, side = torch.rand(POINTS, 3), 256
    x, inverse = sparse.SparseTensor.from_points(
        points.to(device), torch.ones(POINTS, 1, device=device), 1 / side
    )
    cells, coords = (points * side).int(), x.coords[:, 1:].cpu()
    assert torch.equal(coords[inverse.cpu()], cells)
    grid = torch.zeros(side, side, side).index_put_(tuple(cells.T), torch.ones(()))
    assert torch.equal(coords, grid.nonzero().int())
    for axis in range(3):  # a box filter, one axis at a time
        grid = torch.nn.functional.pad(grid.movedim(axis, 2), (1, 1)).unfold(2, 3, 1).sum(3).movedim(2, axis)
    out = sparse.conv3d(x, torch.ones(3, 3, 3, 1, 1, device=device))
    assert torch.equal(out.feats[:, 0].cpu(), grid[tuple(coords.T)])


def numbered_rows(device):
    """Every value is its row's number."""
    return torch.arange(ROWS, dtype=torch.float32, device=device)[:, None].repeat(1, CHANNELS)


def assert_rows_hold(features, expected):
    assert all(torch.equal(extreme.cpu(), expected.float()) for extreme in features.detach().aminmax(dim=1))


@pytest.mark.parametrize("dense", [False, True], ids=["packed", "dense"])
@pytest.mark.parametrize("op", ["gather", "interpolate"])
def test_moving_features_past_two_gibibytes(device, op, dense):
    features, backwards = numbered_rows(device), torch.arange(ROWS).flip(0)
    features = (features.T.contiguous()[None] if dense else features).requires_grad_()
    idx = (backwards[None] if dense else backwards).to(device)
    if op == "gather":
        out = pk.gather_operation(features, idx)
    else:
        out = pk.three_interpolate(features, idx[..., None], torch.ones_like(idx[..., None]).float())
    assert_rows_hold(out[0].T if dense else out, backwards)
    [grad] = torch.autograd.grad(out, features, out)
    assert torch.equal(grad, features)


def test_scattering_features_past_two_gibibytes(device):
    backwards = torch.arange(ROWS).flip(0)
    assert_rows_hold(pk.scatter(numbered_rows(device), backwards.to(device), ROWS), backwards)


@pytest.mark.parametrize("groups", [1, CHANNELS])
def test_convolving_features_past_two_gibibytes(device, groups):
    rows, feats = torch.arange(ROWS), numbered_rows(device).requires_grad_()
    weight = torch.zeros(2, 1, 1, CHANNELS // groups, CHANNELS, device=device)
    weight[1] = torch.eye(CHANNELS) if groups == 1 else 1  # each row takes the next one's features
    x = sparse.SparseTensor(feats, (rows[:, None] * torch.tensor([0, 1, 0, 0])).to(device))
    out = sparse.conv3d(x, weight.requires_grad_(), groups=groups).feats
    assert_rows_hold(out, rows.roll(-1))
    grad = torch.zeros_like(out)
    grad[-2] = 1
    feats_grad, weight_grad = torch.autograd.grad(out, [feats, weight], grad)
    assert_rows_hold(feats_grad, rows == ROWS - 1)
    assert (weight_grad[0] == ROWS - 2).all() and (weight_grad[1] == ROWS - 1).all()
