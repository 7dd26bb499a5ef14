"""PointNet++ on packed clouds, against the dense layers that test_pointnet.py holds to an oracle."""

import copy
import math

import pytest
import torch

from points_kernels.models import PointNet2Segmenter
from points_kernels.nn import FeaturePropagation, SetAbstraction
from support.clouds import assert_equal, batch_of, lattice


def segmenter():
    return PointNet2Segmenter(2, 4, npoints=(20, 6), radii=(0.15, 0.4), channels=(8, 12), nsample=6).double()


def rows_of(dense):
    return dense.mT.flatten(0, 1)


def equal_clouds(device):
    xyz = torch.stack([lattice(50) for _ in range(3)])
    xyz[1, 0] = math.nan
    features = torch.randn(3, 2, 50).double().to(device).requires_grad_()
    return xyz.to(device), features, batch_of([50] * 3).to(device)


def assert_same_training(model, dense_call, packed_call, features):
    def step(model, call):
        out = call(model)
        return out, torch.autograd.grad(out.sin().sum(), [features, *model.parameters()]), model.state_dict()

    twin = copy.deepcopy(model)
    torch.testing.assert_close(step(model, packed_call), step(twin, lambda model: rows_of(dense_call(model))))


def test_the_segmenter_trains_alike_on_equal_clouds(device):
    xyz, features, batch = equal_clouds(device)
    packed = xyz.flatten(0, 1), rows_of(features), batch
    assert_same_training(segmenter().to(device), lambda m: m(xyz, features), lambda m: m(*packed), features)


@pytest.mark.parametrize("npoint", [7, None])
def test_set_abstraction_trains_alike_on_equal_clouds(device, npoint):
    xyz, features, batch = equal_clouds(device)
    layer = SetAbstraction(2, npoint, [0.1, 0.3], [4, 9], [[5], [3, 6]]).double().to(device)
    packed = xyz.flatten(0, 1), rows_of(features), batch
    assert_same_training(layer, lambda m: m(xyz, features)[1], lambda m: m(*packed)[1], features)
    centres, _, centres_batch = layer(*packed)
    assert_equal(centres, layer(xyz, features)[0].flatten(0, 1).cpu())
    assert_equal(centres_batch, batch_of([npoint or 1] * 3))


def test_unequal_clouds_give_what_each_gives_alone(device):
    sizes, model = [60, 0, 25, 9, 1], segmenter().eval().to(device)
    xyz, features = torch.rand(sum(sizes), 3).to(device), torch.randn(sum(sizes), 2).double().to(device)
    with torch.no_grad():
        together = model(xyz, features, batch_of(sizes).to(device)).split(sizes)
        for logits, points, own in zip(together, xyz.split(sizes), features.split(sizes), strict=True):
            torch.testing.assert_close(logits, model(points, own))
            if len(points):  # a dense cloud may not be asked for more centres than it has points
                small = copy.deepcopy(model)
                for encoder in small.encoders:
                    encoder.npoint = min(encoder.npoint, len(points))
                torch.testing.assert_close(logits, rows_of(small(points[None], own.T[None])))


def test_an_empty_cloud_pools_to_zeros(device):
    layer = SetAbstraction(0, None, None, None, [[4]]).to(device)
    _, pooled, batch = layer(torch.rand(9, 3).to(device), None, batch_of([4, 0, 5]).to(device))
    assert pooled.any(1).tolist() == [True, False, True] and batch.tolist() == [0, 1, 2]


@pytest.mark.full
@pytest.mark.parametrize("training", [False, True])
def test_an_exported_program_takes_other_sizes(training):
    def sample(sizes):
        return torch.rand(sum(sizes), 3), torch.randn(sum(sizes), 2).double(), batch_of(sizes)

    model, rows = segmenter().train(training), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(copy.deepcopy(model), sample([30, 40]), dynamic_shapes=(rows,) * 3).module()
    inputs = sample([55, 8, 21])
    torch.testing.assert_close(program(*inputs), model(*inputs))


XYZ, IDS = torch.rand(9, 3), batch_of([4, 5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: segmenter()(XYZ, XYZ[:, :2], IDS[:8]), r"batch must have shape \[9\]"),
        (lambda: segmenter()(XYZ, XYZ[:8, :2], IDS), r"features must have shape \[9, C\]"),
        (lambda: segmenter()(XYZ[None], XYZ.T[None, :2], IDS), "batch is for packed points"),
        (lambda: FeaturePropagation(3, [4])(XYZ, None, XYZ, XYZ, IDS), "both batch and coarse_batch"),
        (
            lambda: FeaturePropagation(3, [4])(XYZ, None, XYZ[None], XYZ),
            r"coarse_xyz must have shape \[M, 3\]",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
