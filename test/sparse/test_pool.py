import pytest
import torch

from points_kernels.sparse import AvgPool3d, Conv3d, ConvTranspose3d, MaxPool3d, SparseTensor, global_pool
from support import oracles
from support.clouds import FLOATS, assert_equal, assert_rounded, voxel_coords

POOLS = {"max": MaxPool3d, "mean": AvgPool3d}


def pooled(feats, coords, sites, layer, reduce):
    size, stride, padding = map(torch.tensor, (layer.kernel_size, layer.stride, layer.padding))
    taps = coords[:, 1:] - (sites[:, None, 1:] * stride - padding)
    windows = ((taps >= 0) & (taps < size)).all(2) & (coords[:, 0] == sites[:, :1])
    return torch.cat([oracles.scatter(feats, window.long() - 1, 1, reduce) for window in windows])


@pytest.mark.parametrize("reduce", POOLS)
@pytest.mark.parametrize("window", [(2,), (3, 2), (3, 1), (1, 2), ((3, 1, 2), (2, 1, 1), 1)], ids=str)
def test_pools_the_voxels_present(device, reduce, window):
    feats, coords = torch.randn(90, 3, dtype=torch.float64, requires_grad=True), voxel_coords(90, 5)
    layer = POOLS[reduce](*window)
    out = layer(SparseTensor(feats, coords).to(device))
    convolved = Conv3d(3, 1, layer.kernel_size, layer.stride)(SparseTensor(feats, coords))
    assert_equal(out.coords, convolved.coords)
    assert out.stride == convolved.stride
    actual, expected = out.feats.cpu(), pooled(feats, coords, convolved.coords, layer, reduce)
    torch.testing.assert_close(actual, expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, feats, grad) for y in (actual, expected)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduce", POOLS)
@pytest.mark.parametrize(("window", "channels"), [((3, 1), 37), ((5, 1), 3), ((4, 2), 300)], ids=str)
def test_values_and_gradients_are_rounded_once(device, dtype, reduce, window, channels):
    # Each channel's values differ in every dtype, so that no maximum is tied.
    feats = (torch.rand(120, channels).argsort(0) - 60).to(dtype).requires_grad_()
    exact, coords, layer = (
        feats.detach().double().requires_grad_(),
        voxel_coords(120, 5),
        POOLS[reduce](*window),
    )
    out = layer(SparseTensor(feats, coords).to(device))
    actual, expected = out.feats.cpu(), pooled(exact, coords, out.coords.cpu(), layer, reduce)
    assert_rounded(actual, expected, dtype)
    grad = torch.randn_like(actual)
    actual.backward(grad), expected.backward(grad.double())
    assert_rounded(feats.grad, exact.grad, dtype)


def test_ties_and_nans_go_where_torch_sends_them(device):
    grid = torch.randint(2, (1, 5, 4, 4, 4)).float()
    grid[0, 1, 1, 2, 3], grid[0, 2], grid[0, 3, 0, 0, 1] = torch.nan, -torch.inf, torch.inf
    coords = torch.ones(1, 4, 4, 4).nonzero()
    feats = grid.requires_grad_().flatten(2)[0].T
    actual = MaxPool3d(3, 1)(SparseTensor(feats, coords).to(device)).feats.cpu()
    expected = torch.nn.functional.max_pool3d(grid, 3, 1, 1).flatten(2)[0].T
    assert_equal(actual, expected)
    grad = torch.randint(1, 9, expected.shape).float()
    assert_equal(*(torch.autograd.grad(y, grid, grad)[0] for y in (actual, expected)))


@pytest.mark.parametrize("reduce", POOLS)
@pytest.mark.parametrize("window", [(3, 1), (2,)], ids=str)
def test_second_derivatives(device, reduce, window):
    x, layer = SparseTensor(torch.empty(8, 0), voxel_coords(8, 2)).to(device), POOLS[reduce](*window)
    feats = torch.randn(8, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda feats: layer(x.with_feats(feats)).feats, feats)


@pytest.mark.parametrize("reduce", POOLS)
def test_backward_keeps_no_features_for_each_pair(reduce):
    feats, kept = torch.randn(500, 256, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
        POOLS[reduce](5, 1)(SparseTensor(feats, voxel_coords(500, 8)))
    assert 0 < sum(kept) < 2 * feats.nbytes


@pytest.mark.parametrize("dtype", FLOATS)
def test_pooling_keeps_the_dtype_under_autocast(device, dtype):
    feats, coords, layer = torch.randn(60, 3).to(dtype), voxel_coords(60, 4), AvgPool3d(2)
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(SparseTensor(feats, coords).to(device))
    assert_rounded(out.feats, pooled(feats.double(), coords, out.coords.cpu(), layer, "mean"), dtype)


@pytest.mark.parametrize("rows", [0, 40])
def test_a_transposed_convolution_undoes_the_stride(device, rows):
    x = SparseTensor(torch.randn(rows, 2), voxel_coords(rows))
    restored = ConvTranspose3d(2, 2, 2, stride=2).to(device)(MaxPool3d(2)(x.to(device)))
    assert_equal(restored.coords, x.coords)


def test_pooling_reads_the_first_of_duplicates(device):
    x = SparseTensor(
        torch.tensor([[1.0], [9], [3]]), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0]])
    )
    with pytest.warns(UserWarning, match="1 duplicate"):
        assert AvgPool3d(3, 1)(x.to(device)).feats.flatten().tolist() == [2, 2, 2]


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize(("rows", "batch_size", "clouds"), [(50, None, 3), (50, 5, 5), (0, 2, 2)])
def test_global_pool(device, reduce, rows, batch_size, clouds):
    feats, coords = torch.randn(rows, 3), voxel_coords(rows) * 2
    actual = global_pool(SparseTensor(feats, coords).to(device), reduce, batch_size)
    assert_rounded(actual, oracles.scatter(feats.double(), coords[:, 0], clouds, reduce), torch.float32)


def test_bad_arguments():
    x = SparseTensor(torch.randn(50, 3), voxel_coords(50))
    with pytest.raises(ValueError, match="global_pool: batch must stay below batch_size 1, got 1"):
        global_pool(x, batch_size=1)
    with pytest.raises(TypeError, match="MaxPool3d: x must be a SparseTensor, got Tensor"):
        MaxPool3d(2)(x.feats)
    with pytest.raises(ValueError, match="AvgPool3d: kernel_size must be from 1"):
        AvgPool3d(0)


def test_a_map_large_enough_to_be_counted_first():
    grid = torch.rand(1, 1, 16, 16, 17)
    x = SparseTensor(grid.view(-1, 1), torch.ones(1, 16, 16, 17).nonzero())
    torch.testing.assert_close(AvgPool3d(35, 1)(x).feats, grid.mean().expand(len(x.feats), 1))
