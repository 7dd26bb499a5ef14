"""The torchsparse layers' kernel maps: what they pair, when they are reused, and what they allocate."""

import pytest
import torch

from compat.dialects import both_dialects, floored, random_tensor, sites_of, taps_of, written
from points_kernels.compat import torchsparse
from points_kernels.compat import torchsparse_legacy as legacy
from support.clouds import assert_equal, assert_rounded
from support.oracles import DenseGrid


def dense_result(layer, x, sites):
    grid = DenseGrid(layer.kernel_size, layer.stride, (layer.kernel_size[0] - 1) // 2, 1)
    weight = taps_of(layer.kernel.cpu().double(), layer.kernel_size)
    return grid.read(*grid.conv(x.F.cpu().double(), sites_of(x), weight), sites)


@both_dialects
def test_a_strided_layer_called_twice_returns_its_output_coordinates(device, ts):
    x, layer = random_tensor(ts, device=device), ts.nn.Conv3d(3, 2, 2, 2).to(device)
    for out in (layer(x), layer(x)):
        assert_equal(sites_of(out), floored(sites_of(x), 2))
        assert_rounded(out.F, dense_result(layer, x, sites_of(out)), torch.float32)
        out.C += 2  # nor does an edit of one result reach the next


@both_dialects
@pytest.mark.parametrize("edit", ["reassign", "in place", "move"])
def test_maps_do_not_go_stale(device, ts, edit):
    x, other = random_tensor(ts), random_tensor(ts, device=device)
    layer = ts.nn.Conv3d(3, 2, 3)
    if edit == "move":
        layer(x)
    layer.to(device)(x.to(device))
    if edit == "reassign":
        x.C = other.C
    elif edit == "in place":
        x.C.copy_(other.C)
    assert_rounded(layer(x).F, dense_result(layer, x, sites_of(x)), torch.float32)


def test_maps_are_keyed_by_padding_too(device):
    x, kernel = random_tensor(torchsparse, device=device), torch.randn(27, 3, 2).to(device)
    for padding in (0, 1):
        tensors = x, torchsparse.SparseTensor(x.F, x.C)
        cached, fresh = (torchsparse.nn.functional.conv3d(t, kernel, 3, None, 2, padding) for t in tensors)
        assert_equal(cached.C, fresh.C.cpu())
        assert_equal(cached.F, fresh.F.cpu())


def test_benchmark_mode_allocates_nothing(device, monkeypatch):
    def allocated():
        x, layer = random_tensor(legacy, device=device), legacy.nn.Conv3d(3, 2).to(device)
        with torch.profiler.profile(profile_memory=True) as profile:
            layer(x)
        return max(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events())

    monkeypatch.setattr(legacy.backends, "benchmark", True)
    assert 0 < allocated() < 2**24


def test_a_strided_centre_tap_is_not_the_identity(device):
    """Size 3, stride 3 and as many outputs as inputs, in another order; forward and backward."""
    sites = torch.tensor([[0, 6, 0, 0], [0, 4, 0, 1], [0, 0, 0, 0]], dtype=torch.int32)
    x = legacy.SparseTensor(torch.randn(3, 3), written(legacy, sites)).to(device)
    layer = legacy.nn.Conv3d(3, 2, 3, 3).to(device)
    out = layer(x)
    expected = dense_result(layer, x, floored(sites, 3))
    assert len(out.F) == len(x.F)
    assert_rounded(out.F, expected, torch.float32)
    ours, theirs = (torch.autograd.grad(feats.sum(), layer.kernel)[0] for feats in (out.F, expected))
    torch.testing.assert_close(ours, theirs)
