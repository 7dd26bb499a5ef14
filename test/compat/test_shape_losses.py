"""The `chamfer` and `emd` layers."""

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.testing import assert_close

from points_kernels.compat import chamfer, emd
from points_kernels.compat.chamfer import grnet, in_place
from points_kernels.compat.emd import soft
from support.clouds import assert_equal


def clouds(n, m, dims=3, dtype=torch.float32):
    return [torch.rand(2, count, dims, dtype=dtype, requires_grad=True) for count in (n, m)]


def all_dist2(a, b):
    return (a[:, :, None] - b[:, None]).square().sum(3)


def on(device, *tensors):
    return [tensor.detach().to(device) for tensor in tensors]


@pytest.mark.parametrize("dims", [2, 3, 6])
def test_chamfer_in_both_forms(device, dims):
    a, b = clouds(30, 17, dims)
    (dist1, idx1), (dist2, idx2) = all_dist2(a, b).min(2), all_dist2(a, b).min(1)
    expected, weights = [dist1, dist2, idx1.int(), idx2.int()], [torch.randn(2, 30), torch.randn(2, 17)]
    grads = list(torch.autograd.grad([dist1, dist2], [a, b], weights))
    a, b, *weights = on(device, a, b, *weights)

    results = chamfer.forward(a, b)
    assert_close(results, expected, check_device=False)
    assert_close(chamfer.backward(a, b, *results[2:], *weights), grads, check_device=False)

    outs, sums = [torch.zeros_like(result) for result in results], [torch.ones_like(a), torch.ones_like(b)]
    assert in_place.forward(a, b, *outs) == in_place.backward(a, b, *sums, *weights, *outs[2:]) == 1
    assert_close([outs, sums], [expected, [grad + 1 for grad in grads]], check_device=False)


def test_chamfer_of_empty_and_non_finite_clouds():
    a, none = torch.rand(1, 4, 3), torch.rand(1, 0, 3)
    dist1, dist2, *idx = chamfer.forward(a, none)
    assert_equal(dist1, torch.zeros(1, 4))
    assert_equal(chamfer.backward(a, none, *idx, dist1 + 1, dist2)[0], torch.zeros(1, 4, 3))
    dist1, _, idx1, _ = chamfer.forward(torch.full((1, 1, 3), torch.nan), a)
    assert dist1.isnan().all() and idx1.tolist() == [[0]]


def test_what_is_refused():
    a = torch.rand(1, 4, 3)
    with pytest.raises(ValueError, match=r"a result must have shape \[1, 4\], got \[2, 4\]"):
        in_place.forward(a, a, *torch.zeros(4, 2, 4))
    with pytest.raises(NotImplementedError, match="GRNet"):
        grnet.forward(a)


@pytest.mark.parametrize("eps", [0.05, 1e-4, 0])
def test_the_auction(eps):
    a, b = clouds(50, 50)
    dist2, assignment = torch.zeros(2, 50), torch.zeros(2, 50, dtype=torch.int32)
    assert emd.forward(a, b, dist2, assignment, *[torch.zeros(1)] * 10, eps, 50) == 1
    assert_equal(assignment.sort().values, torch.arange(50).int().expand(2, -1))
    expected = all_dist2(a, b).gather(2, assignment[..., None].long())[..., 0]
    assert_close(dist2, expected)
    for found, costs in zip(dist2.sqrt(), all_dist2(a, b).detach().sqrt(), strict=True):
        assert found.mean() <= costs[linear_sum_assignment(costs)].mean() + max(min(eps, 1e-3), 1e-6)

    weights, grad = torch.randn(2, 50), torch.zeros(2, 50, 3)
    emd.backward(a, b, grad, weights, assignment)
    assert_close(grad, torch.autograd.grad(expected, a, weights)[0])


def soft_matching(dist2):
    """In terms of each side's ratios, one point at a time."""
    n, m = dist2.shape
    left, right = np.full(n, 1 if n >= m else m // n, float), np.full(m, n // m if n >= m else 1, float)
    match = np.zeros((m, n))
    for power in range(7, -3, -1):
        kernel = np.exp(dist2 * (0 if power == -2 else -(4.0**power)))
        left_ratios, right_ratios = left / (1e-9 + kernel @ right), np.zeros(m)
        for j in range(m):
            offered = kernel[:, j] @ left_ratios * right[j]
            right_ratios[j] = min(right[j] / (offered + 1e-9), 1) * right[j]
            right[j] = max(0, right[j] - offered)
        for i in range(n):
            shares = kernel[i] * left_ratios[i] * right_ratios
            match[:, i] += shares
            left[i] = max(0, left[i] - shares.sum())
    return torch.from_numpy(match)


@pytest.mark.parametrize(("n", "m"), [(20, 20), (9, 31), (25, 12)])
@pytest.mark.parametrize("pairs_at_once", [1, 2**22])
def test_the_soft_matching(monkeypatch, n, m, pairs_at_once):
    monkeypatch.setattr(soft, "_PAIRS_AT_ONCE", pairs_at_once)
    a, b = clouds(n, m, dtype=torch.float64)
    match = soft.approxmatch_forward(a, b)
    assert_close(match, torch.stack([soft_matching(dist2) for dist2 in all_dist2(a, b).detach().numpy()]))
    cost, weights = (all_dist2(b, a) * match).sum((1, 2)), torch.randn(2, dtype=torch.float64)
    assert_close(soft.matchcost_forward(a, b, match), cost)
    assert_close(soft.matchcost_backward(weights, a, b, match), torch.autograd.grad(cost, [a, b], weights))


def test_the_soft_matching_keeps_float32_under_autocast():
    a, b = clouds(20, 20)
    with torch.autocast("cpu", torch.bfloat16):
        match = soft.approxmatch_forward(a, b)
    assert_equal(match, soft.approxmatch_forward(a, b))
    assert_close(match.sum(1), torch.ones(2, 20), rtol=0, atol=1e-4)
