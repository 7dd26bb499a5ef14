"""The rules that every op obeys, checked on the rows of the op table."""

import multiprocessing
from functools import partial

import pytest
import torch
from torch.testing._internal.optests import aot_autograd_check
from torch.utils._pytree import tree_leaves, tree_map_only

import points_kernels as pk
from emulator import emulated
from points_kernels._core.derivatives import FORMULAS
from points_kernels.sparse import SparseTensor
from support.calls import TABLE, Kind, rows
from support.recording import copied, kernel_calls, name_of, new_forms, our_ops, values_and_gradients

CALLS = rows(Kind.OP, Kind.COMPOSED)
WITH_VARIANTS = rows(Kind.OP, Kind.COMPOSED, Kind.VARIANT)


def test_the_table_reaches_every_registered_op():
    reached = {name_of(op) for calls in new_forms().values() for op, _ in calls}
    missing = [name for name in our_ops(torch._C._dispatch_get_all_op_names()) if name not in reached]
    assert reached and not missing, (
        f"Nothing in the op table calls {', '.join(missing)}. Add a row to TABLE in test/support/calls.py,"
        ' such as "my_op": OpInfo(lambda: (pk.my_op, rand(9, 3))), whose forward or backward pass does.'
        " A row of Kind.LAYER does not count."
    )


def calls_to_check(name):
    """All of a thin op's kernel calls. Other rows mostly repeat those, so they give only what is new."""
    if TABLE[name].kind is not Kind.OP:
        return [(op, copied(args)) for op, args in new_forms()[name]]
    calls = kernel_calls(name)
    assert calls
    return calls


def as_leaf(tensor):
    return tensor.detach().requires_grad_(tensor.requires_grad)


def calls_on_leaves(name):
    for op, args in calls_to_check(name):
        # An eager path's own kernels refuse to be differentiated, as test_transforms.py checks.
        leaf = as_leaf if name_of(op) in FORMULAS else torch.detach
        yield op, tree_map_only(torch.Tensor, leaf, args)


def distances_first(search, *args):
    return search(*args)[::-1]


@pytest.mark.parametrize("name", WITH_VARIANTS)
def test_opcheck(name):
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    for op, args in calls_on_leaves(name):
        torch.library.opcheck(op, args, test_utils=checks)


@pytest.mark.full
@pytest.mark.parametrize("name", WITH_VARIANTS)
def test_opcheck_traces_with_dynamic_shapes(name):
    """The last of opcheck's checks, and by far the slowest."""
    for op, args in calls_on_leaves(name):
        if name_of(op) in ("knn", "ball_query", "radius_search"):
            # The check adds all the results into the first, which fails if that holds integers.
            aot_autograd_check(partial(distances_first, op), args, {}, dynamic=True, check_gradients="auto")
        else:
            torch.library.opcheck(op, args, test_utils="test_aot_dispatch_dynamic")


@pytest.mark.parametrize("name", rows(Kind.OP, differentiable=True))
def test_first_and_second_derivatives(device, name):
    op, inputs = TABLE[name].prepare(device, torch.float64)
    order_of_atomics = 1e-12 if device.type == "cuda" else 0
    assert torch.autograd.gradcheck(op, inputs, nondet_tol=order_of_atomics)
    assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True, nondet_tol=order_of_atomics)


@pytest.mark.parametrize("name", rows(Kind.COMPOSED, differentiable=True))
def test_composed_calls_have_second_derivatives(name):
    op, inputs = TABLE[name].prepare(dtype=torch.float64)
    assert torch.autograd.gradcheck(op, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True)


@pytest.mark.parametrize("name", rows(Kind.OP, Kind.COMPOSED, differentiable=False))
def test_searches_give_no_gradient(device, name):
    op, inputs = TABLE[name].prepare(device)
    assert not any(result.requires_grad for result in tree_leaves(op(*inputs)))


@pytest.mark.parametrize("name", rows(Kind.OP, Kind.COMPOSED, Kind.VARIANT, syncs=False))
def test_kernels_make_no_undeclared_sync(name):
    op, inputs = TABLE[name].prepare()
    with emulated() as gpu:
        values_and_gradients(op, inputs)
    assert gpu.syncs == 0


@pytest.mark.parametrize("name", CALLS)
def test_any_strides_and_inputs_untouched(device, name):
    op, inputs = TABLE[name].prepare(device)
    strided = [torch.stack([t, t], -1)[..., 1] for t in inputs]
    before = [t.clone() for t in inputs]
    torch.testing.assert_close(values_and_gradients(op, strided), values_and_gradients(op, inputs))
    torch.testing.assert_close([inputs, strided], [before, before], rtol=0, atol=0)


def cast_parameters(op, dtype):
    """Unlike `Module.to`, this spares the buffers, which hold positions."""
    if isinstance(op, torch.nn.Module):
        for parameter in op.parameters():
            parameter.data = parameter.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_autocast_narrows_matrix_products_alone(device, name, dtype):
    for wide in (torch.float32, torch.float64):
        op, inputs = TABLE[name].prepare(device, wide)
        if TABLE[name].autocast:  # it rounds float32 weights, whatever the features' dtype
            cast_parameters(op, wide)
        with torch.autocast(device.type, dtype):
            actual = values_and_gradients(op, inputs)
        if TABLE[name].autocast and wide == torch.float32:
            inputs = [t.to(dtype) if t.is_floating_point() else t for t in inputs]
            cast_parameters(op, dtype)
            torch.testing.assert_close(actual[0], op(*inputs), rtol=0, atol=0)
            assert [grad.dtype for grad in actual[1:]] == [wide for t in inputs if t.is_floating_point()]
        else:
            torch.testing.assert_close(actual, values_and_gradients(op, inputs))


@pytest.mark.parametrize("batch", [[0, 0, 0, 0], [-1, 0, 0], [0, 1, 0]], ids=["long", "negative", "unsorted"])
@pytest.mark.parametrize("name", rows(with_batch=True))
def test_every_op_refuses_a_bad_batch_vector(name, batch):
    with pytest.raises(ValueError, match="batch"):
        TABLE[name].with_batch(torch.rand(3, 3), torch.tensor(batch))


@pytest.mark.parametrize("name", rows(module=True))
def test_a_layer_on_another_device_is_refused(name):
    x = SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]], dtype=torch.int32))
    layer = TABLE[name].module()
    with pytest.raises(ValueError, match="device"):
        layer.to("meta")(x)


@pytest.mark.parametrize("name", WITH_VARIANTS)
def test_direct_calls_refuse_tensors_of_the_wrong_kind(name):
    for op, args in calls_to_check(name):
        for position, tensor in enumerate(args):
            if isinstance(tensor, torch.Tensor) and tensor.numel():  # the CPU's plans are empty, and unread
                for wrong in (tensor[None, None], tensor.to(torch.complex128)):
                    with pytest.raises(ValueError), torch.no_grad():
                        op(*args[:position], wrong, *args[position + 1 :])


@pytest.mark.parametrize("value", [-5, 2**31 - 1])
@pytest.mark.parametrize("part", range(5))
def test_direct_calls_refuse_a_broken_kernel_map(part, value):
    for op, args in kernel_calls("conv"):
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
