import math

import pytest
import torch

import points_kernels as pk
from support.clouds import FLOATS, assert_equal, batch_of


def chamfer(a, b):
    dist2 = (a[:, None] - b).square().sum(-1)
    return dist2.amin(0).mean() + dist2.amin(1).mean() if dist2.numel() else dist2.sum()


def assert_same_loss_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual.cpu(), expected)
    weights = torch.rand_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (actual.cpu(), expected)))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_dense(device, reduction):
    a, b = torch.rand(3, 40, 3, requires_grad=True), torch.rand(3, 25, 3, requires_grad=True)
    losses = torch.stack([chamfer(*pair) for pair in zip(a, b, strict=True)])
    actual = pk.chamfer_dist(a.to(device), b.to(device), reduction=reduction)
    expected = losses if reduction == "none" else getattr(losses, reduction)()
    assert_same_loss_and_gradients(actual, expected, (a, b))


@pytest.mark.parametrize("batch_size", [None, 7])
def test_packed_with_empty_clouds(device, batch_size):
    ids_a, ids_b = batch_of([20, 0, 7, 3]), batch_of([9, 4, 0, 30, 2])
    a, b = (torch.rand(len(ids), 3, requires_grad=True) for ids in (ids_a, ids_b))
    expected = torch.stack([chamfer(a[ids_a == id], b[ids_b == id]) for id in range(batch_size or 5)])
    options = {"batch1": ids_a.to(device), "batch2": ids_b.to(device), "batch_size": batch_size}
    actual = pk.chamfer_dist(a.to(device), b.to(device), reduction="none", **options)
    assert_same_loss_and_gradients(actual, expected, (a, b))


@pytest.mark.parametrize("packed", [False, True])
def test_ignores_only_all_zero_points(device, packed):
    a, b = torch.randn(2, 2, 12, 3)
    a[0, 4:], b[1, :7], a[1, 0] = 0, 0, torch.tensor([1.0, -1, 0])
    a.requires_grad_(), b.requires_grad_()
    expected = torch.stack([chamfer(a[0, :4], b[0]), chamfer(a[1], b[1, 7:])]).mean()
    ids = batch_of([12, 12]).to(device)
    clouds = [t.to(device).flatten(0, int(packed)) for t in (a, b)]
    actual = pk.chamfer_dist(*clouds, True, **({"batch1": ids, "batch2": ids} if packed else {}))
    assert_same_loss_and_gradients(actual, expected, (a, b))


@pytest.mark.parametrize("dtype", FLOATS)
def test_measures_in_at_least_float32(device, dtype):
    a, b = (torch.rand(2, 30, 3) * 900).to(dtype).requires_grad_()
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        actual = pk.chamfer_dist(a.to(device), b.to(device))
    torch.testing.assert_close(actual.cpu(), chamfer(a.to(wide), b.to(wide)))
    assert torch.autograd.grad(actual, a)[0].dtype == dtype


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_point_spoils_its_own_cloud(device, value):
    a, b = torch.rand(2, 2, 5, 3)
    a[1, 2, 0] = value
    assert pk.chamfer_dist(a.to(device), b.to(device), reduction="none").isnan().tolist() == [False, True]


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3)])
def test_empty_input(device, shape):
    b = torch.rand(shape[0], 4, 3, requires_grad=True)
    loss = pk.chamfer_dist(torch.rand(shape).to(device), b.to(device))
    assert loss == 0
    assert_equal(torch.autograd.grad(loss, b)[0], torch.zeros_like(b))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch1": batch_of([4])}, "both batch1 and batch2"),
        ({"batch1": batch_of([4]), "batch2": batch_of([2, 2]).flip(0)}, "batch2 must ascend from 0.*got 0"),
        ({"reduction": "max"}, "reduction must be one of"),
        ({"batch_size": 2}, "batch_size must match the 1 clouds given, got 2"),
        ({"batch1": batch_of([2, 2]), "batch2": batch_of([4]), "batch_size": 1}, "below batch_size 1, got 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=f"chamfer_dist: .*{message}"):
        pk.chamfer_dist(torch.rand(4, 3), torch.rand(4, 3), **options)
