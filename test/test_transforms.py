"""`torch.func`, forward mode and batched gradients, against plain autograd and finite differences."""

import copy
import io
import weakref
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import points_kernels as pk
from points_kernels import sparse
from points_kernels._core.derivatives import FORMULAS
from points_kernels.compat import torch_points_kernels as tpk
from points_kernels.compat import torchsparse
from points_kernels.sparse import SparseTensor
from support.agreement import Calling
from support.calls import TABLE, Kind, rows
from support.clouds import voxel_coords
from support.recording import RecordOps, calls_of, name_of
from support.routes import plain_paths

KERNELS = rows(Kind.OP, differentiable=True)
# Norms that update their buffers have a test of their own.
COMPOSED = rows(Kind.COMPOSED, Kind.LAYER, differentiable=True, updates_buffers=False)
DIFFERENTIABLE = KERNELS + COMPOSED
every_call = pytest.mark.parametrize("name", DIFFERENTIABLE)


def prepare(name, device="cpu"):
    """The call as a function of its float64 inputs alone, and those inputs."""
    op, inputs = TABLE[name].prepare(device, torch.float64)
    places = [at for at, t in enumerate(inputs) if t.is_floating_point()]
    inputs = [t.detach() for t in inputs]

    def function(*floats):
        given = dict(zip(places, floats, strict=True))
        return tree_leaves(op(*(given.get(at, t) for at, t in enumerate(inputs))))[0]

    return function, tuple(inputs[at] for at in places)


def like(tensors):
    return tuple(torch.randn(t.shape, dtype=t.dtype).to(t.device) for t in tensors)


def along(function, inputs, count=2):
    """`function` of a few steps along random directions, which keeps its Jacobian and Hessian small."""
    directions = [torch.stack(like([t] * count), -1) for t in inputs]
    steps = inputs[0].new_zeros(count)
    return lambda steps: function(*(t + d @ steps for t, d in zip(inputs, directions, strict=True))), steps


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def plain_gradients(function, inputs, cotangent=None):
    inputs = [t.clone().requires_grad_() for t in inputs]
    return torch.autograd.grad(function(*inputs), inputs, cotangent)


