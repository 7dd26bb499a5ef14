"""spconv's tensor methods, tables and row-wise layers. `interop/` compares them with spconv itself."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from points_kernels.compat.spconv import pytorch as spconv
from support.clouds import assert_equal


def random_grid(shape=(2, 5, 4, 3), channels=3):
    """Channels last."""
    return torch.randn(*shape, channels, dtype=torch.float64) * (torch.rand(*shape, 1) < 0.3)


def shuffled(grid):
    x = spconv.SparseConvTensor.from_dense(grid)
    return x.select_by_index(torch.randperm(len(x.features), device=grid.device))


def test_features_are_whatever_was_assigned_to_the_private_name():
    x = shuffled(random_grid())
    doubled = x._features = x.features * 2
    assert x.features is doubled and x.shadow_copy().features is doubled
    assert_equal(x.minus().features, -doubled)
    x.features = cube = doubled.view(-1, 3, 1)
    assert x._features is cube
    assert_equal(pickle.loads(pickle.dumps(x)).features, cube)


def test_attributes_pass_through_layers():
    x = shuffled(random_grid())
    assert (x.benchmark, x.benchmark_record, x.grid.numel(), x.spatial_size) == (False, {}, 0, 60)
    assert x.thrust_allocator is x.force_algo is x.int8_scale is x._timer is None and not x.is_quantized
    algo = spconv.ConvAlgo.Native
    x = spconv.SparseConvTensor(x.features, x.indices, [5, 4, 3], 2, None, None, None, True, True, True, algo)
    out = spconv.SparseAvgPool3d(2, indice_key="down")(x)
    assert out.benchmark and out.force_algo is algo and out.benchmark_record is x.benchmark_record
    assert out.find_indice_pair("down") is out.indice_dict["down"] is out.shadow_copy().indice_dict["down"]
    assert out.find_indice_pair("up") is out.find_indice_pair(None) is None
    assert out.select_by_index(torch.tensor([0])).indice_dict == {} != out.indice_dict


@pytest.mark.parametrize("shape", [(3, 9), (2, 5, 4), (2, 5, 4, 3)])
def test_from_dense_undoes_dense(shape):
    grid = random_grid(shape).index_fill(-1, torch.tensor([0]), 0).requires_grad_()
    x, occupied = spconv.SparseConvTensor.from_dense(grid), grid[..., 1] != 0
    assert_equal(x.indices, occupied.nonzero().int())
    assert_equal(x.dense(channels_first=False), grid)
    assert_equal(torch.autograd.grad(x.features.sum(), grid)[0], occupied[..., None].expand_as(grid).double())


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64], ids=str)
def test_dense_keeps_labels_and_masks(dtype):
    grid = ((random_grid((2, 5, 4)) > 0) * (2**60 + 1)).to(dtype)
    x = shuffled(grid)
    assert_equal(x.dense(channels_first=False), grid)
    assert_equal(x.dense(), grid.movedim(-1, 1))
    assert x.dense().is_contiguous() and x.dense(channels_first=False).is_contiguous()


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_average_pooling_counts_the_voxels_present(device, ndim):
    grid = random_grid((2, 7, 6, 5)[: 1 + ndim])
    layer = getattr(spconv, f"SparseAvgPool{ndim}d")(3, 2, 1, record_voxel_count=True).to(device)
    out = layer(shuffled(grid.to(device)))
    dense, planes = getattr(functional, f"avg_pool{ndim}d"), grid.movedim(-1, 1)
    share = dense((planes != 0).double(), 3, 2, 1)
    assert_close(out.dense().cpu(), (dense(planes, 3, 2, 1) / share).nan_to_num())
    assert len(out.features) == share[:, 0].count_nonzero() == layer.get_max_num_voxels().item()


def test_global_pooling(device):
    x = shuffled(-random_grid().abs().to(device))
    x.batch_size = 3
    clouds = [x.features[x.indices[:, 0] == b] for b in range(2)] + [x.features.new_zeros(1, 3)]
    assert_close(spconv.SparseGlobalMaxPool()(x), torch.stack([cloud.amax(0) for cloud in clouds]))
    assert_close(spconv.SparseGlobalAvgPool()(x), torch.stack([cloud.mean(0) for cloud in clouds]))


@pytest.mark.parametrize("shape", [(2, 9), (2, 5, 4, 3)])
def test_sparse_add(device, shape):
    grids = [random_grid(shape).to(device) for _ in range(3)]
    out = spconv.tables.AddTableMisaligned()([shuffled(grid) for grid in grids])
    assert_close(out.dense(channels_first=False), sum(grids))
    assert_close(out.indices, sum(grids).any(-1).nonzero().int())


def test_a_sum_that_takes_keyed_maps_still_pairs_the_right_rows():
    conv = spconv.SubMConv3d(3, 3, 3, indice_key="fine").double()
    x = conv(shuffled(random_grid()))
    out = spconv.functional.sparse_add(x.select_by_index(torch.arange(4)), x)
    fresh = spconv.SparseConvTensor(out.features, out.indices.clone(), [5, 4, 3], 2)
    assert out.indice_dict is x.indice_dict
    assert_equal(conv(out).features, conv(fresh).features)
    assert spconv.functional.sparse_add(x, shuffled(random_grid())).indice_dict == {}


def test_tables():
    x = shuffled(random_grid())
    branches = spconv.ConcatTable().add(spconv.SparseIdentity()).add(spconv.SparseReLU())
    joined, added = (
        spconv.SparseSequential(branches, kind())(x) for kind in (spconv.JoinTable, spconv.AddTable)
    )
    assert_equal(joined.features, torch.cat([x.features, x.features.relu()], 1))
    assert_equal(added.features, x.features + x.features.relu())
    assert spconv.RemoveGrid()(added).grid is None and added.indices is x.indices


@pytest.mark.parametrize("kind", [spconv.SparseBatchNorm, spconv.modules.SparseSyncBatchNorm])
@pytest.mark.parametrize("training", [True, False])
def test_norms_take_sparse_and_plain_tensors(kind, training):
    x, norm, stock = shuffled(random_grid()), kind(3).double().train(training), nn.BatchNorm1d(3).double()
    assert_close(norm(x).features, stock.train(training)(x.features))
    assert_close(norm(x.features), stock(x.features))
    assert_close(norm.state_dict(), stock.state_dict())


def test_bad_input():
    x, add = shuffled(random_grid()), spconv.functional.sparse_add
    for error, message, call in [
        (ValueError, "same spatial_shape", lambda: add(x, shuffled(random_grid((2, 5, 4, 4))))),
        (ValueError, "same batch_size", lambda: add(x, shuffled(random_grid((3, 5, 4, 3))))),
        (ValueError, "same channels, got 3 and 2", lambda: add(x, shuffled(random_grid(channels=2)))),
        (ValueError, "one or more", add),
        (ValueError, "same rows", lambda: spconv.AddTable()([x, x.select_by_index(torch.arange(4))])),
        (TypeError, "must be a SparseConvTensor", lambda: spconv.JoinTable()([x, x.features])),
        (TypeError, "must be a SparseConvTensor", lambda: spconv.SparseGlobalMaxPool()(x.features)),
        (NotImplementedError, "1 to 3 axes", lambda: spconv.SparseConvTensor.from_dense(torch.ones([1] * 6))),
    ]:
        with pytest.raises(error, match=message):
            call()
