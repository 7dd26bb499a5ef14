"""Fused norms, residuals and ReLUs, against torch's own layers and against the same model unfused."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import batch_norm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from points_kernels.compat import torchsparse
from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.fusion.norm import apply_norm
from points_kernels.fusion.sequence import Shortcut, run_layers
from points_kernels.models import SparseUNet
from points_kernels.sparse import BatchNorm, Conv3d, ConvTranspose3d, ReLU, Sequential, SparseTensor
from points_kernels.sparse._fusion import NATIVE
from support.clouds import FLOATS, voxel_coords, with_nan_for_infinity
from support.routes import plain_paths


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))

    def ran_torchs_norm(self):
        return any(name.startswith("aten::") and "batch_norm" in name for name in self.names)


def randomised(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            for state in norm.weight, norm.bias, norm.running_mean:
                nn.init.normal_(state)
            nn.init.uniform_(norm.running_var, 0.5, 2)
    return model


def assert_within(actual, expected, share):
    """`share` is of each tensor's largest value."""
    for ours, theirs in zip(actual, expected, strict=True):
        atol = share * float(theirs.detach().abs().max())
        torch.testing.assert_close(ours.cpu().double(), theirs.cpu().double(), rtol=0, atol=atol)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "channels"), [(2, 1), (37, 5), (700, 32), (1100, 70)])
@pytest.mark.parametrize(("residual", "relu"), [(False, False), (False, True), (True, True), (True, False)])
def test_a_training_norm_equals_torchs_in_float64(device, dtype, rows, channels, residual, relu):
    wide = torch.promote_types(dtype, torch.float32)
    layer = randomised(BatchNorm(channels, dtype=wide))
    exact = copy.deepcopy(layer.norm).double()
    feats, other, grad = torch.randn(3, rows, channels).to(dtype)

    inputs = [t.to(device).requires_grad_() for t in (feats.clone(), other.clone())]
    x = SparseTensor(inputs[0], voxel_coords(rows, 12).to(device))
    steps = [layer.to(device), *[Shortcut(lambda: x.with_feats(inputs[1]))] * residual, *[ReLU()] * relu]
    with Calls() as calls:
        out = run_layers(NATIVE, steps, x).feats
    grads = torch.autograd.grad(out, [*inputs[: 1 + residual], *layer.parameters()], grad.to(device))
    assert calls.names.count("points_kernels::batch_norm") == 1 and not calls.ran_torchs_norm()

    inputs = [t.double().requires_grad_() for t in (feats, other)]
    expected = exact(inputs[0]) + residual * inputs[1]
    expected = expected.relu() if relu else expected
    wanted = torch.autograd.grad(expected, [*inputs[: 1 + residual], *exact.parameters()], grad.double())
    assert out.dtype == dtype
    assert_within([out], [expected], torch.finfo(dtype).eps + 16 * torch.finfo(wide).eps)
    if rows > 2:  # with two, the gradient is what little is left of a cancellation
        assert_within(grads, wanted, torch.finfo(dtype).eps + 16 * torch.finfo(wide).eps)
    assert_within(layer.norm.buffers(), exact.buffers(), 4 * torch.finfo(wide).eps)


def test_a_large_mean_does_not_swamp_the_variance(device):
    feats = torch.randn(3000, 3) * 0.01 + 1000
    out = BatchNorm(3).to(device)(SparseTensor(feats, voxel_coords(3000, 20)).to(device)).feats
    # The mean is held in float32, whose step at 1000 is 0.006 of this spread.
    assert_within([out], [batch_norm(feats.double(), None, None, training=True)], 1e-3)


def test_nan_passes_through_a_fused_relu(device):
    feats = torch.randn(9, 2).index_put_((torch.tensor(3), torch.tensor(0)), torch.tensor(torch.nan))
    out = Sequential(BatchNorm(2), ReLU()).to(device)(SparseTensor(feats, voxel_coords(9)).to(device)).feats
    assert out[:, 0].isnan().all() and out[:, 1].isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("channels", "groups"),
    [(8, 1), (35, 1), pytest.param(136, 1, marks=pytest.mark.full_if_emulated), (12, 3), (9, 9)],
)
def test_evaluation_folds_everything_into_the_convolution(device, dtype, channels, groups):
    wide = torch.promote_types(dtype, torch.float32)
    conv = Conv3d(channels, channels, groups=groups).to(dtype)
    norm = randomised(BatchNorm(channels, dtype=wide)).eval()
    x = SparseTensor(torch.randn(70, channels).to(dtype), voxel_coords(70, 4))
    with torch.no_grad():
        convolved = copy.deepcopy(conv).double()(x.to(torch.float64)).feats
        expected = (copy.deepcopy(norm.norm).double()(convolved) + x.feats).relu()
        x, steps = x.to(device), [conv.to(device), norm.to(device)]
        conv(x)  # builds the map
        with Calls() as calls:
            out = run_layers(NATIVE, [*steps, Shortcut(lambda: x), ReLU()], x).feats
    assert [name for name in calls.names if "points_kernels" in name] == ["points_kernels::convolve"]
    assert not calls.ran_torchs_norm() and out.dtype == dtype
    assert_within([out], [expected], torch.finfo(dtype).eps + 16 * torch.finfo(wide).eps)


