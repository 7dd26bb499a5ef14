"""The pointnet2_ops layer and `pointnet2_batch_cuda`, against brute force."""

import math

import pytest
import torch
from torch.testing import assert_close

from compat.point_oracles import cells, either_path, inside, nearest, padded, sample  # noqa: F401
from points_kernels.compat._common import pointnet2_batch as batch_cuda
from points_kernels.compat.pointnet2_ops import _ext
from points_kernels.compat.pointnet2_ops import pointnet2_modules as modules
from points_kernels.compat.pointnet2_ops import pointnet2_utils as utils
from support import oracles
from support.clouds import assert_equal


def picks_of(xyz, count):
    return torch.tensor([sample(cloud, count, eligible=cloud.square().sum(1) > 1e-3) for cloud in xyz]).int()


def balls_of(xyz, centres, radius, slots):
    found = [inside(x, y, radius) for x, y in zip(xyz, centres, strict=True)]
    return torch.tensor(
        [[padded([hits], slots, [*hits, 0][0])[0] for hits in cloud] for cloud in found]
    ).int()


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("count", [0, 5, 20, 30])
def test_sampling_passes_over_the_origin_and_repeats(device, count):
    xyz = torch.stack(
        [cells(20, 3, side=2), 1 + torch.rand(20, 3), 0.01 * torch.rand(20, 3), torch.rand(20, 3)]
    )
    xyz[0, :2] = xyz[3, 7:12] = 0
    for clouds in (xyz, xyz[1:2], xyz[:1] + 1):
        assert_equal(utils.furthest_point_sample(clouds.to(device), count), picks_of(clouds, count))
    out = torch.empty(4, count, dtype=torch.int32, device=device)
    batch_cuda.furthest_point_sampling_wrapper(4, 20, count, xyz.to(device), None, out)
    assert out.tolist() == [sample(cloud, count) for cloud in xyz]


def test_a_point_that_is_not_finite_hides_no_repeat():
    xyz = torch.tensor([[[1, 1, 1], [2, 2, 2], [2, 2, 2], [math.nan, 1, 1]]])
    assert utils.furthest_point_sample(xyz, 4).tolist() == [[0, 1, 0, 0]]


def test_balls_are_strict_and_repeat_their_first_hit(device):
    xyz, centres = cells(2, 30, 3), cells(2, 9, 3, side=7)
    expected = balls_of(xyz, centres, 0.5, 6)
    xyz, centres = xyz.to(device), centres.to(device)
    assert_equal(utils.ball_query(0.5, 6, xyz, centres), expected)
    out = torch.zeros_like(expected, device=device)
    batch_cuda.ball_query_wrapper(2, 30, 9, 0.5, 6, centres, xyz, out)
    assert_equal(out, expected)


@pytest.mark.parametrize("points", [2, 12])
def test_three_nn(device, points):
    unknown, known = cells(1, 7, 3), cells(1, points, 3)
    expected = torch.tensor([padded(nearest(known[0], unknown[0], 3), 3, 0)])
    dist2 = (unknown[:, :, None] - known[0, expected]).square().sum(3)
    dist2[..., points:] = math.inf
    dist, idx = utils.three_nn(unknown.to(device), known.to(device))
    assert_close((dist.cpu(), idx.cpu()), (dist2.sqrt(), expected.int()))
    outs = torch.empty_like(dist), torch.empty_like(idx)
    batch_cuda.three_nn_wrapper(1, 7, points, unknown.to(device), known.to(device), *outs)
    assert_close([out.cpu() for out in outs], [dist2, expected.int()])


@pytest.mark.parametrize("name", ["gather_points", "group_points", "three_interpolate"])
def test_the_compiled_modules_move_features_and_gradients(device, name):
    features = torch.randn(2, 4, 6, requires_grad=True)
    idx = torch.randint(6, (2, 5) if name == "gather_points" else (2, 5, 3), dtype=torch.int32)
    interpolates = name == "three_interpolate"
    rest = [idx, torch.rand(2, 5, 3)] if interpolates else [idx]
    expected = (oracles.interpolate if interpolates else oracles.group)(features, *rest)
    grad = torch.randn_like(expected)
    [expected_grad] = torch.autograd.grad(expected, features, grad)
    features, grad, *rest = (tensor.detach().to(device) for tensor in (features, grad, *rest))
    assert_close(getattr(_ext, name)(features, *rest).cpu(), expected)
    assert_close(getattr(_ext, f"{name}_grad")(grad, *rest, 6).cpu(), expected_grad)

    sizes = (2, 4, 6, *expected.shape[2:])
    out, sums = torch.empty_like(grad), torch.ones_like(features)
    getattr(batch_cuda, f"{name}_wrapper")(*sizes, features, *rest, out)
    getattr(batch_cuda, f"{name}_grad_wrapper")(*((2, 4, 5, 6) if interpolates else sizes), grad, *rest, sums)
    assert_close([out.cpu(), sums.cpu()], [expected, expected_grad + 1])


