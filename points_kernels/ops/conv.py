"""Sparse convolution over a kernel map."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.derivatives import product_rule
from .._core.dtypes import acc_dtype, autocast, autocast_dtype
from .._core.library import define, derivative_of
from .._core.torch_internals import is_eager
from .kernel_map import LISTS_SCHEMA, OPERAND_COUNT, OPERANDS_SCHEMA, KernelMap
from .norm import EPILOGUE_SCHEMA, Epilogue, Recipe

_WIRING_SCHEMA = f"{OPERANDS_SCHEMA}, int groups, bool tf32"


class _Wiring(NamedTuple):
    """The last arguments of both differentiable ops: everything but the tensors that they multiply."""

    pairs: KernelMap
    groups: int
    tf32: bool

    @staticmethod
    def of(*arguments: Any) -> "_Wiring":
        *operands, groups, tf32 = arguments
        return _Wiring(KernelMap(*operands), groups, tf32)

    def arguments(self) -> tuple[Any, ...]:
        return *self.pairs.operands(), self.groups, self.tf32

    def save(self, ctx: Any, first: Tensor, second: Tensor) -> None:
        ctx.save_for_backward(first, second, *self.pairs.operands())
        ctx.groups, ctx.tf32 = self.groups, self.tf32

    @staticmethod
    def restore(ctx: Any) -> tuple[Tensor, Tensor, "_Wiring"]:
        first, second, *operands = ctx.saved_tensors
        return first, second, _Wiring(KernelMap(*operands), ctx.groups, ctx.tf32)


class Fusion(NamedTuple):
    """What a convolution in eager mode takes over from the layers beside it."""

    recipe: Recipe | None = None
    """How its features were made."""
    epilogue: Epilogue = Epilogue()
    """What to do with its result. That has no derivative, so it is for when gradients are off."""


NO_FUSION = Fusion()


def check_in_channels(
    check: Checker, owner: str, expected: int, name: str, found: int, error: type[Exception] = ValueError
) -> None:
    """`owner` has the weights, and `name` the features. A layer passes its original's `error`."""
    if expected != found:
        raise error(f"{check.op}: {owner} expects {expected} input channels, but {name} has {found}")


def check_groups(check: Checker, groups: int, described: str, *channels: int) -> None:
    if any(count % groups for count in channels):
        raise check.error(f"groups must divide {described} channels, got {groups}")


@define(f"sparse_conv(Tensor features, Tensor weight, Tensor? bias, {_WIRING_SCHEMA}) -> Tensor")
def _conv(features: Tensor, weight: Tensor, bias: Tensor | None, *wiring: Any) -> Tensor:
    return features.new_empty(_Wiring.of(*wiring).pairs.target_rows.shape[0], weight.shape[2])