def native_unet(feats, coords):
    model = SparseUNet(3, 4, channels=(8, 12))
    return model, lambda model, feats: model(SparseTensor(feats, coords))


def native_sequence(feats, coords):
    down, up = Conv3d(3, 8, 2, 2, bias=False), ConvTranspose3d(8, 5, 2, 2, bias=False)
    model = Sequential(down, BatchNorm(8), ReLU(), nn.Sequential(up, BatchNorm(5)), ReLU(inplace=True))
    return model, lambda model, feats: model(SparseTensor(feats, coords)).feats


def torchsparse_resnet(feats, coords):
    model = torchsparse.backbones.SparseResNet([(2, 8, 3, 1), (2, 6, 2, 2)], in_channels=3)
    return model, lambda model, feats: model(torchsparse.SparseTensor(feats, coords))[-1].feats


def spconv_block(feats, coords):
    model = spconv.SparseSequential(spconv.SubMConv3d(3, 8, 3, bias=False), nn.BatchNorm1d(8), nn.ReLU())
    grid = coords - coords.amin(0), [12, 12, 12], 3
    return model, lambda model, feats: model(spconv.SparseConvTensor(feats, *grid)).features


MODELS = native_unet, native_sequence, torchsparse_resnet, spconv_block


def prepared(make, device, dtype=torch.float64):
    feats = torch.randn(120, 3).to(device, dtype)
    model, run = make(feats, voxel_coords(120, 5).to(device))
    return randomised(model).to(torch.promote_types(dtype, torch.float32)), run, feats


def trained(model, run, feats):
    """The result, gradients and running statistics after two passes, and then the result in evaluation."""
    model, feats = copy.deepcopy(model).to(feats.device), feats.clone().requires_grad_()
    for _ in range(2):
        out = run(model, feats)
        out.sin().sum().backward()
    with torch.no_grad():
        evaluated = run(model.eval(), feats)
    return [out, evaluated, feats.grad, *(p.grad for p in model.parameters()), *model.buffers()]


@pytest.mark.full_if_emulated
@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize(("dtype", "share"), [(torch.float64, 1e-12), (torch.float32, 2e-4)])
def test_fused_models_equal_plain_ones(device, make, dtype, share):
    parts = prepared(make, device, dtype)
    with Calls() as fused:
        actual = trained(*parts)
    with Calls() as plain, plain_paths():
        expected = trained(*parts)
    assert plain.ran_torchs_norm() and not fused.ran_torchs_norm()
    assert_within(actual, expected, share)


@pytest.mark.filterwarnings("ignore:.*duplicate coordinates")
@pytest.mark.parametrize("make", [native_unet, native_sequence])
@pytest.mark.parametrize("spoilt", ["NaN", "infinite", "padded", "uncentred"])
def test_fused_models_equal_plain_ones_on_awkward_input(make, spoilt):
    feats, coords = torch.randn(120, 3).double(), voxel_coords(120, 5)
    if spoilt == "padded":
        feats[60:], coords[60:] = 0, 0
    elif spoilt == "uncentred":
        feats += 1e4
    else:
        feats[7, 1] = torch.nan if spoilt == "NaN" else torch.inf
    model, run = make(feats, coords)
    model = randomised(model).double().eval()

    def results():
        """Evaluation comes first, while the running statistics are finite."""
        with torch.no_grad():
            evaluated = run(model, feats)
        return with_nan_for_infinity([evaluated, *trained(copy.deepcopy(model).train(), run, feats)])

    with plain_paths():
        expected = results()
    torch.testing.assert_close(results(), expected, equal_nan=True)


