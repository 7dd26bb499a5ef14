"""Whole networks on the MinkowskiEngine layer: what they cost, and the ways in which they are trained."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from benchmarks.minkowski_jobs import twins
from points_kernels import sparse
from points_kernels.compat import MinkowskiEngine as ME
from points_kernels.compat.MinkowskiEngine.modules.resnet_block import BasicBlock, Bottleneck
from points_kernels.compat.MinkowskiEngine.modules.senet_block import SEBasicBlock, SEBottleneck
from points_kernels.nn import SyncBatchNorm
from support.clouds import voxel_coords
from support.minkowski_oracle import random_tensor
from support.recording import RecordOps, name_of
from support.routes import ROUTES, plain_paths
from support.training import assert_trains


def test_a_minkunet_equals_the_native_network_and_builds_the_same_maps(device):
    features, coords = torch.randn(150, 3).double().to(device), voxel_coords(150).to(device)
    results, calls = [], []
    for net, kind in zip(twins(3, 4, (4, 6, 8), 1), (sparse.SparseTensor, ME.SparseTensor), strict=True):
        leaf = features.clone().requires_grad_()
        with RecordOps() as recorder:
            out = net.double().to(device)(kind(leaf, coords))
            results.append((out, torch.autograd.grad(out.sin().sum(), leaf), list(net.buffers())))
        names = [name_of(op) for op, _ in recorder.calls]
        calls.append(Counter(name for name in names if any(word in name for word in ("map", "site", "plan"))))
    assert_close(*results)
    assert calls[0] == calls[1] and calls[0]["window_map"] == 5


def kept_for_backward(out):
    """The bytes of the float matrices that the graph holds."""
    pending, seen, storages = [out.grad_fn], set(), {}
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
        for tensor in (*saved, *getattr(node, "saved_tensors", ())):
            if torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.dim() == 2:
                storages[tensor.data_ptr()] = tensor.nbytes
    return sum(storages.values())


def test_a_minkunet_keeps_no_more_for_backward_than_the_fused_native_network():
    features, coords = torch.randn(300, 3), voxel_coords(300)
    native, layered = twins(3, 4, (4, 6, 8), 2)
    fused = kept_for_backward(native(sparse.SparseTensor(features, coords)))
    assert kept_for_backward(layered(ME.SparseTensor(features, coords))) <= fused
    with plain_paths():
        assert kept_for_backward(layered(ME.SparseTensor(features, coords))) > 1.15 * fused


# What a model may do between a norm, a ReLU and a convolution. Each is given the norm's result.
def in_turn(y, relu, conv):
    return conv(relu(y))


def without_the_relu(y, relu, conv):
    return conv(y)


def with_the_relus_input_again(y, relu, conv):
    return conv(relu(y)) + y


def with_a_reader_before_the_relu(y, relu, conv):
    return ME.MinkowskiAvgPooling(3, dimension=3)(y) + conv(relu(y))


def with_features_seen_before_the_relu(y, relu, conv):
    seen = y.F
    return conv(relu(y)) * seen


def with_a_shallow_copy(y, relu, conv):
    twin = copy.copy(y)
    return conv(relu(y)) * twin


def edited_before_the_relu(y, relu, conv):
    y.F.data.mul_(2)
    return conv(relu(y))


def edited_through_the_relus_input(y, relu, conv):
    rectified = relu(y)
    y.F.data.mul_(2)
    return conv(rectified)


def with_other_features_assigned(y, relu, conv):
    rectified = relu(y)
    rectified._F = torch.ones_like(rectified._features)
    return conv(rectified) * y


def checkpointed(y, relu, conv):
    return checkpoint(conv, relu(y), use_reentrant=False) + y


USES = [
    in_turn,
    without_the_relu,
    with_the_relus_input_again,
    with_a_reader_before_the_relu,
    with_features_seen_before_the_relu,
    with_a_shallow_copy,
    edited_before_the_relu,
    edited_through_the_relus_input,
    with_other_features_assigned,
    checkpointed,
]


@pytest.mark.parametrize("use", USES)
def test_fused_layers_equal_plain_ones_to_the_second_derivative(use):
    x, results = random_tensor().requires_grad_(), []
    layers = (
        ME.MinkowskiBatchNorm(2),
        ME.MinkowskiReLU(inplace=True),
        ME.MinkowskiConvolution(2, 2, 3, dimension=3),
    )
    leaves = [x.F, *nn.ModuleList(layers).double().parameters()]
    for route in ROUTES:
        with route():
            out = use(layers[0](x), *layers[1:]).F
            first = torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True)
            again = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
            results.append((out, first, torch.autograd.grad(sum(g.square().sum() for g in again), leaves)))
    assert_close(*results)


def test_editing_a_norms_input_is_still_noticed():
    x = random_tensor().requires_grad_() * 1
    y = ME.MinkowskiBatchNorm(2).double()(x)
    x += x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ME.MinkowskiReLU(inplace=True)(y).F.sum().backward()


class Everything(nn.Module):
    """One of each kind of layer, from a field to its points."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(
            ME.MinkowskiLinear(3, 8), ME.MinkowskiPReLU(), ME.MinkowskiSinusoidal(8, 8)
        )
        self.body = nn.Sequential(
            ME.MinkowskiToSparseTensor(),
            BasicBlock(8, 8, dimension=3),
            ME.MinkowskiMaxPooling(2, 2, dimension=3),
            SEBottleneck(8, 2, reduction=1),
            ME.MinkowskiSumPooling(3, dimension=3),
            ME.MinkowskiInstanceNorm(8),
            ME.MinkowskiChannelwiseConvolution(8, 2, dimension=3),
            ME.MinkowskiGenerativeConvolutionTranspose(8, 3, 2, 2, bias=True, dimension=3),
        )

    def forward(self, features, points):
        field = self.embed(ME.TensorField(features, points))
        x = self.body(field)
        x = ME.MinkowskiUnion()(x, ME.MinkowskiPruning()(x, x.C[:, 1] > 2))
        return (x.slice(field) + x.interpolate(field)).F


