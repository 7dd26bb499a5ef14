"""The rules that every op obeys, checked on one small call of each."""

import multiprocessing
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import points_kernels as pk
from clouds import batch_of, voxel_coords
from points_kernels.ops.conv import SparseConv
from points_kernels.sparse import SparseTensor, conv3d, conv_transpose3d
from routes import ROUTES


def through(conv, feats, coords, weight, bias, **options):
    return conv(SparseTensor(feats, coords, 2), weight, bias, **options).feats


def indices(*shape):
    return torch.randint(-1, 5, shape)


rand, IDS = torch.rand, batch_of([4, 0, 5])
SEARCHES = {
    "fps dense": lambda: (partial(pk.furthest_point_sample, npoint=4), rand(2, 9, 3)),
    "fps packed": lambda: (
        lambda x, b: pk.furthest_point_sample(x, 2, batch=b, batch_size=3),
        rand(9, 3),
        IDS,
    ),
    "fps ratio": lambda: (lambda x, b: pk.furthest_point_sample(x, ratio=0.5, batch=b), rand(9, 3), IDS),
    "knn": lambda: (lambda x, y, b: pk.knn(x, y, 3, batch_x=b, batch_y=b), rand(9, 3), rand(9, 3), IDS),
    "ball_query": lambda: (partial(pk.ball_query, 0.6, 3), rand(2, 9, 3), rand(2, 4, 3)),
    "three_nn": lambda: (pk.three_nn, rand(2, 9, 3), rand(2, 4, 3)),
    "voxelize": lambda: (partial(pk.voxelize, voxel_size=0.5), rand(9, 3)),
}
MOVES = {
    "gather dense": lambda: (pk.gather_operation, rand(2, 3, 5), indices(2, 4)),
    "gather packed": lambda: (pk.gather_operation, rand(5, 3), indices(4)),
    "group dense": lambda: (pk.grouping_operation, rand(2, 2, 5), indices(2, 3, 2)),
    "group packed": lambda: (pk.grouping_operation, rand(5, 3), indices(4, 2)),
    "interpolate dense": lambda: (pk.three_interpolate, rand(2, 2, 5), indices(2, 2, 3), rand(2, 2, 3)),
    "interpolate packed": lambda: (pk.three_interpolate, rand(5, 3), indices(4, 3), rand(4, 3)),
    "knn_interpolate": lambda: (pk.knn_interpolate, rand(5, 2), indices(5, 3), indices(4, 3)),
    **{
        f"scatter {reduce}": lambda reduce=reduce: (
            partial(pk.scatter, size=5, reduce=reduce),
            rand(9, 2),
            indices(9),
        )
        for reduce in ("sum", "mean", "max", "min")
    },
}
CONVOLUTIONS = {
    name: lambda conv=conv, options=options: (
        partial(through, conv, **options),
        rand(6, 2),
        voxel_coords(6, 2),
        rand(2, 1, 2, 2 // options.get("groups", 1), 2),
        rand(2),
    )
    for name, conv, options in [
        ("conv", conv3d, {}),
        ("strided conv", conv3d, {"stride": 2}),
        ("expanding depthwise conv", conv3d, {"expand": True, "groups": 2}),
        ("generative conv", conv_transpose3d, {"stride": 2, "generative": True}),
    ]
}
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


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "points_kernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def kernel_calls(name, device):
    op, inputs = prepare(name, device)
    with RecordOps() as recorder:
        for route in ROUTES if name in CONVOLUTIONS else ROUTES[:1]:
            with route():
                values_and_gradients(op, inputs)
    assert recorder.calls
    return recorder.calls


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    for op, args in kernel_calls(name, "cpu"):
        torch.library.opcheck(
            op, tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), args)
        )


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
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    x, context = torch.rand(5000, 3), multiprocessing.get_context("fork")
    expected = pk.knn(x, x, 2).idx
    receiver, sender = context.Pipe(duplex=False)
    context.Process(target=search_in_child, args=(x, sender), daemon=True).start()
    assert receiver.poll(60)
    assert (receiver.recv() == expected.numpy()).all()