@define(f"sparse_conv_weight_grad(Tensor features, Tensor grad, {_WIRING_SCHEMA}) -> Tensor")
def _weight_grad(features: Tensor, grad: Tensor, *wiring: Any) -> Tensor:
    pairs, groups, _ = _Wiring.of(*wiring)
    shape = (pairs.tap_starts.shape[0] - 1, features.shape[1] // groups, grad.shape[1])
    return features.new_empty(shape, dtype=acc_dtype(features.dtype))


@define(
    f"convolve(Tensor features, Tensor weight, Tensor? bias, {LISTS_SCHEMA}, Tensor? plan, int groups,"
    f" bool tf32, bool transposed, bool mirrored, bool rounded, {EPILOGUE_SCHEMA}) -> Tensor"
)
def _convolve(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """The kernel behind `sparse_conv`, with the options of include/args/conv.h and no derivative."""
    _sources, _targets, _tap_starts, _source_rows, target_rows, _plan, groups, _tf32, transposed, *_ = rest
    channels = weight.shape[1] * groups if transposed else weight.shape[2]
    return features.new_empty(target_rows.shape[0], channels)


def _input_grad(grad: Tensor, weight: Tensor, wiring: _Wiring) -> Tensor:
    pairs, groups, tf32 = wiring
    taps, group_in, group_out = weight.shape[0], weight.shape[1], weight.shape[2] // groups
    by_group = weight.reshape(taps, group_in, groups, group_out)
    transposed = by_group.transpose(1, 3).reshape(taps, group_out, groups * group_in)
    return _conv(grad, transposed, None, *_Wiring(pairs.reversed(), groups, tf32).arguments())


def _cast_and_convolve(features: Tensor, weight: Tensor, bias: Tensor | None, *wiring: Any) -> Tensor:
    features = autocast(features)
    wide = acc_dtype(features.dtype)
    bias = None if bias is None else autocast(bias).to(wide)
    return _conv(features, autocast(weight).to(wide), bias, *wiring)


def sparse_conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pairs: KernelMap,
    groups: int,
    fusion: Fusion = NO_FUSION,
    *,
    tf32: bool = False,
) -> Tensor:
    """Convolves `[N, Cin]` features with `[*taps, Cin / groups, Cout]` weights of any float dtype.

    `tf32` lets a GPU round float32 operands to TF32, in the backward pass too. The CPU ignores it.
    """
    if not is_eager():
        wiring = _Wiring(pairs, groups, tf32)
        return _cast_and_convolve(features, weight.flatten(0, -3), bias, *wiring.arguments())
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
    settings = _Settings(groups, tf32 and dtype == torch.float32, rounded)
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
        transposed = mirrored = False
        options = pairs.plan, self.groups, self.tf32, transposed, mirrored, self.rounded
        return _convolve.kernel(features, weight.flatten(0, -3), bias, *pairs.lists(), *options, *epilogue)

    def input_grad(self, grad: Tensor, weight: Tensor, pairs: KernelMap) -> Tensor:
        taps = weight.flatten(0, -3)
        if torch.is_grad_enabled() or not is_eager():  # for a higher derivative
            taps = (taps.to(grad.dtype) if self.rounded else taps).to(acc_dtype(grad.dtype))
            return _input_grad(grad, taps, _Wiring(pairs, self.groups, self.tf32))
        transposed, mirrored = True, pairs.symmetric
        backwards = pairs if mirrored else pairs.reversed()
        options = backwards.plan, self.groups, self.tf32, transposed, mirrored, self.rounded
        return _convolve.kernel(grad, taps, None, *backwards.lists(), *options, *NO_FUSION.epilogue)

    def weight_grad(self, features: Tensor, grad: Tensor, pairs: KernelMap) -> Tensor:
        return _weight_grad(features, grad, *pairs.operands(), self.groups, self.tf32)


class _EagerConv(torch.autograd.Function):
    """`SparseConv` at a fraction of its cost on the host, and with no copy of the weight."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        pairs, ctx.settings, recipe = rest
        _, needs_weight, *_ = ctx.needs_input_grad
        ctx.distinct, ctx.symmetric, ctx.recipe_settings = pairs.distinct, pairs.symmetric, None
        kept: tuple[Tensor | None, ...] = ()
        if needs_weight and recipe:
            kept, ctx.recipe_settings = recipe.tensors(), (recipe.eps, recipe.relu)
        elif needs_weight:
            kept = (features,)
        ctx.save_for_backward(weight, *pairs.operands(), *kept)
        return ctx.settings.convolve(features, weight, bias, pairs, NO_FUSION.epilogue)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        operands, kept = saved[:OPERAND_COUNT], saved[OPERAND_COUNT:]
        pairs = KernelMap(*operands)._replace(distinct=ctx.distinct, symmetric=ctx.symmetric)
        grad = grad.contiguous()
        needs_features, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        grad_features = grad_weight = grad_bias = None
        if needs_weight:  # first, so that remade features are freed before the other gradient is allocated
            features = Recipe(*kept, *ctx.recipe_settings).make() if ctx.recipe_settings else kept[0]
            grad_weight = ctx.settings.weight_grad(features, grad, pairs).view(weight.shape)
            del features
        if needs_features:
            grad_features = ctx.settings.input_grad(grad, weight, pairs)
        if needs_bias:
            grad_bias = grad.sum(0, dtype=acc_dtype(grad.dtype))
        return grad_features, grad_weight, grad_bias, None, None, None


@derivative_of(_conv)
class SparseConv(torch.autograd.Function):
    forward = staticmethod(_cast_and_convolve)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, weight, _, *wiring = inputs
        _Wiring.of(*wiring).save(ctx, features, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, wiring = _Wiring.restore(ctx)
        needs_features, needs_weight, needs_bias, *others = ctx.needs_input_grad
        wide, grad = acc_dtype(grad.dtype), grad.contiguous()
        # The casts matter only after `apply`, which saves its inputs as they were before autocast.
        return (
            _input_grad(grad, weight.to(wide), wiring) if needs_features else None,
            _weight_grad(features.to(grad.dtype), grad, *wiring.arguments()) if needs_weight else None,
            grad.sum(0, dtype=wide) if needs_bias else None,
            *[None] * len(others),
        )

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        features, weight, _, *wiring = inputs
        of_features, of_weight, of_bias, *_ = tangents
        if of_features is None and of_weight is None:
            return of_bias.to(output.dtype).expand(output.shape).clone()
        if of_features is None:
            return _conv(features, of_weight, of_bias, *wiring)
        total = _conv(of_features, weight, of_bias, *wiring)
        return total if of_weight is None else total + _conv(features, of_weight, None, *wiring)


@derivative_of(_weight_grad)
class SparseConvWeightGrad(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, grad, *wiring = inputs
        _Wiring.of(*wiring).save(ctx, features, grad)

    @staticmethod
    def backward(ctx: Any, weight_like: Tensor) -> tuple[Tensor | None, ...]:
        features, grad, wiring = _Wiring.restore(ctx)
        needs_features, needs_grad, *others = ctx.needs_input_grad
        return (
            _input_grad(grad, weight_like, wiring) if needs_features else None,
            _conv(features, weight_like, None, *wiring.arguments()) if needs_grad else None,
            *[None] * len(others),
        )

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        return product_rule(_weight_grad, inputs, tangents)
