"""The fused layers against torch's own, which a hook makes the same modules run."""

import copy
import math

import pytest
import torch
from torch import nn

from benchmarks.harness import kept_bytes
from points_kernels.models import PointNet2Segmenter
from points_kernels.nn import FeaturePropagation, SetAbstraction, SyncBatchNorm, convert_sync_batchnorm
from support.clouds import lattice, with_nan_for_infinity
from support.recording import RecordOps, name_of
from support.routes import mlps_by_tile

FUSED_OPS = {"group_linear", "normalise_max", "batch_norm", "normalise", "mlp", "train_mlp"}


def norms_of(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]


def varied(model):
    """Negative and zero scales change which neighbour wins."""
    for norm in norms_of(model):
        nn.init.normal_(norm.running_mean, std=0.1)
        if norm.affine:
            nn.init.normal_(norm.weight[1:])
            nn.init.zeros_(norm.weight[:1])
            nn.init.normal_(norm.bias, mean=0.5)
    return model


def plain_twin(model):
    twin = copy.deepcopy(model)
    for norm in norms_of(twin):
        norm.register_forward_hook(lambda *_: None)
    return twin


def outcome(model, call, features):
    """Values, gradients and running statistics; and whether a fused kernel ran."""
    with RecordOps() as recorder:
        out = call(model, features)
    grads = []
    if out.requires_grad:
        weights = torch.linspace(-1, 2, out.numel()).view(out.shape).to(out)
        sources = [t for t in (features, *model.parameters()) if t is not None and t.requires_grad]
        grads = torch.autograd.grad(out, sources, weights)
    return (out, grads, model.state_dict()), any(name_of(op) in FUSED_OPS for op, _ in recorder.calls)


def assert_agrees(model, call, features, **tolerance):
    """By both ways through an MLP."""
    twin, tiled = plain_twin(model), copy.deepcopy(model)
    for training in True, False:
        with torch.set_grad_enabled(training):
            expected, also_fused = outcome(twin.train(training), call, features)
            for each in model, tiled:
                with mlps_by_tile(each is tiled):
                    actual, fused = outcome(each.train(training), call, features)
                assert fused and not also_fused
                torch.testing.assert_close(*with_nan_for_infinity([actual, expected]), **tolerance)


def clouds(device, channels=3, dtype=torch.float64):
    xyz = torch.stack([lattice(70), lattice(70)])
    xyz[0, 3] = math.nan
    features = torch.randn(2, channels, 70).to(device, dtype).requires_grad_()
    return xyz.to(device), features if channels else None


@pytest.mark.parametrize("npoint", [9, None])
@pytest.mark.parametrize(("channels", "widths"), [(0, [5]), (3, [33]), (0, [8, 3]), (5, [19, 8, 40])])
def test_set_abstraction(device, npoint, channels, widths):
    xyz, features = clouds(device, channels)
    layer = varied(SetAbstraction(channels, npoint, [0.1, 0.3], [6, 5], [widths, [4, 4]])).double().to(device)
    assert_agrees(layer, lambda layer, features: layer(xyz, features)[1], features)


def test_feature_propagation(device):
    xyz, features = clouds(device)
    layer = varied(FeaturePropagation(6, [9, 35])).double().to(device)
    assert_agrees(layer, lambda layer, f: layer(xyz, f, xyz[:, 20:30], f[:, :, 20:30].sin()), features)


def segmenter():
    return varied(PointNet2Segmenter(3, 4, npoints=(20, 6), radii=(0.2, 0.4), channels=(16, 24), nsample=6))


