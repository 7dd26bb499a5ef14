"""Sparse convolution over a kernel map. `sparse` builds the map and checks the arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.derivatives import product_rule
from .._core.dtypes import acc_dtype, autocast, autocast_dtype
from .._core.library import define, derivative_of, dynamic_size
from .._core.torch_internals import constant_when_compiled, is_eager
from .norm import EPILOGUE_SCHEMA, Epilogue, Recipe

_PAIRS = "Tensor sources, Tensor targets, Tensor tap_starts, Tensor source_rows, Tensor target_rows"
_REST = f"{_PAIRS}, Tensor? plan, Tensor? reversed_plan, int groups, bool tf32"


class KernelMap(NamedTuple):
    """Which input feeds which output, tap by tap.

    Tap `t` owns pairs `tap_starts[t]` to `tap_starts[t + 1]`. A pair holds two ranks: positions among the
    sorted sites, which `source_rows` and `target_rows` turn into feature rows. Both ranks ascend within a
    tap, so the same lists serve the backward pass. Those from `window_map` may end with spare room.

    A plan is the same pairs, arranged as the device's kernel walks them. A call without one makes its own.
    """

    sources: Tensor
    targets: Tensor
    tap_starts: Tensor
    source_rows: Tensor
    target_rows: Tensor
    plan: Tensor | None = None
    reversed_plan: Tensor | None = None
    distinct: bool = False
    """Whether it is known that no source feeds two targets at one tap, as one at duplicate sites may."""
    symmetric: bool = False
    """Whether it is known to equal its reverse, with the taps in the opposite order."""

    @staticmethod
    def identity(rows: Tensor) -> "KernelMap":
        """Joins each of `rows`, which count up from 0, to itself. Its plan is empty, and takes no work."""
        starts = torch.arange(2, device=rows.device) * rows.shape[0]
        plan = _plan(rows, rows, starts, rows, rows, True, True)
        return KernelMap(rows, rows, starts, rows, rows, plan, plan, distinct=True, symmetric=True)

    def reversed(self) -> "KernelMap":
        sources, targets, tap_starts, source_rows, target_rows, plan, reversed_plan, *known = self
        return KernelMap(targets, sources, tap_starts, target_rows, source_rows, reversed_plan, plan, *known)

    def planned(self, *, backward: bool) -> "KernelMap":
        """With the plans that all layers on this map can share. Those that it has are kept."""
        pairs = self
        if pairs.plan is None:
            pairs = pairs._replace(plan=_plan(*pairs[:5], True))
        if backward and pairs.reversed_plan is None:
            pairs = pairs._replace(reversed_plan=_plan(*pairs.reversed()[:5], pairs.distinct))
        return pairs


class Fusion(NamedTuple):
    """What a convolution in eager mode takes over from the layers beside it."""

    recipe: Recipe | None = None
    """How its features were made."""
    epilogue: Epilogue = Epilogue()
    """What to do with its result. That has no derivative, so it is for when gradients are off."""


NO_FUSION = Fusion()


@define(f"plan_conv({_PAIRS}, bool one_per_tap=False, bool identity=False) -> Tensor")
def _plan(sources: Tensor, targets: Tensor, tap_starts: Tensor, *rest: Any) -> Tensor:
    return sources.new_empty(dynamic_size())


@define(f"sparse_conv(Tensor features, Tensor weight, Tensor? bias, {_REST}) -> Tensor")
def _conv(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return features.new_empty(KernelMap(*rest[:-2]).target_rows.shape[0], weight.shape[2])


@define(f"sparse_conv_weight_grad(Tensor features, Tensor grad, {_REST}) -> Tensor")
def _weight_grad(features: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    *pairs, groups, _ = rest
    shape = (KernelMap(*pairs).tap_starts.shape[0] - 1, features.shape[1] // groups, grad.shape[1])
    return features.new_empty(shape, dtype=acc_dtype(features.dtype))


@define(
    f"convolve(Tensor features, Tensor weight, Tensor? bias, {_PAIRS}, Tensor? plan, int groups, bool tf32,"
    f" bool transposed, bool mirrored, bool rounded, {EPILOGUE_SCHEMA}) -> Tensor"
)
def _convolve(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """The kernel behind `sparse_conv`, with the options of include/args/conv.h and no derivative."""
    pairs, (groups, _, transposed, *_) = KernelMap(*rest[:6]), rest[6:]
    channels = weight.shape[1] * groups if transposed else weight.shape[2]
    return features.new_empty(pairs.target_rows.shape[0], channels)


def _input_grad(grad: Tensor, weight: Tensor, pairs: KernelMap, groups: int, tf32: bool) -> Tensor:
    taps, group_in, group_out = weight.shape[0], weight.shape[1], weight.shape[2] // groups
    by_group = weight.reshape(taps, group_in, groups, group_out)
    transposed = by_group.transpose(1, 3).reshape(taps, group_out, groups * group_in)
    return _conv(grad, transposed, None, *pairs.reversed()[:7], groups, tf32)


@constant_when_compiled  # compiled code is already guarded on that setting
def _tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _cast_and_convolve(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    features = autocast(features)
    wide = acc_dtype(features.dtype)
    return _conv(
        features, autocast(weight).to(wide), None if bias is None else autocast(bias).to(wide), *rest
    )


def sparse_conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pairs: KernelMap,
    groups: int,
    fusion: Fusion = NO_FUSION,
) -> Tensor:
    """Convolves `[N, Cin]` features with `[*taps, Cin / groups, Cout]` weights of any float dtype."""
    if not is_eager():
        return _cast_and_convolve(features, weight.flatten(0, -3), bias, *pairs[:7], groups, _tf32_allowed())
    dtype, recipe = autocast_dtype(features), fusion.recipe
    wide = acc_dtype(dtype)
    if features.dtype != dtype:
        features, recipe = features.to(dtype), None
    cast_to = autocast_dtype(weight)
    if weight.dtype in (dtype, wide) and cast_to in (dtype, weight.dtype):
        rounded = cast_to != weight.dtype  # which the kernel does as it reads the weight
    else:
        weight, rounded = weight.to(cast_to).to(wide), False
    if bias is not None and not bias.dtype == autocast_dtype(bias) == wide:
        bias = autocast(bias).to(wide)
    settings = _Settings(groups, dtype == torch.float32 and _tf32_allowed(), rounded)
    if torch.is_grad_enabled():
        return _EagerConv.apply(features, weight, bias, pairs, settings, recipe)
    return settings.convolve(features, weight, bias, pairs, fusion.epilogue)


class _Settings(NamedTuple):
    groups: int
    tf32: bool
    rounded: bool

    def convolve(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, pairs: KernelMap, epilogue: Epilogue
    ) -> Tensor:
        options = self.groups, self.tf32, False, False, self.rounded
        return _convolve.kernel(features, weight.flatten(0, -3), bias, *pairs[:6], *options, *epilogue)

    def input_grad(self, grad: Tensor, weight: Tensor, pairs: KernelMap) -> Tensor:
        taps = weight.flatten(0, -3)
        if torch.is_grad_enabled() or not is_eager():  # for a higher derivative
            taps = (taps.to(grad.dtype) if self.rounded else taps).to(acc_dtype(grad.dtype))
            return _input_grad(grad, taps, pairs, self.groups, self.tf32)
        backwards = pairs if pairs.symmetric else pairs.reversed()
        options = self.groups, self.tf32, True, pairs.symmetric, self.rounded
        return _convolve.kernel(grad, taps, None, *backwards[:6], *options, *NO_FUSION.epilogue)

    def weight_grad(self, features: Tensor, grad: Tensor, pairs: KernelMap) -> Tensor:
        return _weight_grad(features, grad, *pairs[:7], self.groups, self.tf32)


class _EagerConv(torch.autograd.Function):
    """`SparseConv` at a fraction of its cost on the host, and with no copy of the weight."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        pairs, ctx.settings, recipe = rest
        ctx.known, ctx.recipe_settings = pairs[7:], recipe and recipe[5:]
        kept: tuple[Tensor | None, ...] = ()
        if ctx.needs_input_grad[1]:
            kept = recipe[:5] if recipe else (features,)
        ctx.save_for_backward(weight, *pairs[:7], *kept)
        return ctx.settings.convolve(features, weight, bias, pairs, NO_FUSION.epilogue)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        pairs, kept, grad = KernelMap(*saved[:7], *ctx.known), saved[7:], grad.contiguous()
        grad_features = grad_weight = grad_bias = None
        if ctx.needs_input_grad[1]:  # first, so that remade features are freed before the other is allocated
            features = Recipe(*kept, *ctx.recipe_settings).make() if ctx.recipe_settings else kept[0]
            grad_weight = ctx.settings.weight_grad(features, grad, pairs).view(weight.shape)
            del features
        if ctx.needs_input_grad[0]:
            grad_features = ctx.settings.input_grad(grad, weight, pairs)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0, dtype=acc_dtype(grad.dtype))
        return grad_features, grad_weight, grad_bias, None, None, None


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
        pairs, wide, grad = KernelMap(*rest), acc_dtype(grad.dtype), grad.contiguous()
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        # The casts matter only after `apply`, which saves its inputs as they were before autocast.
        if ctx.needs_input_grad[0]:
            grads[0] = _input_grad(grad, weight.to(wide), pairs, *ctx.settings)
        if ctx.needs_input_grad[1]:
            grads[1] = _weight_grad(features.to(grad.dtype), grad, *pairs[:7], *ctx.settings)
        if ctx.needs_input_grad[2]:
            grads[2] = grad.sum(0, dtype=wide)
        return tuple(grads)

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        features, weight, _, *rest = inputs
        of_features, of_weight, of_bias = tangents[:3]
        if of_features is None and of_weight is None:
            return of_bias.to(output.dtype).expand(output.shape).clone()
        if of_features is None:
            return _conv(features, of_weight, of_bias, *rest)
        total = _conv(of_features, weight, of_bias, *rest)
        return total if of_weight is None else total + _conv(features, of_weight, None, *rest)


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

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        return product_rule(_weight_grad, inputs, tangents)
