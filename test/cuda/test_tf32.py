"""Which calls multiply float32 in TF32, which switch each follows, and how far that moves a result."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from points_kernels import sparse
from points_kernels.compat import MinkowskiEngine as ME
from points_kernels.compat import torchsparse, torchsparse_legacy
from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.models import SparseUNet
from points_kernels.sparse import SparseTensor, conv3d
from support.clouds import voxel_coords
from support.dense_reference import assert_matches_dense
from support.native_build import ROOT
from support.precision import SWITCHES, allow_tf32
from support.routes import ROUTES

TENSOR_CORES = r"Tiling<.*, true> >"
UNIT = 2**-11  # the most by which rounding to TF32 moves a value, as a share of it
EXACT, ROUNDED = 1 + 3 * 2**-12, 1 + 2**-10
ORIGIN = torch.zeros(1, 4, dtype=torch.int32)


def native(layer, feats, coords):
    return layer(SparseTensor(feats, coords)).feats


def on_spconv(layer, feats, coords):
    return layer(spconv.SparseConvTensor(feats, coords, [3, 3, 3], 1)).features


def on(library):
    return lambda layer, feats, coords: layer(library.SparseTensor(feats, coords)).F


def generative(layer, feats, coords):
    return layer(torchsparse.SparseTensor(feats, coords, 2, (1, 1, 1, 1))).F[:1]


def hashmap_config():
    config = torchsparse.nn.functional.conv_config.get_default_conv_config()
    config.kmap_mode = "hashmap"
    return config


# Each layer, how to call it, and the switch that it follows.
LAYERS = {
    "Conv3d": (partial(sparse.Conv3d, 2, 2, bias=False), native, "native"),
    "ConvTranspose3d": (partial(sparse.ConvTranspose3d, 2, 2, bias=False), native, "native"),
    "Linear": (partial(sparse.Linear, 2, 2, bias=False), native, None),
    "spconv": (partial(spconv.SubMConv3d, 2, 2, 3, bias=False), on_spconv, "spconv"),
    "torchsparse": (partial(torchsparse.nn.Conv3d, 2, 2), on(torchsparse), "torchsparse"),
    "torchsparse, generative": (
        lambda: torchsparse.nn.Conv3d(2, 2, 2, 2, transposed=True, generative=True, config=hashmap_config()),
        generative,
        "torchsparse",
    ),
    "torchsparse, bird's-eye view": (
        partial(torchsparse.nn.ToBEVConvolution, 2, 2, 1),
        on(torchsparse),
        None,
    ),
    "legacy torchsparse": (partial(torchsparse_legacy.nn.Conv3d, 2, 2), on(torchsparse_legacy), None),
    "MinkowskiEngine": (partial(ME.MinkowskiConvolution, 2, 2, 3, dimension=3), on(ME), None),
    "MinkowskiEngine's pooling": (partial(ME.MinkowskiSumPooling, 3, dimension=3), on(ME), None),
}


def probe(name, device):
    """A call whose one product shows its precision: it gives `EXACT` or `ROUNDED`."""
    make, call, _ = LAYERS[name]
    layer, coords = make().to(device), ORIGIN.to(device)
    for weight in layer.parameters():
        nn.init.ones_(weight)
    feats = torch.tensor([[EXACT, 0]], device=device, requires_grad=True)
    return lambda: call(layer, feats, coords)[0, 0], feats


@pytest.mark.parametrize("switch", [None, *SWITCHES])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_follows_its_own_switch_alone_and_rounds_to_nearest(on_gpu, name, switch):
    rounds = switch is not None and switch == LAYERS[name][2]
    with allow_tf32(switches=[switch] if switch else []), on_gpu() as gpu:
        call, feats = probe(name, gpu.device)
        out = call()
        (grad,) = torch.autograd.grad(out, feats, torch.full_like(out, EXACT))
        assert out.item() == grad[0, 0].item() == (ROUNDED if rounds else EXACT)
    assert gpu.launched(TENSOR_CORES) == rounds


@pytest.mark.parametrize("name", LAYERS)
def test_the_cpu_never_rounds(name):
    with allow_tf32():
        assert probe(name, "cpu")[0]().item() == EXACT


def test_the_defaults_and_each_of_torchs_ways_to_set_its_switch():
    """In a process of its own, since torch cannot be brought back to the state that it starts in."""
    script = """
import torch, points_kernels.compat
from torch.backends import cudnn
from points_kernels._core.torch_internals import switches
points_kernels.compat.install("spconv", "torchsparse")
import spconv.constants, torchsparse.backends
assert switches.conv_tf32 and torchsparse.backends.allow_tf32 and not spconv.constants.SPCONV_ALLOW_TF32
assert spconv.constants is points_kernels.compat.spconv.constants
assert torchsparse.backends is points_kernels.compat.torchsparse.backends
torch.set_float32_matmul_precision("highest")
assert switches.conv_tf32
with cudnn.flags(enabled=True, allow_tf32=False):
    assert not switches.conv_tf32
