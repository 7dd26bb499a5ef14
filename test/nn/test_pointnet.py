import math

import pytest
import torch

from points_kernels.nn import FeaturePropagation, SetAbstraction
from support import oracles
from support.clouds import FLOATS, assert_equal


def by_hand(mlp, rows):
    """The layers in evaluation mode, with the norms as they start."""
    for linear in mlp.linears:
        rows = (rows @ linear.weight.cpu().T / math.sqrt(1 + 1e-5)).relu()
    return rows


def abstract(layer, xyz, features):
    centres = xyz[oracles.furthest_point_sample(xyz.detach(), layer.npoint)]
    scales = []
    for mlp, radius, nsample in zip(layer.mlps, layer.radii, layer.nsamples, strict=True):
        balls = [
            row[row >= 0] for row in oracles.search(xyz.detach(), centres.detach(), nsample, radius, False)[0]
        ]
        inputs = [
            torch.cat([(xyz[b] - c) / radius, features.T[b]], 1) for b, c in zip(balls, centres, strict=True)
        ]
        scales.append(torch.stack([by_hand(mlp, rows).amax(0) for rows in inputs]))
    return centres, torch.cat(scales, 1).T


def assert_same_values_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual.cpu(), expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (actual.cpu(), expected)))


def test_set_abstraction_at_two_scales(device):
    xyz, features = (
        torch.rand(2, 60, 3).double().requires_grad_(),
        torch.randn(2, 4, 60).double().requires_grad_(),
    )
    layer = SetAbstraction(4, 7, [0.2, 0.5], [4, 6], [[5], [8, 6]]).double().eval().to(device)
    centres, out = layer(xyz.to(device), features.to(device))
    expected = [abstract(layer, *cloud) for cloud in zip(xyz, features, strict=True)]
    assert_equal(centres, torch.stack([cloud[0] for cloud in expected]))
    assert_same_values_and_gradients(out, torch.stack([cloud[1] for cloud in expected]), (xyz, features))
    assert layer.out_channels == 11


def test_pooling_a_whole_cloud_skips_non_finite_points(device):
    xyz, layer = torch.rand(2, 30, 3), SetAbstraction(0, None, None, None, [[8]]).eval().to(device)
    xyz[:, 0, 1] = math.nan
    centres, out = layer(xyz.to(device), None)
    assert_equal(centres, torch.zeros(2, 1, 3))
    torch.testing.assert_close(out.cpu(), by_hand(layer.mlps[0], xyz[:, 1:]).amax(1)[..., None])


@pytest.mark.parametrize(("coarse", "channels"), [(9, 2), (1, 0)])
def test_feature_propagation(device, coarse, channels):
    xyz, coarse_xyz = torch.rand(2, 40, 3).double(), torch.rand(2, coarse, 3).double()
    skip, features = (
        torch.randn(2, channels, 40).double(),
        torch.randn(2, 5, coarse).double().requires_grad_(),
    )
    layer = FeaturePropagation(5 + channels, [6, 4]).double().eval().to(device)
    dist, idx = torch.cdist(xyz, coarse_xyz).topk(min(3, coarse), largest=False)
    carried = oracles.interpolate(features, idx, dist**-2 / (dist**-2).sum(2, keepdim=True))
    out = layer(
        xyz.to(device), skip.to(device) if channels else None, coarse_xyz.to(device), features.to(device)
    )
    assert_same_values_and_gradients(out, by_hand(layer.mlp, torch.cat([carried, skip], 1).mT).mT, features)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("autocast", [False, True])
def test_far_away_positions_keep_their_precision(device, dtype, autocast):
    xyz, features = (torch.randint(64, (1, 50, 3)) / 64).to(device), torch.randn(1, 2, 50).to(device, dtype)
    layer = SetAbstraction(2, 5, [0.5], [8], [[4]]).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        near, far = layer(xyz, features), layer(xyz.double() + 6e6, features)
    assert_equal(far[0], near[0].cpu().double() + 6e6)
    assert_equal(far[1], near[1].cpu())
    assert far[1].dtype == (torch.bfloat16 if autocast else torch.float32)


XYZ = torch.rand(1, 9, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SetAbstraction(1, 4, [1, 2], [8], [[4]]), "radii must have 1 entries, got 2"),
        (lambda: SetAbstraction(1, 4, [0], [8], [[4]]), "radii must be above 0"),
        (lambda: SetAbstraction(1, 4, [1], [8], [[]]), r"mlps\[0\] must have one or more entries, got 0"),
        (lambda: SetAbstraction(1, 4, [1], [8], [[4]])(XYZ), "features must have 1 channels, got 0"),
        (lambda: FeaturePropagation(4, [4])(XYZ, XYZ.mT, XYZ, XYZ.mT), "total 4 channels, got 3 and 3"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_single_point_trains_on_the_running_statistics():
    xyz, features = torch.rand(1, 1, 3), torch.rand(1, 2, 1)
    pool, propagate = SetAbstraction(2, None, None, None, [[8]]), FeaturePropagation(2, [8])
    trained = pool(xyz, features), propagate(xyz, None, xyz, features)
    evaluated = pool.eval()(xyz, features), propagate.eval()(xyz, None, xyz, features)
    torch.testing.assert_close(trained, evaluated)
