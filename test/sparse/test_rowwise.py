import copy

import pytest
import torch
from torch import nn

from points_kernels.nn import convert_sync_batchnorm
from points_kernels.sparse import BatchNorm, ReLU, Sequential, SparseTensor
from support.clouds import FLOATS, assert_equal, voxel_coords
from support.routes import ROUTES


def sparse(feats):
    return SparseTensor(feats, voxel_coords(len(feats)))


def test_relu():
    x = sparse(torch.randn(9, 3))
    assert_equal(ReLU()(x).feats, x.feats.clamp(min=0))
    assert (x.feats < 0).any()


# float64 features through float32 layers take the path that has no branch on the row count.
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_batch_norm_follows_torch(dtype, options):
    layer = BatchNorm(3, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    reference = copy.deepcopy(layer.norm).double()
    for training in (True, True, False):
        feats = (torch.randn(50, 3) * 2 + 1).to(dtype).requires_grad_()
        out, expected = (
            layer.train(training)(sparse(feats)).feats,
            reference.train(training)(feats.double()).to(dtype),
        )
        tolerance = (
            {"rtol": 1e-5, "atol": 1e-5} if dtype == torch.float64 else {}
        )  # float32 running statistics
        torch.testing.assert_close(out, expected, **tolerance)
        grad = torch.randn_like(out)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, feats, grad) for y in (out, expected)), **tolerance
        )
    torch.testing.assert_close(layer.norm.state_dict(), reference.float().state_dict())


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("convert", [lambda layer: layer, nn.SyncBatchNorm.convert_sync_batchnorm])
def test_too_few_rows_use_the_running_statistics(rows, convert):
    layer = convert(BatchNorm(3))
    layer(sparse(torch.randn(20, 3) + 5))
    before, x = copy.deepcopy(layer.state_dict()), sparse(torch.randn(rows, 3, requires_grad=True))
    out = layer(x).feats
    out.sum().backward()
    torch.testing.assert_close(out, layer.eval().norm(x.feats))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert all(t.grad.isfinite().all() for t in (x.feats, *layer.parameters()))


def test_batch_norm_names_both_channel_counts():
    with pytest.raises(ValueError, match="BatchNorm: x must have 4 channels, got 3"):
        BatchNorm(4)(sparse(torch.randn(5, 3)))


@pytest.mark.parametrize("route", ROUTES)
def test_sequential_applies_torchs_layers_to_the_features(route):
    hooked = nn.Sequential(nn.LayerNorm(4), nn.Tanh())
    hooked.register_forward_hook(lambda module, inputs, out: 2 * out)
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.PReLU(), nn.Identity(), hooked, nn.Dropout(0)
    x, net = sparse(torch.randn(9, 3)), Sequential(nn.Sequential(*layers), ReLU())
    expected = nn.Sequential(*layers)(x.feats).relu()
    with route():
        torch.testing.assert_close(net(x).feats, expected)
        torch.testing.assert_close(convert_sync_batchnorm(net)(x).feats, expected)


def test_a_hooked_container_may_mix_our_layers_with_torchs():
    x, linear, seen = sparse(torch.randn(9, 3)), nn.Linear(3, 4), []
    mixed = nn.Sequential(ReLU(), nn.Sequential(linear, ReLU()), nn.Tanh())
    mixed.register_forward_hook(lambda module, inputs, out: seen.append((module, *inputs)) or out * 2)
    torch.testing.assert_close(Sequential(mixed)(x).feats, 2 * linear(x.feats.relu()).relu().tanh())
    assert seen == [(mixed, x)] and "forward" not in vars(mixed)


def test_sequential_gives_a_compiled_layer_the_sparse_tensor():
    x = sparse(torch.randn(9, 3))
    assert_equal(Sequential(torch.compile(Sequential(nn.ReLU()), backend="eager"))(x).feats, x.feats.relu())


@pytest.mark.parametrize("layer", [nn.GroupNorm(1, 3), nn.BatchNorm3d(3), nn.MaxPool3d(2)], ids=str)
def test_sequential_refuses_torchs_layers_for_grids(layer):
    with pytest.raises(TypeError, match=rf"torch.nn.{type(layer).__name__} cannot take .* x.with_feats"):
        Sequential(layer)(sparse(torch.randn(9, 3)))
