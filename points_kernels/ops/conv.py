"""Sparse convolution over a kernel map. `sparse` builds the map and checks the arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._checks import sum_dtype
from ._library import define, derivative_of

_MAP = "Tensor sources, Tensor targets, Tensor tap_starts, Tensor source_rows, Tensor target_rows"


class KernelMap(NamedTuple):
    """Which input feeds which output, tap by tap.

    Tap `t` owns pairs `tap_starts[t]` to `tap_starts[t + 1]`. A pair holds two ranks: positions among the
    sorted sites, which `source_rows` and `target_rows` turn into feature rows. Both ranks ascend within a
    tap, so the same lists serve the backward pass.
    """

    sources: Tensor
    targets: Tensor
    tap_starts: Tensor
    source_rows: Tensor
    target_rows: Tensor

    def reversed(self) -> "KernelMap":
        return KernelMap(self.targets, self.sources, self.tap_starts, self.target_rows, self.source_rows)


@define(f"sparse_conv(Tensor features, Tensor weight, Tensor? bias, {_MAP}, int groups) -> Tensor")
def _conv(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return features.new_empty(KernelMap(*rest[:-1]).target_rows.shape[0], weight.shape[2])


@define(f"sparse_conv_weight_grad(Tensor features, Tensor grad, {_MAP}, int groups) -> Tensor")
def _weight_grad(features: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    taps, groups = KernelMap(*rest[:-1]).tap_starts.shape[0] - 1, rest[-1]
    return features.new_empty(
        taps, features.shape[1] // groups, grad.shape[1], dtype=sum_dtype(features.dtype)
    )


def _input_grad(grad: Tensor, weight: Tensor, pairs: KernelMap, groups: int) -> Tensor:
    transposed = weight.unflatten(2, (groups, weight.shape[2] // groups)).transpose(1, 3).flatten(2)
    return _conv(grad, transposed, None, *pairs.reversed(), groups)


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if (
        tensor.dtype != torch.float64
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
    ):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def sparse_conv(
    features: Tensor, weight: Tensor, bias: Tensor | None, pairs: KernelMap, groups: int
) -> Tensor:
    """Convolves `[N, Cin]` features with `[taps, Cin / groups, Cout]` weights of any float dtype."""
    features = _autocast(features)
    wide = sum_dtype(features.dtype)
    return _conv(
        features,
        _autocast(weight).to(wide),
        None if bias is None else _autocast(bias).to(wide),
        *pairs,
        groups,
    )


@derivative_of(_conv)
class SparseConv(torch.autograd.Function):
    @staticmethod
    def forward(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        return sparse_conv(features, weight, bias, KernelMap(*rest[:-1]), rest[-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, weight, _, *pairs, ctx.groups = inputs
        ctx.save_for_backward(features, weight, *pairs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, *rest = ctx.saved_tensors
        pairs, wide, grad = KernelMap(*rest), sum_dtype(grad.dtype), grad.contiguous()
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        # The casts matter only after `apply`, which saves its inputs as they were before autocast.
        if ctx.needs_input_grad[0]:
            grads[0] = _input_grad(grad, weight.to(wide), pairs, ctx.groups)
        if ctx.needs_input_grad[1]:
            grads[1] = _weight_grad(features.to(grad.dtype), grad, *pairs, ctx.groups)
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
        *tensors, ctx.groups = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, weight_like: Tensor) -> tuple[Tensor | None, ...]:
        features, grad, *rest = ctx.saved_tensors
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            grads[0] = _input_grad(grad, weight_like, KernelMap(*rest), ctx.groups)
        if ctx.needs_input_grad[1]:
            grads[1] = _conv(features, weight_like, None, *rest, ctx.groups)
        return tuple(grads)