def finite_difference(function, inputs, tangents, step=1e-7):
    ahead, behind = (
        function(*(t + sign * step * d for t, d in zip(inputs, tangents, strict=True))) for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


@every_call
def test_grad_and_vjp(name):
    function, inputs = prepare(name)
    every = tuple(range(len(inputs)))
    assert_close(func.grad(loss_of(function), every)(*inputs), plain_gradients(loss_of(function), inputs))
    out, pull_back = func.vjp(function, *inputs)
    [cotangent] = like([out])
    assert_close(out, function(*inputs))
    assert_close(pull_back(cotangent), plain_gradients(function, inputs, cotangent))


def assert_tangents_are_right(function, inputs):
    tangents = like(inputs)
    out, actual = func.jvp(function, inputs, tangents)
    assert actual.any()
    assert_close(out, function(*inputs))
    assert_close(actual, finite_difference(function, inputs, tangents), rtol=1e-5, atol=1e-5)

    # One input at a time, as the others then have no tangent at all.
    [cotangent] = like([out])
    for at, gradient in enumerate(plain_gradients(function, inputs, cotangent)):
        with forward_ad.dual_level(), torch.no_grad():
            dual = forward_ad.make_dual(inputs[at], tangents[at])
            part = forward_ad.unpack_dual(function(*inputs[:at], dual, *inputs[at + 1 :])).tangent
        assert_close(
            0.0 if part is None else float((part * cotangent).sum()), float((gradient * tangents[at]).sum())
        )


@pytest.mark.parametrize("name", KERNELS)
def test_forward_mode_on_each_back_end(device, name):
    assert_tangents_are_right(*prepare(name, device))


@pytest.mark.parametrize("name", COMPOSED)
def test_forward_mode(name):
    assert_tangents_are_right(*prepare(name))


@every_call
def test_jacobians(name):
    function, inputs = prepare(name)
    mix = torch.randn(function(*inputs).numel(), 3, dtype=torch.float64)
    small, steps = along(lambda *inputs: function(*inputs).flatten() @ mix, inputs)
    expected = jacobian(small, steps)
    assert_close(func.jacrev(small)(steps), expected)
    assert_close(func.jacfwd(small)(steps), expected)
    assert_close(jacobian(small, steps, vectorize=True), expected)
    assert_close(jacobian(small, steps, vectorize=True, strategy="forward-mode"), expected)


@every_call
def test_hessians(name):
    function, inputs = prepare(name)
    loss, steps = along(loss_of(function), inputs)
    expected = torch.autograd.functional.hessian(loss, steps)
    assert_close(torch.autograd.functional.hessian(loss, steps, vectorize=True), expected)
    assert_close(func.hessian(loss)(steps), expected)
    assert_close(func.jacrev(func.jacrev(loss))(steps), expected)
    assert_close(func.jacrev(func.jacfwd(loss))(steps), expected)
    assert_close(func.jacfwd(func.jacfwd(loss))(steps), expected)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(steps.clone().requires_grad_(), torch.ones_like(steps))
        [gradient] = torch.autograd.grad(loss(dual), dual)
        assert_close(forward_ad.unpack_dual(gradient).tangent, expected.sum(1))


@pytest.mark.parametrize(
    ("name", "create_graph"),
    [
        *((name, False) for name in DIFFERENTIABLE),
        *((name, True) for name in DIFFERENTIABLE if TABLE[name].eager_backward),
    ],
)
def test_transforms_of_an_eager_backward_pass(name, create_graph):
    function, inputs = prepare(name)
    inputs = [t.requires_grad_() for t in inputs]
    out = function(*inputs)

    def pull_back(cotangent, **options):
        return torch.autograd.grad(out, inputs, cotangent, True, create_graph, **options)

    first, second = like([out, out])
    expected = [torch.stack(pair) for pair in zip(pull_back(first), pull_back(second), strict=True)]
    assert_close(pull_back(torch.stack([first, second]), is_grads_batched=True), expected)
    assert_close(func.vmap(pull_back)(torch.stack([first, second])), expected)
    with forward_ad.dual_level():
        duals = pull_back(forward_ad.make_dual(first, second))
        for dual, both in zip(duals, expected, strict=True):
            tangent = forward_ad.unpack_dual(dual).tangent
            assert_close(torch.zeros_like(dual) if tangent is None else tangent, both[1])


@every_call
def test_vmap_and_per_sample_gradients(name):
    function, inputs = prepare(name)
    nearby = [t + 1e-3 * d for t, d in zip(inputs, like(inputs), strict=True)]
    every = tuple(range(len(inputs)))
    singly = [] if TABLE[name].kind is Kind.LAYER else [(at,) for at in every]
    for mapped in {every, *singly}:
        others = [nearby[at] if at in mapped else inputs[at] for at in every]
        both = [torch.stack([inputs[at], others[at]], -1) if at in mapped else inputs[at] for at in every]
        dims = tuple(-1 if at in mapped else None for at in every)
        assert_close(func.vmap(function, dims)(*both), torch.stack([function(*inputs), function(*others)]))
        expected = zip(
            *(plain_gradients(loss_of(function), sample) for sample in (inputs, others)), strict=True
        )
        assert_close(
            func.vmap(func.grad(loss_of(function), every), dims)(*both),
            [torch.stack(pair) for pair in expected],
        )


def test_the_table_reaches_every_derivative():
    with RecordOps() as recorder, plain_paths():
        for name in set(DIFFERENTIABLE) - {"PointNet2Segmenter", "SparseUNet"}:  # slow, and add no op
            function, inputs = prepare(name)
            plain_gradients(loss_of(function), inputs)
    assert {name_of(op) for op, _ in recorder.calls} >= set(FORMULAS)
    assert [name for name, formulas in FORMULAS.items() if not hasattr(formulas, "tangent")] == []


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("name", rows(vmap_all=True))
def test_vmap_over_positions_and_indices(device, name):
    (op, *first), (_, *second) = (TABLE[name].sample() for _ in range(2))
    if name == "voxelize":  # whole voxels away, so that there are as many
        second = [first[0].flip(0) + 1]
    first, second = ([t.to(device) for t in sample] for sample in (first, second))
    actual = func.vmap(op)(*map(torch.stack, zip(first, second, strict=True)))
    expected = zip(tree_leaves(op(*first)), tree_leaves(op(*second)), strict=True)
    assert_close(tree_leaves(actual), [torch.stack(pair) for pair in expected])


def test_vmap_refuses_what_has_no_one_shape():
    points = torch.stack([torch.zeros(4, 3), torch.arange(12.0).view(4, 3)])
    with pytest.raises(ValueError, match=r"voxelize: vmap needs results of one shape.*\[1, 4\] and \[4, 4\]"):
        func.vmap(lambda points: pk.voxelize(points, 1))(points)
    with pytest.raises(NotImplementedError, match="not over coordinates"):
        func.vmap(lambda coords: SparseTensor(points[0], coords).feats)(voxel_coords(8).view(2, 4, 4))


def test_vmap_checks_every_sample():
    idx = torch.tensor([0, -1]).view(2, 1, 1, 1)
    with pytest.raises(RuntimeError, match="must not be negative"):
        func.vmap(tpk.grouping_operation, (None, 0))(torch.rand(1, 2, 3), idx)


def test_no_points():
    features, none = torch.rand(5, 3), torch.zeros(0, dtype=torch.int64)
    assert func.jacrev(pk.gather_operation)(features, none).shape == (0, 3, 5, 3)
    assert func.jacfwd(pk.scatter)(features[:0], none, 2, "max").shape == (2, 3, 0, 3)


@pytest.mark.parametrize("name", KERNELS)
def test_tangents_follow_autocast(name):
    function, inputs = prepare(name)
    inputs = tuple(t.float() for t in inputs)
    tangents = like(inputs)
    _, exact = func.jvp(function, inputs, tangents)
    with torch.autocast("cpu", torch.bfloat16):
        out, tangent = func.jvp(function, inputs, tangents)
        assert_close(out, function(*inputs))
    assert tangent.dtype == out.dtype
    assert_close(tangent.float(), exact, rtol=0, atol=4 * torch.finfo(out.dtype).eps * exact.abs().max())


@pytest.mark.parametrize("make", [sparse.BatchNorm, partial(sparse.InstanceNorm, track_running_stats=True)])
def test_running_statistics_are_updated_if_they_are_passed_in(make):
    x, norm = SparseTensor(torch.randn(9, 2).double(), voxel_coords(9)), make(2).double()
    buffers = {name: buffer.clone() for name, buffer in norm.named_buffers()}

    def loss(feats, buffers):
        return func.functional_call(norm, buffers, x.with_feats(feats)).feats.sin().sum()

    with pytest.raises(RuntimeError, match="mutate a captured Tensor"):
        func.grad(loss)(x.feats, {})
    actual = func.grad(loss)(x.feats, buffers)
    assert_close([actual], plain_gradients(lambda feats: loss(feats, {}), [x.feats]))
    assert_close(buffers, dict(norm.named_buffers()))
    assert_close(func.jacfwd(loss)(x.feats, buffers), actual)
    loss(x.feats, {})
    assert_close(buffers, dict(norm.named_buffers()))


def test_a_norms_hooks_run_in_forward_mode():
    x, norm = SparseTensor(torch.randn(9, 2), voxel_coords(9)), sparse.BatchNorm(2, track_running_stats=False)
    tangents = like([x.feats])
    plain = func.jvp(lambda feats: 2 * norm(x.with_feats(feats)).feats, (x.feats,), tangents)
    norm.norm.register_forward_hook(lambda module, inputs, out: 2 * out)
    assert_close(func.jvp(lambda feats: norm(x.with_feats(feats)).feats, (x.feats,), tangents), plain)


@pytest.mark.parametrize("library", [sparse, torchsparse.nn])
def test_cached_sites_outlive_the_transform_that_made_them(library):
    make = SparseTensor if library is sparse else torchsparse.SparseTensor
    coords = voxel_coords(30) + torch.tensor([0, 3, 2, 4], dtype=torch.int32)
    x, fresh = (make(torch.ones(30, 2), coords) for _ in range(2))
    net = torch.nn.Sequential(library.Conv3d(2, 2, 3), library.Conv3d(2, 2, 2, 2), library.Conv3d(2, 2, 3))
    net[0](x)

    def loss(weights, x):
        return func.functional_call(net, weights, x).feats.sin().sum()

    weights = dict(net.named_parameters())
    func.jvp(lambda weights: func.grad(loss)(weights, x), (weights,), (weights,))
    assert_close(func.grad(loss)(weights, x), func.grad(loss)(weights, fresh))
    with torch.no_grad():
        assert_close(copy.deepcopy(net(x)).coords, net(fresh).coords)


@pytest.mark.parametrize("name", ["convolve", "batch_norm", "batch_norm_grad", "normalise"])
def test_a_direct_call_without_a_derivative_says_so(name):
    calls = calls_of(name)
    assert calls
    for op, (first, *rest) in calls:
        assert_has_no_derivative(name, op, first.detach(), rest)


def assert_has_no_derivative(name, op, first, rest):
    def loss(first):
        return next(out for out in tree_leaves(op(first, *rest)) if out.is_floating_point()).sum()

    with pytest.raises(NotImplementedError, match=f"{name} has no forward-mode derivative"):
        func.jvp(loss, (first,), (first.clone(),))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"), forward_ad.dual_level():
        loss(forward_ad.make_dual(first, first.clone()))
    with pytest.raises(NotImplementedError, match=f"{name} has no reverse-mode derivative"):
        loss(first.requires_grad_()).backward()


@pytest.mark.parametrize("name", ["interpolate dense", "scatter max", "chamfer dense", "strided conv"])
def test_a_loaded_program_has_every_derivative(name):
    (function, inputs), file = prepare(name), io.BytesIO()
    torch.export.save(torch.export.export(Calling(function), inputs), file)
    loaded = torch.export.load(file).module()
    assert_tangents_are_right(loaded, inputs)
    assert_close(func.hessian(loss_of(loaded))(*inputs), func.hessian(loss_of(function))(*inputs))


def test_a_decomposed_program_still_trains():
    inputs = torch.rand(5, 2, requires_grad=True), torch.rand(5, 3, requires_grad=True), torch.rand(4, 3)
    program = torch.export.export(Calling(pk.knn_interpolate), inputs).run_decompositions().module()
    assert_close(
        *(torch.autograd.grad(call(*inputs).sum(), inputs[:2]) for call in (program, pk.knn_interpolate))
    )


def test_transforms_compile_whole():
    function, inputs = prepare("interpolate packed")

    def transforms(features, weight):
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(features, features.cos()), weight)
            tangent = forward_ad.unpack_dual(dual).tangent
        return tangent, func.hessian(loss_of(function))(features, weight)

    torch.compiler.reset()
    assert_close(torch.compile(transforms, fullgraph=True, backend="aot_eager")(*inputs), transforms(*inputs))


def test_the_graph_keeps_no_input_that_backward_does_not_need():
    features = torch.rand(5, 3, requires_grad=True).clone()
    out, seen = pk.gather_operation(features, torch.tensor([1])), weakref.ref(features)
    del features
    assert out.requires_grad and seen() is None
