"""Activations, Linear and the norms other than BatchNorm, each against torch's layer."""

import pytest
import torch
from torch import nn

from points_kernels import sparse
from points_kernels.sparse import SparseTensor
from support.clouds import FLOATS, assert_equal, assert_rounded, voxel_coords


def row_by_row(layer, feats, batch):
    return layer(feats)


def cloud_by_cloud(layer, feats, batch):
    out = torch.empty_like(feats)
    for cloud in batch.unique():
        out[batch == cloud] = layer(feats[batch == cloud].T[None])[0].T
    return out


LAYERS = {
    "Linear": (nn.Linear, (6, 4), row_by_row),
    "LayerNorm": (nn.LayerNorm, (6,), row_by_row),
    "GroupNorm": (nn.GroupNorm, (2, 6), cloud_by_cloud),
    "InstanceNorm": (nn.InstanceNorm1d, (6, 1e-3, 0.1, True), cloud_by_cloud),
}


@pytest.mark.parametrize("name", ["ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh"])
def test_activations(device, name):
    x = SparseTensor(torch.randn(9, 3), voxel_coords(9)).to(device)
    assert_equal(getattr(sparse, name)()(x).feats, getattr(nn, name)()(x.feats).cpu())


def test_dropout(device):
    x = SparseTensor(torch.ones(40, 3), voxel_coords(40)).to(device)
    assert sparse.Dropout(0.5)(x).feats.unique().tolist() == [0, 2]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", LAYERS)
def test_float32_layers_take_any_dtype(device, name, dtype):
    kind, arguments, apply = LAYERS[name]
    layer, reference = getattr(sparse, name)(*arguments), kind(*arguments).double()
    for parameter in layer.parameters():  # exact in every dtype, should a device round its weights
        parameter.data = torch.randint_like(parameter, -8, 8) / 4
    reference.load_state_dict(layer.state_dict())
    feats, coords = (torch.randn(70, 6) + 1).to(dtype).requires_grad_(), voxel_coords(70) * 2
    exact = feats.detach().double().requires_grad_()
    actual = layer.to(device)(SparseTensor(feats, coords).to(device)).feats.cpu()
    expected = apply(reference, exact, coords[:, 0])
    assert_rounded(actual, expected, dtype)
    grad = torch.randn_like(actual)
    actual.backward(grad), expected.backward(grad.double())
    for ours, theirs in zip((feats, *layer.parameters()), (exact, *reference.parameters()), strict=True):
        assert_rounded(ours.grad, theirs.grad, ours.dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_narrows_linear_alone(device, name):
    x = SparseTensor(torch.randn(9, 6), voxel_coords(9)).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = getattr(sparse, name)(*LAYERS[name][1]).to(device)(x)
    assert out.dtype == (torch.bfloat16 if name == "Linear" else torch.float32)


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("name", LAYERS)
def test_almost_no_rows(device, name, rows):
    layer = getattr(sparse, name)(*LAYERS[name][1]).to(device)
    out = layer(SparseTensor(torch.randn(rows, 6), voxel_coords(rows)).to(device)).feats
    out.sum().backward()
    assert all(t.isfinite().all() for t in (out, *(p.grad for p in layer.parameters())))


def test_instance_norm_tracks_running_statistics(device):
    layer = sparse.InstanceNorm(3, track_running_stats=True).to(device)
    reference, dense = nn.InstanceNorm1d(3, track_running_stats=True), torch.randn(2, 3, 8) + 2
    coords = torch.cartesian_prod(torch.tensor([0, 2]), *[torch.arange(2)] * 3)
    x = SparseTensor(dense.mT.flatten(0, 1), coords).to(device)
    for training in (True, True, False):
        expected = reference.train(training)(dense).mT.flatten(0, 1)
        torch.testing.assert_close(layer.train(training)(x, batch_size=4).feats.cpu(), expected)
    torch.testing.assert_close(layer.cpu().state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", LAYERS)
def test_a_wrong_width_names_both_counts(name):
    with pytest.raises(ValueError, match=f"{name}: x must have 6 channels, got 2"):
        getattr(sparse, name)(*LAYERS[name][1])(SparseTensor(torch.randn(5, 2), voxel_coords(5)))
