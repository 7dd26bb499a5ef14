import pytest
import torch
from torch.nn.functional import grid_sample, one_hot
from torch.testing import assert_close

from points_kernels.compat import pvcnn
from support.clouds import assert_equal


def assert_same_with_gradient(actual, backward, expected, features):
    grad = torch.randn_like(expected)
    assert_close(actual.cpu(), expected)
    assert_close(backward(grad.to(actual.device)).cpu(), torch.autograd.grad(expected, features, grad)[0])


def all_dist2(a, b):
    return (a[..., None] - b[:, :, None]).square().sum(1)


def test_sampling_and_ball_query(device):
    coords = torch.rand(2, 3, 30) * 0.01  # which some copies of PointNet++ would pass over
    dist2, picks = all_dist2(coords, coords), torch.zeros(2, 1, dtype=torch.int64)
    for _ in range(5):
        nearest = dist2.take_along_dim(picks[..., None], 1).amin(1)
        picks = torch.cat([picks, nearest.argmax(1, keepdim=True)], 1)
    assert_equal(pvcnn.furthest_point_sampling(coords.to(device), 6), picks.int())

    centres = torch.rand(2, 3, 9) * 0.015
    balls = [
        row.nonzero()[:, 0].tolist() or [0] for row in all_dist2(centres, coords).flatten(0, 1) < 0.004**2
    ]
    expected = torch.tensor([(ball + ball[:1] * 4)[:4] for ball in balls]).view(2, 9, 4).int()
    assert_equal(pvcnn.ball_query(centres.to(device), coords.to(device), 0.004, 4), expected)


@pytest.mark.parametrize(("name", "shape"), [("gather_features", (2, 5)), ("grouping", (2, 5, 3))])
def test_gathering(device, name, shape):
    features, idx = torch.rand(2, 4, 7, requires_grad=True), torch.randint(7, shape)
    expected = torch.stack([features[cloud][:, idx[cloud]] for cloud in range(2)])
    forward, backward = (getattr(pvcnn, f"{name}_{way}") for way in ("forward", "backward"))
    idx = idx.int().to(device)
    actual = forward(features.to(device), idx)
    assert_same_with_gradient(actual, lambda grad: backward(grad, idx, 7), expected, features)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_interpolation(device, count):
    centres, features = torch.rand(2, 3, count), torch.rand(2, 4, count, requires_grad=True)
    points = torch.cat([centres, torch.rand(2, 3, 11)], 2)
    dist2 = all_dist2(points, centres).clamp(min=1e-10)
    weights = (dist2 <= dist2.topk(min(3, count), largest=False).values[..., -1:]) / dist2
    expected = features @ (weights / weights.sum(2, keepdim=True)).mT
    inputs = (tensor.to(device) for tensor in (points, centres, features))
    actual, idx, weights = pvcnn.three_nearest_neighbors_interpolate_forward(*inputs)
    assert idx.shape == weights.shape == (2, 3, count + 11) and idx.dtype == torch.int32
    backward = pvcnn.three_nearest_neighbors_interpolate_backward
    assert_same_with_gradient(actual, lambda grad: backward(grad, idx, weights, count), expected, features)


def test_voxelization(device):
    features, coords = torch.rand(2, 4, 40, requires_grad=True), torch.randint(3, (2, 3, 40))
    voxels = 9 * coords[:, 0] + 3 * coords[:, 1] + coords[:, 2]
    members = one_hot(voxels, 27).float()
    expected = features @ members / members.sum(1, keepdim=True).clamp(min=1)
    actual, *kept = pvcnn.avg_voxelize_forward(features.to(device), coords.int().to(device), 3)
    assert_close(kept, [voxels.int(), members.sum(1).int()], check_device=False)
    assert_same_with_gradient(
        actual, lambda grad: pvcnn.avg_voxelize_backward(grad, *kept), expected, features
    )


def test_devoxelization(device):
    features = torch.rand(2, 5, 64, requires_grad=True)
    coords = (torch.rand(2, 3, 40) * 5 - 1).clamp(0, 3)  # many are on the grid's faces
    grid = (coords.flip(1).mT / 1.5 - 1)[:, None, None]
    expected = grid_sample(features.view(2, 5, 4, 4, 4), grid, align_corners=True).flatten(2)
    actual, idx, weights = pvcnn.trilinear_devoxelize_forward(4, True, coords.to(device), features.to(device))
    assert idx.shape == weights.shape == (2, 8, 40) and idx.dtype == torch.int32
    backward = pvcnn.trilinear_devoxelize_backward
    assert_same_with_gradient(actual, lambda grad: backward(grad, idx, weights, 4), expected, features)


def test_points_must_be_in_the_grid():
    with pytest.raises(ValueError, match="coords must be from 0 to 1, got 2"):
        pvcnn.avg_voxelize_forward(torch.rand(1, 1, 1), torch.tensor([[[0], [0], [2]]]), 2)
    with pytest.raises(ValueError, match=r"coords must be from 0 to 1, got 1\.5"):
        pvcnn.trilinear_devoxelize_forward(2, False, torch.tensor([[[0], [0], [1.5]]]), torch.rand(1, 1, 8))
