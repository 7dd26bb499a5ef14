"""Runs rows of the op table, and records the dispatcher calls that they make."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support.calls import TABLE, Kind, rows
from support.routes import ROUTES


def name_of(op):
    return op.name().removeprefix("points_kernels::")


def our_ops(qualified_names):
    prefix = "points_kernels::"
    return sorted(name.removeprefix(prefix) for name in qualified_names if name.startswith(prefix))


def values_and_gradients(function, inputs):
    """Every result, and then the first one's gradients. A sum of squares would be constant after a norm."""
    out = tree_leaves(function(*inputs))
    if out[0].requires_grad:
        out += torch.autograd.grad(out[0].exp().sum(), [t for t in inputs if t.requires_grad])
    return out


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "points_kernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def copied(args):
    """As leaves of their own, so that a test may change them."""
    return tree_map_only(torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), args)


def kernel_calls(name):
    """Each `(op, args)` of one row in float32, forward and backward and by both routes, without repeats."""
    function, inputs = TABLE[name].prepare(dtype=torch.float32)
    with RecordOps() as recorder:
        for route in ROUTES:
            with route():
                values_and_gradients(function, inputs)

    def contents(tensor):
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.tolist()

    calls = {repr(tree_map_only(torch.Tensor, contents, call)): call for call in recorder.calls}
    return list(calls.values())


def _form(op, args):
    """What chooses a path through a kernel: ranks, absent arguments, flags, modes and windows."""
    form = [op]
    for argument, value in zip(op._schema.arguments, args, strict=False):
        if isinstance(value, torch.Tensor):
            form.append(value.dim())
        elif argument.name in ("caller", "box") or str(argument.type) == "List[float]":
            form.append(None)
        else:
            form.append(type(value) if type(value) in (int, float) else repr(value))
    return tuple(form)


@functools.cache
def new_forms(back_end="cpu"):
    """For each row but the layers, its kernel calls of a form that is new, taking the thin ops first.

    The caller provides the back end, whose name only keeps the records apart: its plans are its own.
    """
    seen, found = set(), {}
    for name in rows(Kind.OP) + rows(Kind.COMPOSED, Kind.VARIANT):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # whichever test asks first
            calls = kernel_calls(name)
        found[name] = []
        for op, args in calls:
            if (form := _form(op, args)) not in seen:
                seen.add(form)
                found[name].append((op, args))
    return found


def calls_of(op_name, back_end="cpu"):
    """One call of a dispatcher op in each form that the table has."""
    calls = (call for row in new_forms(back_end).values() for call in row)
    return [(op, copied(args)) for op, args in calls if name_of(op) == op_name]