def random_points(rows):
    return torch.randn(rows, 3), torch.cat([torch.randint(2, (rows, 1)), torch.rand(rows, 3) * 6], 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(device, dtype, autocast):
    net, (features, points) = Everything().to(device), (part.to(device) for part in random_points(60))
    exact = net(features, points)
    with torch.autocast(device.type, dtype, enabled=autocast):
        out = net(features if autocast else features.to(dtype), points)
    out.float().square().mean().backward()
    assert out.dtype == dtype
    assert (out - exact).norm() < 16 * torch.finfo(dtype).eps * exact.norm()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in net.parameters())


def test_sum_pooling_is_not_narrowed_by_autocast():
    x, pool = random_tensor().float(), ME.MinkowskiSumPooling(3, dimension=3)
    with torch.autocast("cpu", torch.bfloat16):
        out = pool(x)
    assert torch.equal(out.F, pool(x).F)


def test_it_trains_after_running_in_inference_mode():
    net, (features, points) = Everything(), random_points(60)
    with torch.inference_mode():
        net.eval()(features, points)
    assert_trains(net.train(), lambda: (net(features, points) - features).square().mean())


def test_no_rows(device):
    net, (features, points) = Everything().to(device), (part.to(device) for part in random_points(0))
    out = net(features, points)
    out.sum().backward()
    assert out.shape == (0, 3) and not any(p.grad.any() for p in net.parameters())
    x = ME.SparseTensor(features, points.int())
    assert x.decomposed_features == [] and x.dense(torch.Size([1, 3, 2, 2, 2]))[0].shape == (1, 3, 2, 2, 2)
    assert x.features_at_coordinates(points.new_zeros(1, 4)).tolist() == [[0, 0, 0]]


@pytest.mark.full
def test_it_compiles_with_graph_breaks():
    net = ME.MinkowskiConvolution(2, 2, 2, 2, dimension=3).double()
    x = random_tensor()

    def run(features):
        return net(ME.SparseTensor(features, x.C)).F

    assert_close(torch.compile(run, backend="eager")(x.F), run(x.F))


@pytest.mark.parametrize("kind", [BasicBlock, Bottleneck, SEBasicBlock, SEBottleneck])
def test_resnet_blocks(kind):
    width, squeezes = 16 * kind.expansion, kind in (SEBasicBlock, SEBottleneck)
    downsample = ME.MinkowskiConvolution(2, width, 1, 2, dimension=2)
    block = kind(2, 16, 2, 3, downsample, **{"D" if squeezes else "dimension": 2}).double()
    windows = [(3, 2, 3), (3, 1, 3)] if kind.expansion == 1 else [(1, 1, 1), (3, 2, 3), (1, 1, 1)]
    x = out = random_tensor(2)
    for number, window in enumerate(windows, start=1):
        conv = ME.MinkowskiConvolution(
            out.shape[1], width if number == len(windows) else 16, *window, dimension=2
        )
        conv.double().load_state_dict(block.get_submodule(f"conv{number}").state_dict())
        out = block.get_submodule(f"norm{number}")(
            conv(out if number == 1 else ME.MinkowskiFunctional.relu(out))
        )
    features = out.F
    if squeezes:
        means = torch.stack([part.mean(0) for part in out.decomposed_features])
        features = (
            features * block.se.fc[2].linear(block.se.fc[0].linear(means).relu()).sigmoid()[out.C[:, 0]]
        )
    assert_close(block(x).F, (features + downsample(x).F).relu())


def test_converting_to_synchronised_norms_keeps_the_state():
    net = nn.Sequential(BasicBlock(2, 2, dimension=3), nn.BatchNorm1d(2)).eval()
    before = net.state_dict(keep_vars=True)
    assert ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(net, "group") is net
    norm, after = net[0].norm1, net.state_dict(keep_vars=True)
    assert (type(norm), type(norm.bn), type(net[1])) == (
        ME.MinkowskiSyncBatchNorm,
        SyncBatchNorm,
        nn.BatchNorm1d,
    )
    assert norm.bn.process_group == "group" and not norm.training and not norm.bn.training
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
