"""The spconv layer against torch's dense operations. `interop/` compares it with spconv itself."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.compat.spconv.utils import VoxelGeneratorV2
from points_kernels.nn import SyncBatchNorm
from support.clouds import assert_equal
from support.routes import plain_paths

# Kernel size, stride, padding and dilation, per axis; layers with fewer axes take the first.
WINDOWS = [
    ((3, 3, 3), (1, 1, 1), (0, 0, 0), (1, 1, 1)),
    ((3, 3, 3), (2, 2, 2), (1, 1, 0), (1, 1, 1)),
    ((2, 2, 2), (2, 2, 2), (0, 0, 0), (1, 1, 1)),
    ((1, 1, 1), (2, 2, 2), (0, 0, 0), (1, 1, 1)),
    ((3, 4, 1), (2, 1, 1), (2, 1, 0), (2, 1, 1)),
]
in_each_dimension = pytest.mark.parametrize("ndim", [1, 2, 3])
windows = pytest.mark.parametrize("window", WINDOWS, ids=str)


def random_tensor(ndim=3, channels=3, device="cpu"):
    shape = (7, 6, 5)[:ndim]
    indices = (torch.rand(2, *shape) < 0.15).nonzero().int()
    indices = indices[torch.randperm(len(indices))].to(device)
    return spconv.SparseConvTensor(
        torch.randn(len(indices), channels).double().to(device), indices, np.array(shape), 3
    )


def grid_of(x, features=None, fill=0.0):
    features = (x.features if features is None else features).cpu()
    grid = features.new_full((x.batch_size, *x.spatial_shape, features.shape[1]), fill)
    return grid.index_put(tuple(x.indices.cpu().T), features).movedim(-1, 1)


def layer_of(name, ndim, *args, **kwargs):
    return getattr(spconv, f"{name}{ndim}d")(*args, **kwargs).double()


def dense_conv(grid, weight, bias, window, transposed=False, output_padding=0):
    ndim, (_, stride, padding, dilation) = grid.dim() - 2, window
    weight, bias = weight.cpu().movedim(-1, 1), None if bias is None else bias.cpu()
    if not transposed:
        return getattr(functional, f"conv{ndim}d")(grid, weight, bias, stride, padding, dilation)
    convolve = getattr(functional, f"conv_transpose{ndim}d")
    return convolve(grid, weight.transpose(0, 1), bias, stride, padding, output_padding, 1, dilation)


def reached(x, window, transposed=False):
    ones = torch.ones(1, *window[0], 1).double()
    counts = dense_conv(grid_of(x, torch.ones_like(x.features[:, :1])), ones, None, window, transposed)
    return counts[:, 0].nonzero().int()


def assert_samples(out, dense, indices):
    assert out.spatial_shape == list(dense.shape[2:])
    assert_equal(out.indices, indices.cpu())
    torch.testing.assert_close(out.features.cpu(), dense.movedim(1, -1)[tuple(indices.cpu().T)])


@in_each_dimension
@windows
def test_regular_then_inverse(device, ndim, window):
    window, x = [part[:ndim] for part in window], random_tensor(ndim, device=device)
    down = layer_of("SparseConv", ndim, 3, 4, *window, indice_key="down").to(device)
    out, dense = down(x), dense_conv(grid_of(x), down.weight, down.bias, window)
    assert_samples(out, dense, reached(x, window))
    if max(window[0]) == 1:  # an inverse layer of size 1 counts as unstrided
        return
    up = layer_of("SparseInverseConv", ndim, 4, 2, window[0], "down").to(device)
    short = dense_conv(grid_of(out), up.weight, up.bias, window, True).shape[2:]
    missing = [length - have for length, have in zip(x.spatial_shape, short, strict=True)]
    assert_samples(up(out), dense_conv(grid_of(out), up.weight, up.bias, window, True, missing), x.indices)


@in_each_dimension
@windows
def test_transposed(ndim, window):
    window, x = [part[:ndim] for part in window], random_tensor(ndim)
    layer = layer_of("SparseConvTranspose", ndim, 3, 4, *window)
    undilated = dense_conv(grid_of(x), layer.weight, None, [*window[:3], 1], True).shape[2:]
    dense, sites = dense_conv(grid_of(x), layer.weight, layer.bias, window, True), reached(x, window, True)
    within = (sites[:, 1:] < torch.tensor(undilated)).all(1)
    assert_samples(layer(x), dense[(..., *map(slice, undilated))], sites[within])


@in_each_dimension
@windows
def test_max_pool_is_the_true_maximum(ndim, window):
    window, x = [part[:ndim] for part in window], random_tensor(ndim)
    size, stride, padding, dilation = window
    grid = functional.pad(
        grid_of(x, fill=-torch.inf), [p for p in padding[::-1] for _ in range(2)], value=-torch.inf
    )
    dense = getattr(functional, f"max_pool{ndim}d")(grid, size, stride, 0, dilation)
    assert_samples(layer_of("SparseMaxPool", ndim, *window)(x), dense, reached(x, window))


@in_each_dimension
@pytest.mark.parametrize(("size", "dilation"), [((3, 3, 3), 1), ((5, 3, 1), 1), ((3, 1, 3), 2)], ids=str)
def test_submanifold_ignores_stride_and_padding(device, ndim, size, dilation):
    x, size = random_tensor(ndim, device=device), size[:ndim]
    layer = layer_of("SubMConv", ndim, 3, 4, size, 2, 7, dilation).to(device)
    dense = dense_conv(grid_of(x), layer.weight, layer.bias, (size, 1, "same", dilation))
    out = layer(x)
    assert_samples(out, dense, x.indices)
    torch.testing.assert_close(
        *(torch.autograd.grad(f.sum(), layer.weight) for f in (out.features, dense * (grid_of(out) != 0)))
    )


@pytest.mark.parametrize("name", ["SubMConv", "SparseConv"])
def test_an_unstrided_size_1_weight_is_reinterpreted_not_transposed(name):
    x, layer = random_tensor(), layer_of(name, 3, 3, 3, 1, indice_key="ignored")
    torch.testing.assert_close(layer(x).features, x.features @ layer.weight.view(3, 3) + layer.bias)
    assert not layer(x).indice_dict


@in_each_dimension
def test_tensor(ndim):
    x = random_tensor(ndim)
    assert_equal(x.dense(), grid_of(x))
    assert_equal(x.dense(channels_first=False), grid_of(x).movedim(1, -1))
    assert x.dense().is_contiguous()
    total = x + x.replace_feature(x.features * 2)
    assert total.indice_dict is x.indice_dict
    assert_equal(total.features, x.features + x.features * 2)
    x.spatial_shape = [1] * ndim
    with pytest.raises(ValueError, match="must lie within"):
        x.dense()


def test_layers_that_share_a_key_share_a_map_until_the_indices_change():
    x, first, second = random_tensor(), *(layer_of("SubMConv", 3, 3, 3, 3, indice_key="a") for _ in range(2))
    out = first(x)
    rebuilt = spconv.SparseConvTensor(
        out.features, out.indices, out.spatial_shape, 3, indice_dict=out.indice_dict
    )
    assert second(rebuilt)._binding is out._binding
    assert_equal(second(copy.deepcopy(out.replace_feature(x.features))).features, second(x).features)
    out.indices[:, 1:] *= 2  # no voxel has a neighbour now
    torch.testing.assert_close(second(out).features, out.features @ second.weight[:, 1, 1, 1].T + second.bias)
    out.indices.numpy()[:, 1:] //= 2
    assert_equal(second(out.replace_feature(x.features)).features, second(x).features)


def test_sequential():
    modules = OrderedDict(conv=spconv.SubMConv3d(3, 4, 3), norm=nn.BatchNorm1d(4))
    net = spconv.SparseSequential(modules, same=spconv.Identity()).double()
    net.add(spconv.ToDense())
    net.add(nn.Flatten(), "flat")
    assert [name for name, _ in net.named_children()] == ["conv", "norm", "same", "3", "flat"]
    assert (len(net), net[1], net[-5]) == (5, modules["norm"], modules["conv"])
    assert [spconv.modules.is_spconv_module(module) for module in net] == [True, False, False, True, False]
    x = random_tensor()
    with plain_paths():
        assert_equal(net(x), grid_of(x, net[1](net[0](x).features)).flatten(1))
    assert not net(spconv.SparseConvTensor(x.features[:0], x.indices[:0], x.spatial_shape, 1)).any()
    assert net[1].num_batches_tracked == 2


def test_sequential_runs_what_an_empty_tensor_needs():
    linear, norm, calls = nn.Linear(3, 4), SyncBatchNorm(4), []
    norm.register_forward_hook(lambda *_: calls.append(norm))
    net = spconv.SparseSequential(linear, spconv.SubMConv3d(4, 4, 3), nn.Sequential(norm))
    out = net(spconv.SparseConvTensor(torch.zeros(0, 3), torch.zeros(0, 4).int(), [8, 8, 8], 1))
    assert out.features.shape == (0, 4) and calls == [norm]


@pytest.mark.parametrize("edit", ["reassign", "in place", "through numpy"])
def test_keyed_maps_do_not_go_stale(edit):
    layer = spconv.SubMConv3d(3, 3, 3, indice_key="shared").double()
    x = layer(random_tensor())
    moved = x.indices.flip(0)
    if edit == "reassign":
        x.indices = moved
    elif edit == "in place":
        x.indices.copy_(moved)
    else:
        x.indices.numpy()[:] = moved.numpy()
    fresh = spconv.SparseConvTensor(x.features, moved.clone(), x.spatial_shape, x.batch_size)
    assert_equal(layer(x).features, layer(fresh).features)


def test_frameworks_can_replace_how_weights_load(monkeypatch):
    calls = []
    monkeypatch.setattr(spconv.SparseModule, "_load_from_state_dict", lambda self, *args: calls.append(self))
    layer = spconv.SubMConv3d(4, 64, 3)
    layer.load_state_dict({})
    assert calls == [layer]
    assert isinstance(layer, spconv.conv.SparseConvolution)
    assert 0.99 < layer.weight.abs().max() * (27 * 4) ** 0.5 <= 1


def test_voxel_generator():
    points = np.float32(
        [[2.5, 0, 1, 1], [0, 1, 0, 2], [4, 0, 0, 3], [3, 3, 3, 4], [2, 0, 1, 5], [2, 0, 1, 6]]
    )
    voxels, coords, counts = VoxelGeneratorV2([1, 1, 1], np.float32([0, 0, 0, 4, 4, 4]), 2, 2).generate(
        points
    )
    assert voxels[..., 3].tolist() == [[1, 5], [2, 0]]
    assert (coords.tolist(), counts.tolist()) == ([[1, 0, 2], [0, 1, 0]], [2, 1])


def test_bad_input():
    subm = spconv.SubMConv3d(3, 3, 3, indice_key="a")
    x = spconv.SparseConv3d(3, 3, 3, indice_key="b")(subm(random_tensor()))
    for error, message, make in [
        (AssertionError, "expects 4 input channels, but the input has 3", lambda: spconv.SubMConv3d(4, 3, 1)),
        (AssertionError, "groups must be 1", lambda: spconv.SubMConv3d(3, 3, 3, groups=3)),
        (ValueError, "must be odd", lambda: spconv.SubMConv3d(3, 3, 2)),
        (ValueError, "share indice_key 'a'", lambda: spconv.SubMConv3d(3, 3, 5, indice_key="a")),
        (ValueError, "share indice_key 'a'", lambda: spconv.SubMConv3d(3, 3, 3, dilation=2, indice_key="a")),
        (ValueError, "'b' is taken", lambda: spconv.SparseConv3d(3, 3, 3, indice_key="b")),
        (ValueError, r"one of \['b'\]; got 'a'", lambda: spconv.SparseInverseConv3d(3, 3, 3, "a")),
        (ValueError, "kernel_size must be that of", lambda: spconv.SparseInverseConv3d(3, 3, 2, "b")),
        (ValueError, "too small", lambda: spconv.SparseConv3d(3, 3, 9)),
        (ValueError, "indices must have shape", lambda: spconv.SubMConv2d(3, 3, 3)),
        (NotImplementedError, "4-D", lambda: spconv.SubMConv4d(3, 3, 3)),
    ]:
        with pytest.raises(error, match=message):
            make()(x)
