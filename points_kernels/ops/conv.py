"""Sparse convolution over a kernel map. `sparse` builds the map and checks the arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._checks import sum_dtype
from ._library import define, derivative_of, dynamic_size

_PAIRS = "Tensor sources, Tensor targets, Tensor tap_starts, Tensor source_rows, Tensor target_rows"
_REST = f"{_PAIRS}, Tensor? plan, Tensor? reversed_plan, int groups, bool tf32"


class KernelMap(NamedTuple):
    """Which input feeds which output, tap by tap.

    Tap `t` owns pairs `tap_starts[t]` to `tap_starts[t + 1]`. A pair holds two ranks: positions among the
    sorted sites, which `source_rows` and `target_rows` turn into feature rows. Both ranks ascend within a
    tap, so the same lists serve the backward pass.

    A plan is the same pairs, arranged as the device's kernel walks them. A call without one makes its own.
    """

    sources: Tensor
    targets: Tensor
    tap_starts: Tensor
    source_rows: Tensor
    target_rows: Tensor
    plan: Tensor | None = None
    reversed_plan: Tensor | None = None

    def reversed(self) -> "KernelMap":
        sources, targets, tap_starts, source_rows, target_rows, plan, reversed_plan = self
        return KernelMap(targets, sources, tap_starts, target_rows, source_rows, reversed_plan, plan)

    def planned(self, *, backward: bool) -> "KernelMap":
        """With the plans that all layers on this map can share. Those that it has are kept."""
        if self.plan is not None and (self.reversed_plan is not None or not backward):
            return self
        plan = _plan(*self[:5]) if self.plan is None else self.plan
        return KernelMap(*self[:5], plan, _plan(*self.reversed()[:5]) if backward else None)


@define(f"plan_conv({_PAIRS}) -> Tensor")
def _plan(sources: Tensor, *rest: Tensor) -> Tensor:
    return sources.new_empty(dynamic_size())


@define(f"sparse_conv(Tensor features, Tensor weight, Tensor? bias, {_REST}) -> Tensor")
def _conv(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return features.new_empty(KernelMap(*rest[:-2]).target_rows.shape[0], weight.shape[2])


@define(f"sparse_conv_weight_grad(Tensor features, Tensor grad, {_REST}) -> Tensor")
def _weight_grad(features: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    *pairs, groups, _ = rest
    shape = (KernelMap(*pairs).tap_starts.shape[0] - 1, features.shape[1] // groups, grad.shape[1])
    return features.new_empty(shape, dtype=sum_dtype(features.dtype))


def _input_grad(grad: Tensor, weight: Tensor, pairs: KernelMap, groups: int, tf32: bool) -> Tensor:
    transposed = weight.unflatten(2, (groups, weight.shape[2] // groups)).transpose(1, 3).flatten(2)
    return _conv(grad, transposed, None, *pairs.reversed(), groups, tf32)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The active autocast dtype, if there is one, and otherwise the tensor's. float64 is left alone."""
    device = tensor.device.type
    enabled = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled and tensor.dtype != torch.float64 else tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    return tensor.to(autocast_dtype(tensor))


def _tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


# Compiled code is already guarded on that setting. torch.compiler.assume_constant_result would set this mark,
# but takes a second to import the compiler.
_tf32_allowed._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _cast_and_convolve(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    features = autocast(features)
    wide = sum_dtype(features.dtype)
    return _conv(
        features, autocast(weight).to(wide), None if bias is None else autocast(bias).to(wide), *rest
    )


def sparse_conv(
    features: Tensor, weight: Tensor, bias: Tensor | None, pairs: KernelMap, groups: int
) -> Tensor:
    """Convolves `[N, Cin]` features with `[taps, Cin / groups, Cout]` weights of any float dtype."""
    return _cast_and_convolve(features, weight, bias, *pairs, groups, _tf32_allowed())


@derivative_of(_conv)
class SparseConv(torch.autograd.Function):
    forward = staticmethod(_cast_and_convolve)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2], *inputs[3:-2])
        ctx.settings = inputs[-2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, *rest = ctx.saved_tensors
        pairs, wide, grad = KernelMap(*rest), sum_dtype(grad.dtype), grad.contiguous()
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        # The casts matter only after `apply`, which saves its inputs as they were before autocast.
        if ctx.needs_input_grad[0]:
            grads[0] = _input_grad(grad, weight.to(wide), pairs, *ctx.settings)
        if ctx.needs_input_grad[1]:
            grads[1] = _weight_grad(features.to(grad.dtype), grad, *pairs, *ctx.settings)
        if ctx.needs_input_grad[2]:
            grads[2] = grad.sum(0, dtype=wide)
        return tuple(grads)


@derivative_of(_weight_grad)
class SparseConvWeightGrad(torch.autograd.Function):
    @staticmethod
    def forward(features: Tensor, grad: Tensor, *rest: Any) -> Tensor:
        return _weight_grad(features, grad, *rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:-2])
        ctx.settings = inputs[-2:]

    @staticmethod
    def backward(ctx: Any, weight_like: Tensor) -> tuple[Tensor | None, ...]:
        features, grad, *rest = ctx.saved_tensors
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            grads[0] = _input_grad(grad, weight_like, KernelMap(*rest), *ctx.settings)
        if ctx.needs_input_grad[1]:
            grads[1] = _conv(features, weight_like, None, *rest, *ctx.settings)
        return tuple(grads)
