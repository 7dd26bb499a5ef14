"""The layer for `pytorch3d._C`, against brute force."""

import math

import pytest
import torch
from torch.testing import assert_close

from compat.point_oracles import cells, either_path, inside, padded, sample  # noqa: F401
from points_kernels.compat import pytorch3d as _C
from points_kernels.compat.pytorch3d import _manhattan
from support.clouds import assert_equal

LENGTHS1, LENGTHS2 = torch.tensor([6, 3, 0, 2]), torch.tensor([40, 2, 5, 0])


def clouds(dims):
    return cells(4, 6, dims), cells(4, 40, dims), LENGTHS1, LENGTHS2


def on(device, tensors):
    return [tensor.to(device) for tensor in tensors]


def pairwise(p1, p2, norm):
    return (p1[:, :, None] - p2[:, None]).abs().pow(norm).sum(3)


def real_slots(slots):
    return (torch.arange(6) < LENGTHS1[:, None])[..., None] & (torch.arange(slots) < LENGTHS2[:, None, None])


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("dims", [2, 3, 9])
def test_knn(device, monkeypatch, dims, norm):
    monkeypatch.setattr(_manhattan, "_VALUES_AT_ONCE", 1000)
    p1, p2, *_ = arguments = clouds(dims)
    dists, idx = pairwise(p1, p2, norm).masked_fill(~real_slots(40), math.inf).sort(dim=2, stable=True)
    expected = [part[..., :4].masked_fill(~real_slots(4), 0) for part in (idx, dists)]
    assert_close(on("cpu", _C.knn_points_idx(*on(device, arguments), norm, 4, -1)), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("norm", [1, 2])
def test_a_real_point_that_is_not_finite_spoils_its_distances(norm):
    p1, p2, *lengths = clouds(3)
    p1[1, 2:] = p2[0, 7] = math.nan
    _, dists = _C.knn_points_idx(p1, p2, *lengths, norm, 3, -1)
    assert dists.isnan().nonzero().tolist() == [[1, 2, 0], [1, 2, 1]]


@pytest.mark.parametrize("dims", [2, 3, 5])
def test_ball_query(device, dims):
    p1, p2, *_ = arguments = clouds(dims)
    found = [inside(p2[b, : LENGTHS2[b]], p1[b, : LENGTHS1[b]], 0.5) for b in range(4)]
    expected = torch.tensor([padded(balls, 5, -1) for balls in padded(found, 6, [])])
    idx, dists = _C.ball_query(*on(device, arguments), 5, 0.5, False)
    assert_equal(idx, expected)
    assert_equal(dists, pairwise(p1, p2, 2).gather(2, expected.clamp(min=0)) * (expected >= 0))


@pytest.mark.parametrize("norm", [1, 2])
def test_gradients_skip_padding(device, norm):
    p1, p2 = (torch.randn(4, points, 3, requires_grad=True) for points in (6, 40))
    idx, grad = torch.randint(-1, 2, (4, 6, 3)), torch.randn(4, 6, 3)
    dists = pairwise(p1, p2, norm).gather(2, idx.clamp(min=0)) * (real_slots(3) & (idx >= 0))
    expected = torch.autograd.grad(dists, [p1, p2], grad)
    p1, p2 = p1.detach(), p2.detach()
    p1[1, 3:] = p2[3] = math.nan
    actual = _C.knn_points_backward(*on(device, [p1, p2, LENGTHS1, LENGTHS2, idx]), norm, grad.to(device))
    assert_close(on("cpu", actual), expected)


def test_the_l1_slope_at_zero_is_the_originals():
    point, one = torch.zeros(1, 1, 1), torch.tensor([1])
    gradients = _C.knn_points_backward(point, point, one, one, point.long(), 1, point + 1)
    assert [gradient.item() for gradient in gradients] == [-1, 1]


@pytest.mark.parametrize("dims", [2, 3, 5])
@pytest.mark.parametrize("width", [-1, 30])
def test_sampling(device, dims, width):
    points, counts, starts = cells(4, 40, dims), torch.tensor([30, 4, 0, 2]), torch.tensor([17, 1, 3, 0])
    picks = [sample(points[0], 30, 17), sample(points[1, :2], 2, 1), [], []]
    actual = _C.sample_farthest_points(*on(device, [points, LENGTHS2, counts, starts]), width)
    assert_equal(actual, torch.tensor(padded(picks, 30, -1)))


def test_packed_and_padded(device):
    rows, starts = torch.randn(7, 2), torch.tensor([0, 3, 3], device=device)
    expected = torch.nn.utils.rnn.pad_sequence(rows.split([3, 0, 4]), batch_first=True)
    assert_equal(_C.packed_to_padded(rows.to(device), starts, 4), expected)
    assert_equal(_C.padded_to_packed(expected.to(device), starts, 7), rows)


def test_bad_input_and_other_kernels_are_named():
    p1, p2, lengths1, lengths2 = clouds(3)
    with pytest.raises(ValueError, match="norm must be 1 or 2"):
        _C.knn_points_idx(p1, p2, lengths1, lengths2, 3, 1, -1)
    with pytest.raises(ValueError, match="lengths1 must be from 0 to the padded length"):
        _C.ball_query(p1, p2, lengths2, lengths2, 1, 1.0, False)
    with pytest.raises(ValueError, match="more than max_size"):
        _C.packed_to_padded(p1[0], torch.tensor([0]), 5)
    with pytest.raises(NotImplementedError, match=r"pytorch3d\._C\.rasterize_meshes is left out"):
        _C.rasterize_meshes(p1)
    assert not hasattr(_C, "no_such_kernel")


@pytest.mark.parametrize("norm", [1, 2])
def test_distances_may_be_edited_after_a_function_returns_them(norm):
    class Search(torch.autograd.Function):
        @staticmethod
        def forward(ctx, p1, *rest):
            return _C.knn_points_idx(p1, *rest, norm, 1, -1)[1]

    p1, *rest = clouds(3)
    dists = Search.apply(p1.requires_grad_(), *rest)
    dists[..., 0].fill_(2)
    assert (dists == 2).all()


def test_l1_neighbours_do_not_wade_through_padding(monkeypatch):
    x, y = (torch.rand(2, 2000, 3) + 3) * (torch.rand(2, 2000, 1) < 0.1), torch.rand(2, 9, 3)
    asked, knn = [], _manhattan.knn
    monkeypatch.setattr(_manhattan, "knn", lambda x, y, k, **ids: asked.append(k) or knn(x, y, k, **ids))
    dist, idx = torch.cdist(y, x, p=1).sort(stable=True)
    torch.testing.assert_close(tuple(_manhattan.nearest_by_l1(x, y, 2)), (idx[..., :2], dist[..., :2]))
    assert max(asked) < 100