assert switches.conv_tf32
cudnn.allow_tf32 = False
torch.set_float32_matmul_precision("high")
assert not switches.conv_tf32
for owner in (torch.backends, cudnn, cudnn.conv):  # each overrules the one before
    for precision in ("tf32", "ieee"):
        owner.fp32_precision = precision
        assert switches.conv_tf32 == (precision == "tf32"), owner
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize(("name", "fullgraph"), [("Conv3d", True), ("spconv", False), ("torchsparse", False)])
def test_compiled_code_follows_a_later_change_of_the_switch(on_gpu, name, fullgraph):
    torch.compiler.reset()
    with on_gpu() as gpu:
        compiled = torch.compile(probe(name, gpu.device)[0], fullgraph=fullgraph, backend="aot_eager")
        for allowed in (True, False, True):
            with allow_tf32(allowed):
                assert compiled().item() == (ROUNDED if allowed else EXACT)


class Exported(nn.Module):
    def forward(self, feats, coords):
        return conv3d(SparseTensor(feats, coords), feats.new_ones(1, 1, 1, 2, 1)).feats


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("allowed", [False, True])
def test_an_exported_program_keeps_the_precision_that_it_was_exported_with(on_gpu, allowed, strict):
    with on_gpu() as gpu:
        inputs = torch.tensor([[EXACT, 0]], device=gpu.device), ORIGIN.to(gpu.device)
        with allow_tf32(allowed):
            program = torch.export.export(Exported(), inputs, strict=strict)
        with allow_tf32(not allowed):
            assert program.module()(*inputs).item() == (ROUNDED if allowed else EXACT)


@pytest.mark.parametrize("channels", [(4, 32), (96, 19), (40, 112)], ids=str)
def test_it_is_exact_on_values_that_it_can_hold(device, channels):
    options = {"dtypes": (torch.float32,) * 2, "coords": voxel_coords(90, 5), "rounded_to": torch.float16}
    with allow_tf32():
        assert_matches_dense(device, "plain", (3, 1, 1, 1), channels, **options)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("channels", "stride"), [((4, 32), 1), ((40, 72), 2)], ids=str)
def test_each_sum_is_within_the_rounding_of_its_products(on_gpu, route, channels, stride):
    """Two rounded operands move a product by `2 * UNIT`. The same call on magnitudes sums those products."""
    coords, feats, weight = voxel_coords(90, 5), torch.randn(90, channels[0]), torch.randn(3, 3, 3, *channels)
    grad = torch.randn_like(conv3d(SparseTensor(feats, coords), weight, stride=stride).feats)

    def results(feats, weight, grad):
        inputs = feats.clone().requires_grad_(), weight.clone().requires_grad_()
        out = conv3d(SparseTensor(inputs[0], coords.to(feats.device)), inputs[1], stride=stride).feats
        return [t.detach().cpu().double() for t in (out, *torch.autograd.grad(out, inputs, grad))]

    exact = results(*(t.double() for t in (feats, weight, grad)))
    magnitudes = results(*(t.double().abs() for t in (feats, weight, grad)))
    with allow_tf32(), route(), on_gpu() as gpu:
        actual = results(*(t.to(gpu.device) for t in (feats, weight, grad)))
    adding = 27 * max(channels) * 2**-23  # each float32 addition may truncate
    for ours, theirs, magnitude in zip(actual, exact, magnitudes, strict=True):
        error = (ours - theirs).abs()
        assert (error <= (2 * UNIT + UNIT**2 + adding) * magnitude).all()
        assert UNIT / 10 < error.norm() / theirs.norm() < UNIT  # errors of either sign cancel


def test_tensor_cores_truncate_their_sums(on_gpu):
    """To nearest, these would give 1 + 2^-23. On hardware, this holds the emulator's model to account."""
    with allow_tf32(), on_gpu() as gpu:
        x = SparseTensor(torch.tensor([[1, 3 * 2**-25]]), ORIGIN).to(gpu.device)
        assert conv3d(x, torch.ones(1, 1, 1, 2, 1, device=gpu.device)).feats.item() == 1


def test_a_unet_is_within_the_rounding_of_its_layers_and_trains(on_gpu):
    """Only the first step meets the CPU's, since a ReLU that rounding flips changes the later ones."""
    x, labels = SparseTensor(torch.randn(150, 3), voxel_coords(150, 6)), torch.randint(4, (150,))
    model = SparseUNet(3, 4, channels=(8, 16))
    layers = sum(isinstance(layer, sparse.Conv3d | sparse.ConvTranspose3d) for layer in model.modules())
    expected = model(x).detach()
    with allow_tf32(), on_gpu() as gpu:
        model, x = model.to(gpu.device), SparseTensor(x.feats, x.coords).to(gpu.device)
        logits = model(x)
        cross_entropy(logits, labels.to(gpu.device)).backward()
        torch.optim.SGD(model.parameters(), 0.3).step()
        logits, trained = logits.detach().cpu(), model(x).detach().cpu()
    assert gpu.launched(TENSOR_CORES) and (logits - expected).norm() < layers * UNIT * expected.norm()
    assert cross_entropy(trained, labels) < 0.9 * cross_entropy(logits, labels)
