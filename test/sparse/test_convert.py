import math

import pytest
import torch

from points_kernels.sparse import SparseTensor, devoxelize, to_dense
from support.clouds import FLOATS, assert_equal, assert_rounded, batch_of, voxel_coords


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "batch_size", "clouds"), [(80, None, 2), (80, 3, 3), (0, 1, 1)])
def test_to_dense(device, dtype, rows, batch_size, clouds):
    feats, coords = torch.randn(rows, 3).to(dtype).requires_grad_(), voxel_coords(rows, 4)
    dense = to_dense(SparseTensor(feats, coords).to(device), (4, 5, 6), (-3, -2, -5), batch_size).cpu()
    expected = feats.new_zeros(clouds, 3, 4, 5, 6)
    for (b, x, y, z), row in zip(coords.tolist(), feats.detach(), strict=True):
        expected[b, :, x + 3, y + 2, z + 5] = row
    assert_equal(dense, expected)
    assert dense.is_contiguous()
    assert_equal(torch.autograd.grad(dense, feats, expected)[0], feats)


def test_to_dense_holds_the_first_of_duplicates(device):
    x = SparseTensor(torch.tensor([[1.0], [9]]), torch.zeros(2, 4, dtype=torch.int32))
    with pytest.warns(UserWarning, match="1 duplicate"):
        assert to_dense(x.to(device), 1).item() == 1


@pytest.mark.parametrize("site", [[0, 0, 2, 0], [0, 1, 0, -1]])
def test_to_dense_refuses_a_voxel_outside(site):
    with pytest.raises(ValueError, match=r"to_dense: every voxel must lie within.*got \[0, "):
        to_dense(SparseTensor(torch.ones(1, 1), torch.tensor([site])), 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("stride", [(1, 1, 1), (2, 1, 4)])
def test_devoxelize(device, dtype, stride):
    feats, coords = torch.randn(60, 3).to(dtype).requires_grad_(), voxel_coords(60, 4)
    size, origin = torch.tensor([[0.1, 0.2, 0.3], [7e5, 6.26e6, 0]], dtype=torch.float64)
    cells, batch = torch.rand(150, 3).double() * 6 - 4.5, batch_of([70, 70, 10])
    cells[3, 1] = math.nan
    points = origin + cells * size * torch.tensor(stride)
    cells = (points - origin) / (size * torch.tensor(stride))
    tents = (1 - (cells[:, None] - coords[:, 1:] - 0.5).abs()).clamp(min=0).prod(2).nan_to_num()
    weights = torch.nn.functional.normalize(tents * (batch[:, None] == coords[:, 0]), p=1, eps=1e-300)

    x = SparseTensor(feats, coords, stride).to(device)
    out = devoxelize(x, points.to(device), size, batch.to(device), origin=origin).cpu()
    assert_rounded(out, weights @ feats.double(), dtype)
    grad = torch.randn_like(out)
    assert_rounded(torch.autograd.grad(out, feats, grad)[0], weights.T @ grad.double(), dtype)


def test_a_point_that_is_not_finite_adds_nothing_to_the_grids_gradient():
    x, points = SparseTensor(torch.randn(60, 3), voxel_coords(60, 4)), torch.rand(50, 3) * 0.4 - 0.2
    holes = torch.tensor([[math.nan, 0, 0], [0, math.inf, 0]])
    size, origin = torch.tensor(0.1, requires_grad=True), torch.zeros(3, requires_grad=True)
    clean, spoilt = (
        torch.autograd.grad(devoxelize(x, each, size, origin=origin).sum(), (size, origin))
        for each in (points, torch.cat([points, holes]))
    )
    assert clean[0] != 0
    torch.testing.assert_close(spoilt, clean)


@pytest.mark.parametrize(("rows", "points"), [(0, 4), (4, 0)])
def test_devoxelize_nothing(device, rows, points):
    x = SparseTensor(torch.ones(rows, 2), voxel_coords(rows)).to(device)
    assert_equal(devoxelize(x, torch.rand(points, 3).to(device), 1), torch.zeros(points, 2))
