"""Every float result of every public call, by every float input, against finite differences."""

import inspect
import math
import sys
from collections import defaultdict
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import points_kernels as pk
from points_kernels.compat import pointops
from points_kernels.compat import torch_points_kernels as tpk
from points_kernels.compat.pointnet2_ops import pointnet2_utils
from points_kernels.compat.torch_points_kernels import points_cpu
from support.calls import TABLE

UNDER_NO_GRAD = (
    "conv with an epilogue",
    "batch norm in inference",
    "fused set abstraction in inference",
    "tiled set abstraction in inference",
)
ROWS = [name for name in TABLE if name not in UNDER_NO_GRAD]
STEP = 1e-7


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def slopes(function, inputs, at):
    """Of a random mix of the results, along a random direction of one input: measured, reverse, forward."""

    def mixed(value):
        results = filter(is_float, tree_leaves(function(*inputs[:at], value, *inputs[at + 1 :])))
        generator = torch.Generator().manual_seed(0)
        terms = [(out * torch.randn(out.shape, generator=generator)).sum() for out in results]
        return sum(terms, start.new_zeros(()))

    start, direction = inputs[at], torch.randn_like(inputs[at])
    measured = (mixed(start + STEP * direction) - mixed(start - STEP * direction)) / (2 * STEP)
    leaf = start.clone().requires_grad_()
    (mixed(leaf) + 0 * leaf.sum()).backward()
    with forward_ad.dual_level():
        forward = forward_ad.unpack_dual(mixed(forward_ad.make_dual(start, direction))).tangent
    return measured.item(), (leaf.grad * direction).sum().item(), 0.0 if forward is None else forward.item()


def test_every_slope_is_the_finite_difference():
    wrong = {}
    for name in ROWS:
        torch.manual_seed(0)
        function, inputs = TABLE[name].prepare(dtype=torch.float64)
        inputs = [t.detach() for t in inputs]
        for at in (at for at, t in enumerate(inputs) if is_float(t)):
            measured, *computed = slopes(function, inputs, at)
            if computed != pytest.approx([measured] * 2, rel=1e-5, abs=1e-5):
                wrong[name, at] = measured, *computed
    assert not wrong


def public_calls():
    """The code of each public function, and of each layer's `forward`, by its name."""
    calls = {"from_points": pk.sparse.SparseTensor.from_points}
    for module in pk, pk.boxes, pk.models, pk.nn, pk.sparse:
        calls |= {name: getattr(module, name) for name in module.__all__}
    calls = {name: getattr(call, "forward", call) for name, call in calls.items()}
    return {call.__code__: name for name, call in calls.items() if inspect.isfunction(call)}


@contextmanager
def watching(calls, varied):
    """Notes, for each float argument of those calls, whether it ever required a gradient."""

    def note(frame, event, _):
        if event == "call" and frame.f_code in calls:
            for argument, value in frame.f_locals.items():
                if is_float(value):
                    varied[calls[frame.f_code], argument] |= value.requires_grad

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_the_table_varies_every_float_argument_of_every_public_call():
    calls, varied = public_calls(), defaultdict(bool)
    for name in ROWS:
        function, inputs = TABLE[name].prepare(dtype=torch.float64)
        with watching(calls, varied):
            function(*inputs)
    assert [argument for argument, was_varied in varied.items() if not was_varied] == []
    reached = {name for name, _ in varied}
    on_points = {name for name in pk.__all__ if name in calls.values()}
    # The first three give nothing that varies smoothly, and attention has the next test.
    assert on_points - reached == {"curve_codes", "instance_iou", "tiles", "varlen_attention"}


def test_attention_has_its_gradients_and_refuses_forward_mode():
    """torch's kernels have no more than that, so it has no row in the table."""
    q, k, v = torch.randn(3, 7, 2, 4, dtype=torch.float64)
    attend = partial(pk.varlen_attention, offsets=torch.tensor([0, 3, 3, 7]))
    assert torch.autograd.gradcheck(attend, [t.clone().requires_grad_() for t in (q, k, v)])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward AD"):
        attend(forward_ad.make_dual(q, torch.ones_like(q)), k, v)