def test_interpolation_weights_get_a_zero_gradient():
    weight = torch.rand(1, 2, 3, requires_grad=True)
    utils.three_interpolate(torch.rand(1, 2, 4), torch.randint(4, (1, 2, 3)), weight).sum().backward()
    assert_equal(weight.grad, torch.zeros(1, 2, 3))


def test_set_abstraction(device):
    widths = [[2, 4, 5], [2, 3]]
    module = modules.PointnetSAModuleMSG(4, [0.3, 0.5], [3, 6], widths).eval()
    assert widths == [[5, 4, 5], [5, 3]]
    weights = [key.removesuffix(".weight") for key in module.state_dict() if key.endswith("weight")]
    assert weights == ["mlps.0.0", "mlps.0.1", "mlps.0.3", "mlps.0.4", "mlps.1.0", "mlps.1.1"]
    xyz, features = cells(2, 20, 3), torch.randn(2, 2, 20)
    centres = oracles.group(xyz.mT, picks_of(xyz, 4))
    scales = []
    for mlp, radius, slots in zip(module.mlps, [0.3, 0.5], [3, 6], strict=True):
        idx = balls_of(xyz, centres.mT, radius, slots)
        groups = torch.cat([oracles.group(xyz.mT, idx) - centres[..., None], oracles.group(features, idx)], 1)
        scales.append(mlp(groups).amax(3))
    actual = module.to(device)(xyz.to(device), features.to(device))
    assert_close([part.cpu() for part in actual], [centres.mT, torch.cat(scales, 1)])


def test_groups_without_positions_features_or_centres():
    xyz, features = cells(1, 6, 3), torch.randn(1, 2, 6)
    idx = balls_of(xyz, xyz, 0.5, 2)
    assert_equal(utils.QueryAndGroup(0.5, 2, use_xyz=False)(xyz, xyz, features), oracles.group(features, idx))
    assert_equal(utils.QueryAndGroup(0.5, 2)(xyz, xyz), oracles.group(xyz.mT, idx) - xyz.mT[..., None])
    module = modules.PointnetSAModule([2, 3], bn=False)
    centres, pooled = module(xyz, features)
    assert centres is None and list(module.state_dict()) == ["mlps.0.0.weight", "mlps.0.0.bias"]
    assert_close(pooled, module.mlps[0](torch.cat([xyz.mT, features], 1)[:, :, None]).amax(3))


def test_feature_propagation(device):
    module = modules.PointnetFPModule([3, 4]).eval()
    unknown, known, skip, features = (
        torch.rand(2, 7, 3),
        torch.rand(2, 5, 3),
        torch.randn(2, 1, 7),
        torch.randn(2, 2, 5),
    )
    dist, idx = torch.cdist(unknown, known).topk(3, largest=False)
    carried = oracles.interpolate(features, idx, dist.reciprocal() / dist.reciprocal().sum(2, True))
    expected = [
        module.mlp(torch.cat([part, skip], 1)[..., None])[..., 0]
        for part in (carried, features[..., :1].repeat(1, 1, 7))
    ]
    unknown, known, skip, features, module = (
        item.to(device) for item in (unknown, known, skip, features, module)
    )
    assert_close(module(unknown, known, skip, features).cpu(), expected[0])
    assert_close(module(unknown, None, skip, features[..., :1]).cpu(), expected[1])


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="clouds with no points"):
        utils.furthest_point_sample(torch.zeros(1, 0, 3), 2)
    with pytest.raises(ValueError, match=r"xyz must have shape \[B, N, 3\]"):
        utils.ball_query(1, 2, torch.zeros(1, 3, 5), torch.zeros(1, 3, 5))
    with pytest.raises(ValueError, match=r"out must have shape \[1, 2\]"):
        batch_cuda.furthest_point_sampling_wrapper(1, 4, 2, torch.zeros(1, 4, 3), None, torch.zeros(3, 2))
