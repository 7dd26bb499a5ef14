"""Pooling over a kernel map. The layers check the arguments."""

from typing import Any

import torch
from torch import Tensor

from .._core.derivatives import product_rule
from .._core.library import define, derivative_of
from .kernel_map import OPERANDS_SCHEMA, KernelMap


@define(f"pool(Tensor features, {OPERANDS_SCHEMA}, bool maximum) -> (Tensor, Tensor)")
def _pool(features: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The result, and a trace: the row of each maximum, or how many rows met in each mean."""
    *pairs, maximum = rest
    windows, channels = KernelMap(*pairs).target_rows.shape[0], features.shape[1]
    trace = features.new_empty(windows, channels if maximum else 1, dtype=torch.int32)
    return features.new_empty(windows, channels), trace


@define(
    f"pool_by_trace(Tensor values, Tensor trace, {OPERANDS_SCHEMA}, bool maximum, bool adjoint) -> Tensor"
)
def _pool_by_trace(values: Tensor, trace: Tensor, *rest: Any) -> Tensor:
    """The linear map that a trace describes or, over the reversed pairs, its `adjoint`."""
    *pairs, _, _ = rest
    return values.new_empty(KernelMap(*pairs).target_rows.shape[0], values.shape[1])


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    trace, *pairs = ctx.saved_tensors
    backwards = KernelMap(*pairs).reversed().operands()
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    grads[0] = _pool_by_trace(grad, trace, *backwards, ctx.maximum, not ctx.adjoint)
    return tuple(grads)


@derivative_of(_pool)
class Pool(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _, *pairs, ctx.maximum = inputs
        ctx.adjoint = False
        ctx.save_for_backward(output[1], *pairs)

    backward = staticmethod(_backward)

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        return _pool_by_trace(tangents[0], output[1], *inputs[1:], False), None


@derivative_of(_pool_by_trace)
class PoolByTrace(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, trace, *pairs, ctx.maximum, ctx.adjoint = inputs
        ctx.save_for_backward(trace, *pairs)

    backward = staticmethod(_backward)

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        return product_rule(_pool_by_trace, inputs, tangents)


def pool(features: Tensor, pairs: KernelMap, *, maximum: bool) -> Tensor:
    """The maximum or the mean of the inputs that a kernel map pairs with each output, or zeros if none."""
    if pairs.symmetric:  # the order of its taps does not matter to the gradient
        pairs = pairs._replace(reversed_plan=pairs.plan)
    return _pool(features, *pairs.operands(), maximum)[0]