@pytest.mark.full_if_emulated
@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_half_precision_fused_models_are_as_accurate_as_plain_ones(device, make, dtype):
    """A ReLU that rounding flips changes a gradient by much more than that rounding, on either path."""
    model, run, feats = prepared(make, device, torch.float32)
    exact = trained(copy.deepcopy(model).double(), run, feats.double())

    def error():
        with torch.autocast(device.type, dtype):
            results = trained(model, run, feats)
        assert results[0].dtype == results[1].dtype == dtype
        pairs = zip(results, exact, strict=True)
        return sum(
            float((a.detach() - b.detach()).double().norm() / b.detach().double().norm()) for a, b in pairs
        )

    fused = error()
    with plain_paths():
        assert fused < 2 * error()


@pytest.mark.full
@pytest.mark.parametrize("make", [native_unet, native_sequence])
def test_compiled_models_equal_fused_ones(make):
    model, run, feats = prepared(make, "cpu")
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_within(trained(model, compiled, feats), trained(model, run, feats), 1e-12)


def test_second_derivatives(device):
    model = randomised(SparseUNet(2, 2, channels=(2, 3))).to(device, torch.float64)
    feats, coords = torch.randn(14, 2).to(device, torch.float64), voxel_coords(14, 3).to(device)

    def penalty_gradients():
        leaves = [feats.clone().requires_grad_(), *model.parameters()]
        first = torch.autograd.grad(
            model(SparseTensor(leaves[0], coords)).sin().sum(), leaves, create_graph=True
        )
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    fused = penalty_gradients()
    with plain_paths():
        assert_within(fused, penalty_gradients(), 1e-9)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    model, run, feats = prepared(native_unet, "cpu")

    def checkpointed(model, feats):
        return checkpoint(run, model, feats, use_reentrant=use_reentrant)

    gradients = slice(2, 3 + len(list(model.parameters())))
    assert_within(
        trained(model, checkpointed, feats)[gradients], trained(model, run, feats)[gradients], 1e-12
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("make", [native_unet, torchsparse_resnet, spconv_block])
def test_every_hook_sees_its_own_layers_result(make, training):
    model, run, feats = prepared(make, "cpu")
    model.train(training)

    def features_of(out):
        out = out[-1] if isinstance(out, list) else out
        return getattr(out, "feats", getattr(out, "features", out)).clone()

    def seen_by_a_hook_on(layer):
        seen = []
        with (
            layer.register_forward_hook(lambda _, args, out: seen.append(features_of(out))),
            torch.set_grad_enabled(training),
        ):
            seen.append(run(model, feats))
        return seen

    for layer in model.modules():
        fused = seen_by_a_hook_on(layer)
        with plain_paths():
            assert_within(fused, seen_by_a_hook_on(layer), 1e-12)


def test_a_replaced_layer_is_called():
    class Negated(ReLU):
        def forward(self, x):
            return x.with_feats(-x.feats)

    x, norm = SparseTensor(torch.randn(9, 2), voxel_coords(9)), BatchNorm(2)
    torch.testing.assert_close(Sequential(norm, Negated())(x).feats, -norm(x).feats)


def test_a_norms_replaced_child_is_called():
    x, layer = SparseTensor(torch.randn(9, 2), voxel_coords(9)), BatchNorm(2)
    layer.norm = nn.Tanh()
    torch.testing.assert_close(Sequential(layer, ReLU())(x).feats, x.feats.tanh().relu())


@pytest.mark.parametrize("hooked", [False, True])
def test_apply_norm_gives_a_recipe_only_where_it_fused(hooked):
    norm, x = randomised(nn.BatchNorm1d(3)), torch.randn(9, 3)
    expected = copy.deepcopy(norm)(x)
    if hooked:
        norm.register_forward_hook(lambda *_: None)
    with Calls() as calls:
        out, recipe = apply_norm(norm, x)
    torch.testing.assert_close(out, expected)
    assert calls.ran_torchs_norm() == hooked and (recipe is None) == hooked
    assert recipe is None or torch.equal(recipe.make(), out)


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}])
@pytest.mark.parametrize("training", [True, False])
def test_each_option_of_the_norm(options, training):
    layer, plain = BatchNorm(3, **options).train(training), nn.BatchNorm1d(3, **options).train(training)
    for _ in range(2):
        x = SparseTensor(torch.randn(20, 3, requires_grad=True), voxel_coords(20))
        results = Sequential(layer, ReLU())(x).feats, plain(x.feats).relu()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), x.feats) for out in results))
    torch.testing.assert_close(layer.norm.state_dict(), plain.state_dict())


def test_a_unet_keeps_less_for_backward():
    model, run, feats = prepared(native_unet, "cpu")

    def kept_bytes():
        storages = {}

        def keep(tensor):
            if tensor.is_floating_point() and tensor.dim() == 2:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            run(model, feats)
        return sum(storages.values())

    fused = kept_bytes()
    with plain_paths():
        assert fused < 0.8 * kept_bytes()
