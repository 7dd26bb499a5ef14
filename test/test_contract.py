"""The rules that every op obeys, checked on one small call of each."""

import multiprocessing

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import points_kernels as pk
from points_kernels._core.derivatives import FORMULAS
from points_kernels.ops.conv import SparseConv
from support.calls import CONVOLUTIONS, MOVES, SEARCHES, RecordOps
from support.routes import ROUTES

DIFFERENTIABLE = MOVES | CONVOLUTIONS
CALLS = SEARCHES | DIFFERENTIABLE


def prepare(name, device, dtype=torch.float32):
    op, *inputs = CALLS[name]()
    return op, [
        t.to(device, dtype).requires_grad_() if t.is_floating_point() else t.to(device) for t in inputs
    ]


def values_and_gradients(op, inputs):
    out = op(*inputs)
    if not tree_leaves(out)[0].requires_grad:
        return list(tree_leaves(out))
    return [out, *torch.autograd.grad(out.square().sum(), [t for t in inputs if t.requires_grad])]


def kernel_calls(name, device):
    op, inputs = prepare(name, device)
    with RecordOps() as recorder:
        for route in ROUTES if name in CONVOLUTIONS else ROUTES[:1]:
            with route():
                values_and_gradients(op, inputs)
    assert recorder.calls
    return recorder.calls


def as_leaf(tensor):
    return tensor.detach().requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    for op, args in kernel_calls(name, "cpu"):
        # An eager path's own kernels refuse to be differentiated, as test_transforms.py checks.
        leaf = as_leaf if op.name().removeprefix("points_kernels::") in FORMULAS else torch.detach
        torch.library.opcheck(op, tree_map_only(torch.Tensor, leaf, args))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_first_and_second_derivatives(device, name):
    op, inputs = prepare(name, device, torch.float64)
    order_of_atomics = 1e-12 if device.type == "cuda" else 0
    assert torch.autograd.gradcheck(op, inputs, nondet_tol=order_of_atomics)
    assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True, nondet_tol=order_of_atomics)


@pytest.mark.parametrize("name", SEARCHES)
def test_searches_give_no_gradient(device, name):
    op, inputs = prepare(name, device)
    assert not any(result.requires_grad for result in tree_leaves(op(*inputs)))


@pytest.mark.parametrize("name", CALLS)
def test_any_strides_and_inputs_untouched(device, name):
    op, inputs = prepare(name, device)
    strided = [torch.stack([t, t], -1)[..., 1] for t in inputs]
    before = [t.clone() for t in inputs]
    torch.testing.assert_close(values_and_gradients(op, strided), values_and_gradients(op, inputs))
    torch.testing.assert_close([inputs, strided], [before, before], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_autocast_narrows_convolutions_alone(device, name, dtype):
    for wide in (torch.float32, torch.float64):
        op, inputs = prepare(name, device, wide)
        with torch.autocast(device.type, dtype):
            actual = values_and_gradients(op, inputs)
        if name in CONVOLUTIONS and wide == torch.float32:
            inputs = [t.to(dtype) if t.is_floating_point() else t for t in inputs]
            torch.testing.assert_close(actual[0], op(*inputs), rtol=0, atol=0)
            assert [grad.dtype for grad in actual[1:]] == [wide] * 3
        else:
            torch.testing.assert_close(actual, values_and_gradients(op, inputs))


def test_applying_the_function_obeys_autocast():
    args = next(args for op, args in kernel_calls("conv", "cpu") if op.name().endswith("sparse_conv"))
    floats = [t.detach().bfloat16().float().requires_grad_() for t in args[:3]]
    with torch.autocast("cpu", torch.bfloat16):
        out = SparseConv.apply(*floats, *args[3:])
    exact = SparseConv.apply(*floats, *args[3:])
    torch.testing.assert_close(out, exact.bfloat16())
    for ours, theirs in zip(*(torch.autograd.grad(y.sum(), floats) for y in (out, exact)), strict=True):
        assert ours.dtype == torch.float32
        torch.testing.assert_close(ours.bfloat16(), theirs.bfloat16())


@pytest.mark.parametrize("name", CALLS)
def test_compiles_whole(name):
    op, inputs = prepare(name, "cpu")
    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: op(*tensors), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(values_and_gradients(compiled, inputs), values_and_gradients(op, inputs))


@pytest.mark.parametrize("name", CALLS)
def test_direct_calls_refuse_tensors_of_the_wrong_kind(name):
    for op, args in kernel_calls(name, "cpu"):
        for position, tensor in enumerate(args):
            if isinstance(tensor, torch.Tensor) and tensor.numel():  # the CPU's plans are empty, and unread
                for wrong in (tensor[None, None], tensor.to(torch.complex128)):
                    with pytest.raises(ValueError), torch.no_grad():
                        op(*args[:position], wrong, *args[position + 1 :])


@pytest.mark.parametrize("value", [-5, 2**31 - 1])
@pytest.mark.parametrize("part", range(5))
def test_direct_calls_refuse_a_broken_kernel_map(part, value):
    for op, args in kernel_calls("conv", "cpu"):
        names = [argument.name for argument in op._schema.arguments]
        if "features" in names and "sources" in names:
            position = names.index("sources") + part
            broken = args[position].index_fill(0, torch.tensor([1]), value)
            with pytest.raises(ValueError, match="kernel map"):
                op(*args[:position], broken, *args[position + 1 :])


def search_in_child(x, connection):
    connection.send(pk.knn(x, x, 2).idx.numpy())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("two_threads")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    x, context = torch.rand(5000, 3), multiprocessing.get_context("fork")
    expected = pk.knn(x, x, 2).idx
    receiver, sender = context.Pipe(duplex=False)
    context.Process(target=search_in_child, args=(x, sender), daemon=True).start()
    assert receiver.poll(60)
    assert (receiver.recv() == expected.numpy()).all()
