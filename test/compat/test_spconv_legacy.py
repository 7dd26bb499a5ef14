"""The layer for spconv 1.x, and both versions' `ops`, against pairs that are found by plain loops."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from points_kernels.compat import spconv_legacy as spconv
from points_kernels.compat.spconv import pytorch as spconv2
from points_kernels.compat.spconv.pytorch.utils import PointToVoxel
from support import spconv_oracle as oracle
from support.clouds import assert_equal
from support.spconv_oracle import SHAPE, assert_same_with_gradients, random_indices

WINDOWS = [(3, 2, 1, 1), (2, 2, 0, 1), (3, 1, 0, 2)]  # size, stride, padding and dilation


def random_input(device="cpu", ndim=3):
    """A tensor on the device, and its features and indices on the CPU."""
    indices = random_indices(ndim)
    features = torch.randn(len(indices), 3, dtype=torch.float64, requires_grad=True)
    x = spconv.SparseConvTensor(features.to(device), indices.to(device), np.array(SHAPE[:ndim]), 2)
    return x, features, indices


def layer_of(name, device, *args, **kwargs):
    return getattr(spconv, name)(*args, **kwargs).double().to(device)


def expected_of(layer, features, pairs, outputs):
    return oracle.convolve(features, layer.weight.cpu(), pairs, outputs) + layer.bias.cpu()


@pytest.mark.parametrize(("ndim", "window"), [(3, WINDOWS[0]), (2, WINDOWS[1]), (3, WINDOWS[2])], ids=str)
@pytest.mark.parametrize("kind", ["SparseConv", "SparseConvTranspose"])
def test_a_layer_and_its_inverse(device, kind, ndim, window):
    x, features, indices = random_input(device, ndim)
    there = layer_of(f"{kind}{ndim}d", device, 3, 4, *window, indice_key="key")
    back = layer_of(f"SparseInverseConv{ndim}d", device, 4, 2, window[0], "key")
    assert there.weight.shape == (*[window[0]] * ndim, 3, 4)
    sites, shape, pairs = oracle.find_pairs(indices, *window, transposed=kind != "SparseConv")
    middle = there(x)
    out = back(middle)
    assert (middle.spatial_shape, out.spatial_shape) == (shape, SHAPE[:ndim])
    assert_equal(middle.indices, sites)
    assert_equal(out.indices, indices)
    expected = expected_of(there, features, pairs, len(sites))
    expected = expected_of(back, expected, oracle.swapped(pairs), len(indices))
    assert_same_with_gradients(out.features, expected, [features, *there.parameters(), *back.parameters()])


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), ((2, 1, 4), 1), (3, 2), ((5, 1, 1), 2)], ids=str)
def test_submanifold_padding_is_half_the_size_whatever_the_dilation(device, size, dilation):
    x, features, indices = random_input(device)
    layer = layer_of("SubMConv3d", device, 3, 2, size, 2, 5, dilation)
    _, _, pairs = oracle.find_pairs(indices, size, dilation=dilation, subm=True)
    if dilation > 1:
        pairs = oracle.with_own_tap(pairs, len(pairs) // 2, len(indices))
    out = layer(x)
    assert_equal(out.indices, indices)
    expected = expected_of(layer, features, pairs, len(indices))
    assert_same_with_gradients(out.features, expected, [features, *layer.parameters()])


@pytest.mark.parametrize("size", [(3, 1, 3), (3, 3, 3)], ids=str)
def test_a_shared_key_reuses_the_first_layers_pairs(device, size):
    """As in Cylinder3D, where the second layer is on another branch."""
    x, features, indices = random_input(device)
    layer_of("SubMConv3d", device, 3, 2, (1, 3, 3), indice_key="key")(x)
    second = layer_of("SubMConv3d", device, 3, 2, size, indice_key="key")
    expected = expected_of(
        second, features, oracle.find_pairs(indices, (1, 3, 3), subm=True)[2], len(indices)
    )
    assert_same_with_gradients(second(x).features, expected, [features, second.weight])


def test_regular_layers_may_share_a_key():
    x, features, indices = random_input()
    first, second = (layer_of("SparseConv3d", "cpu", 3, 2, 3, 2, pad, indice_key="key") for pad in (1, 0))
    sites, _, pairs = oracle.find_pairs(indices, 3, 2, 1)
    first(x)
    assert_equal(second(x).indices, sites)
    assert_close(second(x).features, expected_of(second, features, pairs, len(sites)))


def test_a_size_1_layer_ignores_its_stride():
    x, features, indices = random_input()
    layer = layer_of("SparseConv3d", "cpu", 3, 2, 1, stride=2)
    out = layer(x)
    assert out.spatial_shape == SHAPE and torch.equal(out.indices, indices)
    assert_close(out.features, features @ layer.weight[0, 0, 0] + layer.bias)


@pytest.mark.parametrize("subm", [False, True])
def test_max_pooling_is_never_below_zero(device, subm):
    x, features, indices = random_input(device)
    sites, shape, pairs = oracle.find_pairs(indices, 2, 2, subm=subm)
    out = (spconv.SparseMaxPool(3, 2, subm=True) if subm else spconv.SparseMaxPool3d(2))(x)
    assert out.spatial_shape == shape and (out.features == 0).any()
    assert_equal(out.indices, sites)
    assert_same_with_gradients(out.features, oracle.max_pool(features, pairs, len(sites)), [features])


def test_a_sequence_replaces_the_features_of_its_input():
    x, features, _ = random_input()
    norm, conv = nn.BatchNorm1d(3).double(), layer_of("SubMConv3d", "cpu", 3, 3, 3)
    out = spconv.SparseSequential(norm, nn.ReLU(), conv, nn.Tanh())(x)
    assert_close(x.features, norm(features).relu())
    assert_close(out.features, conv(x).features.tanh())


@pytest.mark.parametrize("table", [spconv.JoinTable, spconv.AddTable])
def test_tables_keep_the_keys_of_their_second_input(table):
    x, features, indices = random_input()
    shortcut = spconv.SparseConvTensor(features, indices, SHAPE, 2)
    branch = layer_of("SubMConv3d", "cpu", 3, 3, 3, indice_key="key")(x)
    out = table()([shortcut, branch])
    joined = torch.cat([features, branch.features], 1)
    assert_close(out.features, joined if table is spconv.JoinTable else features + branch.features)
    assert list(out.indice_dict) == ["key"]


def test_the_tensor_and_a_whole_pickled_model():
    x, features, indices = random_input()
    assert x.sparity == pytest.approx(len(indices) / 420)
    grid = torch.zeros(2, *SHAPE, 3).double().index_put(tuple(indices.T), features)
    assert_equal(x.dense(channels_first=False), grid)
    assert_equal(spconv.scatter_nd(indices.long(), features, [2, *SHAPE, 3]), grid)
    model, file = spconv.SparseSequential(spconv.SubMConv3d(3, 2, 3), spconv.ToDense()).double(), io.BytesIO()
    torch.save(model, file)
    assert_equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x))


def test_errors_name_their_cause():
    x, features, indices = random_input()
    spconv.SubMConv3d(3, 3, 3, indice_key="same")(x)
    spconv.SparseConv3d(3, 3, 2, 2, indice_key="down")(x)
    fewer = x.replace_feature(features[1:])
    fewer.indices = indices[1:]
    for message, layer, given in [
        ("have 27 taps, but the weight has 9", spconv.SubMConv3d(3, 3, (1, 3, 3), indice_key="same"), x),
        (f"are for {len(indices)} rows", spconv.SubMConv3d(3, 3, 3, indice_key="same"), fewer),
        ("not submanifold", spconv.SubMConv3d(3, 3, 2, indice_key="down"), x),
        (r"one of \['same', 'down'\]; got 'up'", spconv.SparseInverseConv3d(3, 3, 2, "up"), x),
        ("the 8 taps of layer 'down'", spconv.SparseInverseConv3d(3, 3, 3, "down"), x),
        ("expects 4 input channels", spconv.SubMConv3d(4, 3, 3), x),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(given)
    with pytest.raises(NotImplementedError, match="block_filtering"):
        spconv.utils.VoxelGeneratorV2([1, 1, 1], [0, 0, 0, 4, 4, 4], 2, block_filtering=True)


@pytest.mark.parametrize("shuffled", [False, True])
def test_ops_convolve_and_pool_over_their_pairs(device, shuffled):
    indices = random_indices(shuffled=shuffled)
    features = torch.randn(len(indices), 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(3, 3, 3, 3, 3, dtype=torch.float64, requires_grad=True)
    sites, _, pairs = oracle.find_pairs(indices, 3, 2, 1)
    found, *table = spconv.ops.get_indice_pairs(indices.to(device), 2, SHAPE, 3, 2, 1)
    assert_equal(found, sites)
    oracle.assert_table_lists(*table, pairs)
    down = spconv.functional.indice_conv(features.to(device), weight.to(device), *table, len(sites), 0)
    up = spconv.functional.indice_inverse_conv(down, weight.to(device), *table, len(indices), 0)
    expected = oracle.convolve(features, weight, pairs, len(sites))
    expected = oracle.convolve(expected, weight, oracle.swapped(pairs), len(indices))
    assert_same_with_gradients(up, expected, [features, weight])
    pooled = spconv.functional.indice_maxpool(features.to(device), *table, len(sites))
    assert_same_with_gradients(pooled, oracle.max_pool(features, pairs, len(sites)), [features])


def test_ops_agree_with_a_dilated_submanifold_layer():
    x, features, indices = random_input()
    layer = layer_of("SubMConv3d", "cpu", 3, 2, 3, dilation=2, bias=False)
    _, *table = spconv.ops.get_indice_pairs(indices, 2, SHAPE, dilation=2, subm=True)
    assert_close(
        spconv.functional.indice_subm_conv(features, layer.weight, *table, len(indices)), layer(x).features
    )


@pytest.mark.parametrize("kind", ["SubMConv3d", "SparseConv3d", "SparseConvTranspose3d"])
def test_the_ops_of_spconv_2_agree_with_its_layers(device, kind):
    """Those layers are tested against torch's dense convolution."""
    x, features, _ = random_input(device)
    layer = getattr(spconv2, kind)(3, 2, 3, 1, 1, 2, bias=False).double().to(device)
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    sites, *table = spconv2.ops.get_indice_pairs(
        x.indices, 2, SHAPE, spconv2.ConvAlgo.Native, *window, [0] * 3, layer.subm, layer.transposed
    )
    expected = layer(x)
    assert_equal(sites, expected.indices.cpu())
    actual = spconv2.ops.indice_conv(features.to(device), layer.weight, *table, len(sites), subm=layer.subm)
    assert_same_with_gradients(actual, expected.features.cpu(), [features, layer.weight])


