"""Gives an op its derivatives inside the dispatcher, where torch's own ops have theirs.

So they serve every caller alike: autograd, forward mode, `torch.func`, the compiler and a loaded program.
`torch.library.register_autograd` covers reverse mode alone, and drops a tangent without a word.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from .torch_internals import (
    SingleLevelFunction,
    apply_at_this_level,
    default_arguments,
    forward_mode_on,
    never_compiled,
    redispatch,
)

FORMULAS: dict[str, Any] = {}
"""The class that `derivative_of` decorated, by the name of its op."""


def product_rule(op: Callable[..., Tensor], inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The tangent of an op that is linear in each input that has one, or None if none has."""
    total = None
    for position, tangent in enumerate(tangents):
        if tangent is not None:
            term = op(*inputs[:position], tangent, *inputs[position + 1 :])
            total = term if total is None else total + term
    return total


class _Call:
    """An op's inputs and output, while its derivative is being attached."""

    __slots__ = "inputs", "output"

    def __init__(self, inputs: tuple[Any, ...], output: Any) -> None:
        self.inputs, self.output = inputs, output


def _missing(name: str, mode: str) -> NotImplementedError:
    return NotImplementedError(
        f"torch.ops.points_kernels.{name} has no {mode}-mode derivative. Detach its inputs, or call the"
        " public function or layer instead"
    )


def _output_tangents(name: str, call: _Call, tangents: Sequence[Tensor | None]) -> Any:
    outputs = call.output if isinstance(call.output, tuple) else (call.output,)
    if not any(output.is_floating_point() for output in outputs):
        return (None,) * len(outputs)
    if not hasattr(FORMULAS.get(name), "tangent"):
        raise _missing(name, "forward")
    # torch turns forward mode off here, which would zero the tangent's own tangent in a nested jvp. With it
    # on, the inputs must shed the tangents of this level.
    with forward_mode_on():
        inputs, cast = list(call.inputs), list(tangents)
        for position, tangent in enumerate(tangents):
            if tangent is not None:
                inputs[position] = forward_ad.unpack_dual(inputs[position], level=0).primal
                cast[position] = tangent.to(inputs[position].dtype)
        return FORMULAS[name].tangent(inputs, cast, call.output)


def _attaching_function(name: str) -> type[SingleLevelFunction]:
    """Takes the op's inputs and then a `_Call`, and gives a derivative to the output that exists already."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        call = ctx.call = arguments[-1]
        ctx.set_materialize_grads(False)  # a tangent of zeros would cost a call of the kernel
        if name in FORMULAS:
            FORMULAS[name].setup_context(ctx, call.inputs, call.output)
        return call.output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        if name not in FORMULAS:
            raise _missing(name, "reverse")
        return *FORMULAS[name].backward(ctx, *grads), None

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        return _output_tangents(name, ctx.call, tangents[:-1])

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    return type(f"PointsKernels{name.title().replace('_', '')}", (SingleLevelFunction,), methods)


def autograd_kernel(name: str, op: Any) -> Callable[..., Any]:
    """What the dispatcher runs for `op`: once for autograd, and once for each `grad` or `jvp` around it."""
    function, defaults = _attaching_function(name), default_arguments(op)

    @never_compiled
    def kernel(keys: Any, *inputs: Any) -> Any:
        inputs += defaults[len(inputs) :]  # the dispatcher leaves out trailing defaults
        call = _Call(inputs, redispatch(op, keys, inputs))
        try:
            return apply_at_this_level(function, *inputs, call)
        finally:
            del call.inputs, call.output  # the graph keeps only what `setup_context` saved

    return kernel
