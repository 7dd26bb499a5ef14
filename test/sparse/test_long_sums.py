"""Statistics of a large cloud are as accurate as those of a small one."""

import copy

import pytest
import torch

from points_kernels import sparse
from points_kernels.nn import convert_sync_batchnorm
from support.routes import ROUTES

ROWS = 1_000_000


@pytest.fixture(scope="module")
def sites():
    coords = torch.arange(ROWS)[:, None] * torch.tensor([0, 1, 0, 0])
    coords[::1000, 0] = 2
    return sparse.SparseTensor(torch.empty(ROWS, 0), coords)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_global_pool(sites, reduce):
    pooled = sparse.global_pool(sites.with_feats(torch.full((ROWS, 1), 0.1)), reduce)
    expected = torch.tensor([[99_900.0], [0], [100]] if reduce == "sum" else [[0.1], [0], [0.1]])
    torch.testing.assert_close(pooled, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("norm", [sparse.InstanceNorm(2), sparse.GroupNorm(1, 2)], ids=["instance", "group"])
def test_norms_and_their_gradients(sites, norm):
    feats, results = torch.randint(2, (ROWS, 2)) + 5.1, []
    for dtype in torch.float32, torch.float64:
        leaf = feats.to(dtype, copy=True).requires_grad_()
        out = norm(sites.with_feats(leaf)).feats
        results.append([out, *torch.autograd.grad(out.sum() * 0.1, leaf)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize(
    "norm",
    [sparse.BatchNorm(2), sparse.BatchNorm(2, momentum=None), convert_sync_batchnorm(sparse.BatchNorm(2))],
    ids=["fused", "plain", "synchronised"],
)
def test_batch_norm_far_from_zero(sites, norm):
    feats = torch.randn(ROWS, 2) + 100
    exact = feats.double() - feats.double().mean(0)
    exact = exact / (exact.square().mean(0) + 1e-5).sqrt()
    torch.testing.assert_close(norm(sites.with_feats(feats)).feats.double(), exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("route", ROUTES)
def test_a_hooked_batch_norm_far_from_zero(route):
    feats, layer, seen = (torch.randn(50_000, 2) / 10 + 100.3).requires_grad_(), sparse.BatchNorm(2), []
    reference = copy.deepcopy(layer.norm).double()
    layer.norm.register_forward_hook(lambda _, inputs, out: seen.append(out))
    with route():
        out = layer(
            sparse.SparseTensor(feats, torch.arange(len(feats))[:, None] * torch.tensor([0, 1, 0, 0]))
        ).feats
    exact, grad = reference(feats.double()), torch.randn_like(feats)
    results = [(y, torch.autograd.grad(y, feats, grad.to(y))) for y in (out, exact)]
    torch.testing.assert_close(*results, rtol=0, atol=3e-4, check_dtype=False)
    torch.testing.assert_close(layer.norm.state_dict(), reference.float().state_dict())
    assert len(seen) == 1 and seen[0] is out