def test_a_whole_network_in_float32(device):
    xyz, features = clouds(device, dtype=torch.float32)
    assert_agrees(segmenter().to(device), lambda model, f: model(xyz, f), features, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_strays_no_further_from_float32_than_torchs_layers(device, dtype):
    xyz, features = torch.rand(2, 300, 3).to(device), torch.randn(2, 3, 300).to(device).requires_grad_()
    layer = varied(SetAbstraction(3, 60, [0.3], [8], [[16, 16, 32]])).to(device)

    def results(layer, enabled):
        def call(layer, features):
            with torch.autocast(device.type, dtype, enabled=enabled):
                return layer(xyz, features)[1]

        (out, grads, _), _ = outcome(layer, call, features)
        assert out.dtype == (dtype if enabled else torch.float32)
        return out, torch.cat([grad.flatten() for grad in grads])

    for exact, fused, plain in zip(
        results(layer, False), results(layer, True), results(plain_twin(layer), True), strict=True
    ):
        assert (fused - exact).norm() < 1.5 * (plain - exact).norm()


def test_evaluation_in_several_tiles():
    xyz, layer = torch.rand(2, 400, 3), varied(SetAbstraction(0, 300, [0.3], [32], [[8, 64]])).eval()
    for by_tile in False, True:
        with torch.no_grad(), mlps_by_tile(by_tile):
            torch.testing.assert_close(layer(xyz), plain_twin(layer)(xyz))


def test_a_nan_feature_reaches_its_balls_alone(device):
    xyz, features = clouds(device)
    layer = varied(SetAbstraction(3, 20, [0.1], [6], [[9]])).double().eval().to(device)
    with torch.no_grad():
        features[:, 0, 5::9] = math.nan
        out = layer(xyz, features)[1]
        torch.testing.assert_close(out, plain_twin(layer)(xyz, features)[1], equal_nan=True)
    assert 0 < out.isnan().sum() < out.numel()


@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_features_that_no_ball_holds_reach_no_gradient(device, filler):
    xyz, features = clouds(device)
    with torch.no_grad():
        xyz[:, 50:], features[:, :, 50:] = filler, filler
    layer = varied(SetAbstraction(3, 9, [0.3], [5], [[4, 6]])).double().to(device)
    assert_agrees(layer, lambda layer, f: layer(xyz, f)[1], features)


@pytest.mark.parametrize("spoilt", ["NaN", "infinite", "padded", "uncentred"])
def test_awkward_input(spoilt):
    xyz, features = clouds("cpu")
    with torch.no_grad():
        if spoilt == "padded":
            xyz[:, 30:], features[:, :, 30:] = 0, 0
        elif spoilt == "uncentred":
            xyz, features[:] = xyz + 5e6, features + 1e3
        else:
            features[0, 1, 0] = math.nan if spoilt == "NaN" else math.inf
    assert_agrees(segmenter().double(), lambda model, f: model(xyz, f), features, equal_nan=True)


@pytest.mark.parametrize("change", ["hook", "cumulative average"])
def test_the_plain_layers_keep_their_accuracy_on_many_uncentred_rows(change):
    xyz = torch.rand(100_000, 3)
    inputs = xyz, torch.rand(len(xyz), 3) + torch.tensor([100.0, 50, 0]), xyz[:3], torch.rand(3, 1)
    layer = FeaturePropagation(4, [4])
    exact = copy.deepcopy(layer).double()(*(t.double() for t in inputs))
    layer = plain_twin(layer) if change == "hook" else layer
    layer.mlp.norms[0].momentum = 0.1 if change == "hook" else None
    torch.testing.assert_close(layer(*inputs).double(), exact, rtol=0, atol=3e-4)


def test_frozen_weights_and_norms_without_parameters():
    xyz, features = clouds("cpu")
    layer = SetAbstraction(3, 9, [0.3], [5], [[4, 6]])
    layer.mlps[0].norms[1] = nn.BatchNorm1d(6, affine=False)
    layer.mlps[0].linears[0].requires_grad_(False)
    assert_agrees(varied(layer).double(), lambda layer, f: layer(xyz, f)[1], features.detach())


def test_second_derivatives_of_a_layer_that_runs_twice():
    xyz, features = clouds("cpu")
    layer = varied(SetAbstraction(3, 20, [0.3], [5], [[4, 3]])).double()

    def penalty_gradients(layer):
        out, sources = layer(*layer(xyz, features))[1], [features, *layer.parameters()]
        grads = torch.autograd.grad(out.sin().sum(), sources, create_graph=True)
        return grads, torch.autograd.grad(sum(g.square().sum() for g in grads), sources), layer.state_dict()

    twin = plain_twin(layer)
    torch.testing.assert_close(penalty_gradients(layer), penalty_gradients(twin))


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


@pytest.mark.parametrize("change", ["replaced child", "synchronised", "cumulative average", "hook"])
def test_steps_aside(change):
    xyz, features = clouds("cpu", dtype=torch.float32)
    layer, seen = SetAbstraction(3, 9, [0.3], [5], [[4, 6]]), []
    if change == "replaced child":
        layer.mlps[0].linears[1] = Doubled(4, 6, bias=False)
    elif change == "synchronised":
        assert isinstance(convert_sync_batchnorm(layer).mlps[0].norms[0], SyncBatchNorm)
    elif change == "cumulative average":
        layer.mlps[0].norms[1].momentum = None
    else:
        layer.mlps[0].linears[0].register_forward_hook(lambda _, inputs, out: seen.append(inputs[0].shape))
    _, fused = outcome(layer, lambda layer, f: layer(xyz, f)[1], features)
    assert not fused
    assert seen == ([(2 * 9 * 5, 6)] if change == "hook" else [])


def test_backward_keeps_under_half_of_what_torchs_layers_do():
    model, xyz = PointNet2Segmenter(0, 4), torch.rand(1, 4096, 3)
    assert kept_bytes(lambda: model(xyz)) < 0.5 * kept_bytes(lambda: plain_twin(model)(xyz))
