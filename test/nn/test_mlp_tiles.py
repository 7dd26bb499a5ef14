"""The CPU's MLP kernels, on more rows than one tile or one slab holds, against a plain MLP in float64."""

import copy

import pytest
import torch
from torch.nn import functional

from benchmarks.harness import peak_bytes
from points_kernels.fusion.mlp_parts import Balls
from points_kernels.nn._shared_mlp import SharedMLP, pool_over_balls
from support.recording import RecordOps, name_of
from support.routes import mlps_by_tile

pytestmark = pytest.mark.cpu_kernels


def varied_mlp(in_channels, widths):
    mlp = SharedMLP(in_channels, widths)
    for norm in mlp.norms:
        torch.nn.init.normal_(norm.weight)
        torch.nn.init.normal_(norm.bias, mean=0.5)
    return mlp


def ragged_balls(slots, centres=150, points=200):
    """From full to empty. Spare slots repeat the first, and not all of them come last."""
    idx = torch.stack([torch.randperm(points)[:slots] for _ in range(centres)])
    idx = torch.where(torch.rand(centres, slots) < torch.rand(centres, 1) * 1.2, idx, idx[:, :1])
    idx[7] = -1
    return Balls(torch.rand(points, 3), torch.rand(centres, 3), idx, 0.5)


def plainly(mlp, x, balls):
    if balls is not None:
        xyz, x = (functional.pad(each.double(), (0, 0, 0, 1))[balls.idx] for each in (balls.xyz, x))
        x = torch.cat([(xyz - balls.centres[:, None]) / balls.unit, x], 2).flatten(0, 1)
    for linear, norm in zip(mlp.linears, mlp.norms, strict=True):
        x = norm(linear(x.double())).relu()
    return x if balls is None else x.view(*balls.idx.shape, -1).max(1).values


def fused(mlp, x, balls):
    return mlp(x) if balls is None else pool_over_balls(mlp, balls, x, balls.idx.shape[:1])


def everything(run, mlp, x, balls):
    """A training step's result, gradients and running statistics, and then the result of evaluation."""
    mlp, x = copy.deepcopy(mlp), x.clone().requires_grad_()
    out = run(mlp, x, balls)
    upstream = torch.linspace(-1, 2, out.numel()).view(out.shape).bfloat16().to(out.dtype)
    grads = torch.autograd.grad(out, [x, *mlp.parameters()], upstream)
    with torch.no_grad():
        return [out.detach(), *grads, *mlp.buffers(), run(mlp.eval(), x, balls)]


def case(slots, widths):
    if slots is None:
        return varied_mlp(67, widths), torch.randn(2000, 67), None
    return varied_mlp(3 + 5, widths), torch.randn(200, 5), ragged_balls(slots)


@pytest.mark.parametrize("widths", [[21], [32, 32, 70], [65, 7, 7, 18]], ids=str)
@pytest.mark.parametrize("slots", [None, 1, 16, 130])
def test_equals_a_plain_mlp(slots, widths):
    mlp, x, balls = case(slots, widths)
    balls = balls and balls._replace(xyz=balls.xyz.double(), centres=balls.centres.double())
    with mlps_by_tile(True):
        actual = everything(fused, mlp.double(), x.double(), balls)
    torch.testing.assert_close(actual, everything(plainly, mlp, x.double(), balls))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("slots", [None, 16])
def test_strays_no_further_than_torchs_layers(slots, dtype):
    mlp, x, balls = case(slots, [33, 32, 70])
    exact = everything(plainly, copy.deepcopy(mlp).double(), x.double(), balls)

    def errors(mlp):
        with mlps_by_tile(True), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            found = everything(fused, mlp, x, balls)
        return torch.stack(
            [(a.double() - b).norm() / b.double().norm() for a, b in zip(found, exact, strict=True)]
        )

    hooked = copy.deepcopy(mlp)
    hooked.register_forward_hook(lambda *_: None)
    hooked.norms[0].register_forward_hook(lambda *_: None)
    assert (errors(mlp) <= 2 * errors(hooked) + 4 * torch.finfo(dtype).eps).all()


@pytest.mark.parametrize("slots", [None, 130])
def test_threads_change_no_bit(two_threads, slots):
    mlp, x, balls = case(slots, [32, 70])
    with mlps_by_tile(True):
        with_two = everything(fused, mlp, x, balls)
        torch.set_num_threads(1)
        torch.testing.assert_close(everything(fused, mlp, x, balls), with_two, rtol=0, atol=0)


@pytest.mark.parametrize("slots", [None, 16])
def test_weights_have_contiguous_gradients_though_the_input_wants_none(slots):
    mlp, x, balls = case(slots, [67, 9])
    balls = balls and balls._replace(xyz=balls.xyz.double(), centres=balls.centres.double())

    def gradients(run):
        return torch.autograd.grad(run(mlp.double(), x.double(), balls).sin().sum(), list(mlp.parameters()))

    with mlps_by_tile(True):
        torch.testing.assert_close(gradients(fused), gradients(plainly))
        assert all(grad.is_contiguous() for grad in gradients(fused))


@pytest.mark.linux
def test_no_memory_goes_to_a_gradient_that_is_not_wanted():
    x = torch.ones(40_000, 256)
    with mlps_by_tile(True):
        loss = SharedMLP(256, [4])(x).sum()
    assert peak_bytes(loss.backward, x.device) < x.nbytes / 2


def test_a_training_call_leaves_an_earlier_evaluation_its_backward_pass():
    def gradients(run):
        own = copy.deepcopy(mlp).double()
        loss = run(own.eval(), x.double(), None).sum() + run(own.train(), x.double(), None).sin().sum()
        return torch.autograd.grad(loss, list(own.parameters()))

    mlp, x, _ = case(None, [8])
    with mlps_by_tile(True):
        torch.testing.assert_close(gradients(fused), gradients(plainly))


@pytest.mark.parametrize(
    ("rows", "width", "ops"), [(500, 16, {"mlp"}), (8, 16, {"normalise"}), (1100, 1100, {"normalise"})]
)
def test_torch_takes_few_rows_and_wide_layers(rows, width, ops):
    with torch.no_grad(), RecordOps() as recorder:
        SharedMLP(width, [width]).eval()(torch.rand(rows, width))
    assert {name_of(op) for op, _ in recorder.calls} == ops