def by_hand(x, y, idx):
    """Dense squared distances, and which slots hold a neighbour for the first time."""
    neighbours = x[torch.arange(len(x))[:, None, None], idx]
    repeats = (idx[..., None] == idx[..., None, :]).tril(-1).any(-1)
    return (y.nan_to_num(0, 0, 0)[:, :, None] - neighbours.nan_to_num()).square().sum(3), (
        idx >= 0
    ) & ~repeats


@pytest.mark.parametrize("dims", [2, 5])
def test_spare_slots_and_points_that_are_not_finite_get_no_gradient(device, dims):
    x, y = torch.rand(2, 2, 6, dims, dtype=torch.float64)
    x[0, 1], y[0, 2, 0], y[1, 3] = math.nan, math.inf, math.nan
    inputs = x.requires_grad_(), y.requires_grad_()
    for search in (lambda x, y: pk.knn(x, y, 7), lambda x, y: pk.ball_query(0.8, 7, x, y)):
        idx, dist2 = (part.cpu() for part in search(x.to(device), y.to(device)))
        exact, found = by_hand(x, y, idx)
        grad = torch.randn_like(dist2)
        assert_close(
            torch.autograd.grad(dist2, inputs, grad), torch.autograd.grad(exact, inputs, grad * found)
        )


def test_the_root_of_a_points_distance_to_itself_has_no_gradient():
    x = torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    [expected] = torch.autograd.grad(2 * (x[0] - x[1]).norm(), x)
    for dist in pk.knn(x, x, 3).dist2.sqrt(), pk.radius_search(x, x, 2).dist2.sqrt(), pk.three_nn(x, x).dist:
        assert_close(torch.autograd.grad(dist[dist.isfinite()].sum(), x)[0], expected)
    dist, tangent = torch.func.jvp(lambda x: pk.three_nn(x, x).dist, (x,), (x.cos(),))
    assert_close(dist, pk.three_nn(x.detach(), x.detach()).dist)
    assert_close(tangent.sum(), (expected * x.cos()).sum())


def test_interpolation_at_and_beside_a_known_point_is_steady_in_float32():
    features, x, y = torch.randn(9, 4), torch.rand(9, 3), torch.rand(4, 3)
    y[0], y[1], y[2] = x[0], x[1] + 1e-6, math.nan
    gradients = []
    for dtype in torch.float32, torch.float64:
        inputs = [t.to(dtype, copy=True).requires_grad_() for t in (features, x, y)]
        gradients.append(torch.autograd.grad(pk.knn_interpolate(*inputs).sin().sum(), inputs))
    assert_close(*gradients, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_normals_have_the_gradient_of_an_eigenvector_and_none_without_a_plane():
    plane = torch.rand(6, 3, dtype=torch.float64) + 5e6
    line, cube = torch.arange(6.0)[:, None].expand(6, 3), torch.cat([torch.eye(3), -torch.eye(3)])
    xyz = torch.stack([plane, line, cube, plane * math.nan, plane * 0]).requires_grad_()
    normals, grad = pk.estimate_normals(xyz, 7), torch.randn_like(xyz)
    exact = torch.linalg.eigh((xyz[0] - 5e6).T.cov()).eigenvectors[:, 0]
    exact = exact * (exact @ normals[0, 0]).detach().sign()
    assert_close(torch.autograd.grad(normals, xyz, grad), torch.autograd.grad(exact, xyz, grad[0].sum(0)))


def test_drop_in_searches_give_no_gradient_as_their_originals_do():
    x, offset = torch.rand(1, 9, 3, requires_grad=True), torch.tensor([9])
    results = [
        tpk.knn(x, x, 2),
        tpk.three_nn(x, x),
        tpk.ball_query(0.5, 2, x, x),
        points_cpu.ball_query(x[0], x[0], 0.5),
        pointnet2_utils.three_nn(x, x),
        pointops.knn_query(2, x[0], offset),
        pointops.ball_query(2, 0.5, 0, x[0], offset),
        pointops.random_ball_query(2, 0.5, 0, x[0], offset),
    ]
    assert not any(result.requires_grad for result in tree_leaves(results))