def test_the_small_names_of_spconv_2():
    assert spconv2.ops.get_conv_output_size([9, 9], [3, -1], [2, 1], [1, 0], [2, 1]) == [4, 1]
    assert spconv2.ops.get_deconv_output_size([4], [3], [2], [1], [1], [1]) == [8]
    assert spconv2.core.expand_nd(2, 3) == spconv2.core.expand_nd(2, np.array([3, 3])) == [3, 3]
    assert callable(spconv2.hash.HashTable) and "hash" not in spconv2.__all__  # `import *` keeps the built-in
    assert spconv2.modules.is_sparse_conv(spconv2.SubMConv2d(1, 1, 3))
    assert isinstance(spconv2.SparseMaxPool3d(2), spconv2.pool.SparseMaxPool)
    x, features, indices = random_input()
    x.features = features.abs()
    pairs = oracle.find_pairs(indices, 3, subm=True)[2]
    pooled = spconv2.pool.SparseMaxPool(3, 3, subm=True)(x)
    assert_close(pooled.features, oracle.max_pool(x.features, pairs, len(indices)))


def test_the_voxel_generators_agree_with_spconv_2s():
    """That one is tested against a loop over the points."""
    points, grid = torch.randint(-8, 20, (300, 4)) * 0.05, ([0.1, 0.3, 0.2], [-0.3, 0, -0.2, 0.6, 0.9, 0.4])
    for full_mean in (True, False):
        expected = [part.numpy() for part in PointToVoxel(*grid, 4, 20, 3)(points, empty_mean=full_mean)]
        generator = spconv.utils.VoxelGenerator(*grid, 3, 99, full_mean)
        assert_close(generator.generate(points.numpy(), 20), expected, rtol=0, atol=0)
    generator = spconv.utils.VoxelGeneratorV2(*grid, 3, 20)
    found, padded = generator.generate(points.numpy()), generator.generate_multi_gpu(points.numpy(), 200)
    assert_close([found[key] for key in ("voxels", "coordinates", "num_points_per_voxel")], expected)
    assert found["voxel_num"] == 20 and generator.grid_size.tolist() == [9, 3, 3]
    assert found["voxel_point_mask"].sum((1, 2)).tolist() == expected[2].tolist()
    assert padded["voxels"].shape == (200, 3, 4)
    assert np.count_nonzero(padded["num_points_per_voxel"]) == padded["voxel_num"] > 20
