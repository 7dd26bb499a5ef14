"""Models that failed on the original libraries."""

import copy

import pytest
import torch
from torch import nn

from compat.dialects import both_dialects, floored, random_tensor, sites_of, taps_of, written
from points_kernels.compat import torchsparse
from points_kernels.compat import torchsparse_legacy as legacy
from points_kernels.nn import DynamicScatter, SyncBatchNorm, Voxelization
from support.clouds import assert_equal, assert_rounded, voxel_coords
from support.oracles import DenseGrid

HALVES = [torch.float16, torch.bfloat16]


def assert_trains(model, loss_of, steps=3):
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.02), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = loss_of()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    for name, parameter in model.named_parameters():
        assert parameter.grad.dtype == parameter.dtype, name
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name


@both_dialects
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_half_features_train_float32_layers(device, ts, half, autocast):
    model = nn.Sequential(
        ts.nn.Conv3d(3, 4, 3),
        ts.nn.BatchNorm(4),
        ts.nn.Conv3d(4, 4, 3, transposed=True),
        ts.nn.Conv3d(4, 2, 1, bias=True),
    ).to(device)
    x = random_tensor(ts, 60, dtype=torch.float32 if autocast else half, device=device)
    x.F.requires_grad_()

    def loss():
        with torch.autocast(device.type, half, enabled=autocast):
            out = model(x).F
        assert out.dtype == half
        return (out.float() - 1).square().mean()

    assert_trains(model, loss)
    assert x.F.grad.dtype == x.F.dtype


@pytest.mark.parametrize("size", [1, 3])
def test_half_weight_gradients_accumulate_in_float32(device, size):
    x, layer = random_tensor(legacy, 100, 1), legacy.nn.Conv3d(1, 1, size, transposed=True).to(device)
    x.F = torch.full((100, 1), 1000.0).half()
    layer(x.to(device)).F.sum().backward()
    assert layer.kernel.grad.flatten()[size**3 // 2] == 100_000  # past float16's largest


@pytest.mark.parametrize("average", [True, False], ids=["mean", "max"])
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_a_half_voxel_encoder_runs_through_norm_and_scatter(device, half, average):
    grid, points = ([1, 1, 2], [0, 0, 0, 3, 3, 4]), torch.rand(120, 4) * 4 - 0.25
    encoder = nn.Sequential(nn.Linear(4, 8, bias=False), SyncBatchNorm(8), nn.ReLU()).to(device)
    coors = nn.functional.pad(Voxelization(*grid, -1)(points.to(device)), (1, 0))
    inside = (coors.cpu() >= 0).all(1)
    cells, inverse = coors.cpu()[inside].unique(dim=0, return_inverse=True)

    def loss():
        with torch.autocast(device.type, half):
            feats = encoder(points.to(device))
            voxels, voxel_coors = DynamicScatter(*grid, average)(feats, coors)
        rows, reduce = feats.cpu().double()[inside], torch.mean if average else torch.amax
        assert_equal(voxel_coors, cells)
        assert_rounded(voxels, torch.stack([reduce(rows[inverse == v], 0) for v in range(len(cells))]), half)
        return voxels.float().square().mean()

    assert_trains(encoder, loss)


class Reported(nn.Module):
    """Every oddity of the model whose backward pass raised "shape [27, 32, 4] is invalid"."""

    def __init__(self, ts, stem_channels=3, unet_channels=2, gate_channels=4):
        super().__init__()
        self.ts, conv = ts, ts.nn.Conv3d
        self.branches = nn.ModuleList(conv(stem_channels, 2, size) for size in (2, 3, 4, 5, 8, 12))
        self.unet = ts.backbones.SparseResUNet(2, [2], [2], in_channels=unet_channels)
        self.pool = ts.nn.GlobalAvgPool()
        self.gate = nn.Sequential(conv(gate_channels, 2, 1), ts.nn.LeakyReLU(), conv(2, 4, 1))

    def forward(self, feats, coords):
        total, *others = (branch(self.ts.SparseTensor(feats, coords.clone())) for branch in self.branches)
        for other in others:  # equal coordinates, unrelated caches
            total += other
        joined = self.ts.cat([self.unet(total)[-1], others[-1]])
        summary = copy.copy(joined)
        summary.F = self.pool(joined)
        joined.F = joined.F * self.gate(summary).F.sigmoid()
        return joined


@both_dialects
@pytest.mark.filterwarnings("ignore:.*duplicate coordinates")
@pytest.mark.parametrize(
    ("mistake", "expected", "got"),
    [("stem_channels", 4, 3), ("unet_channels", 4, 2), ("gate_channels", 3, 4)],
)
def test_wrong_channel_counts_raise_in_forward(device, ts, mistake, expected, got):
    x = random_tensor(ts, 6, side=2, device=device)
    with pytest.raises(ValueError, match=f"expects {expected} input channels, but the input has {got}"):
        Reported(ts, **{mistake: expected}).to(device)(x.F, x.C)


@both_dialects
@pytest.mark.filterwarnings("ignore:.*duplicate coordinates")
def test_the_corrected_model_trains(device, ts):
    sites = voxel_coords(24, 4, clouds=1)
    coords, feats = written(ts, torch.cat([sites, sites[:6]])).to(device), torch.randn(30, 3).to(device)
    model = Reported(ts).to(device)

    def loss():
        out = model(feats, coords)
        assert_equal(out.C, coords.cpu())
        assert_equal(out.F[24:, 2:], out.F[:6, 2:].cpu())  # a duplicate gets its site's value
        return (out.F - 1).square().mean()

    assert_trains(model, loss, steps=2)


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
