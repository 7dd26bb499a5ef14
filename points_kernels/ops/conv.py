"""Sparse convolution over a kernel map."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.derivatives import product_rule
from .._core.dtypes import acc_dtype, autocast, autocast_dtype
from .._core.library import define, derivative_of
from .._core.torch_internals import is_batched_gradient, is_eager
from .kernel_map import LISTS_SCHEMA, OPERAND_COUNT, OPERANDS_SCHEMA, KernelMap
from .norm import EPILOGUE_SCHEMA, Epilogue, Recipe

_WIRING_SCHEMA = f"{OPERANDS_SCHEMA}, int groups, bool tf32"


class _Wiring(NamedTuple):
    """Everything about a convolution but the tensors that it multiplies."""

    pairs: KernelMap
    groups: int
    tf32: bool
    rounded: bool = False
    """In eager mode: whether the kernel rounds the weight to the features' dtype as it reads it."""

    @staticmethod
    def of(*arguments: Any) -> "_Wiring":
        *operands, groups, tf32 = arguments
        return _Wiring(KernelMap(*operands), groups, tf32)

    def arguments(self) -> tuple[Any, ...]:
        """The last arguments of both differentiable ops."""
        return *self.pairs.operands(), self.groups, self.tf32

    def save(self, ctx: Any, *tensors: Tensor | None) -> None:
        ctx.save_for_backward(*self.pairs[:OPERAND_COUNT], *tensors)
        ctx.known, ctx.settings = self.pairs[OPERAND_COUNT:], self[1:]

    @staticmethod
    def restore(ctx: Any) -> tuple["_Wiring", tuple[Any, ...]]:
        saved = ctx.saved_tensors
        return _Wiring(KernelMap(*saved[:OPERAND_COUNT], *ctx.known), *ctx.settings), saved[OPERAND_COUNT:]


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
def weight_grad(features: Tensor, grad: Tensor, *wiring: Any) -> Tensor:
    pairs, groups, *_ = _Wiring.of(*wiring)
    shape = (pairs.tap_starts.shape[0] - 1, features.shape[1] // groups, grad.shape[1])
    return features.new_empty(shape, dtype=acc_dtype(features.dtype))


@define(
    f"convolve(Tensor features, Tensor weight, Tensor? bias, {LISTS_SCHEMA}, Tensor? plan, int groups,"
    f" bool tf32, bool transposed, bool mirrored, bool rounded, Tensor? packed, bool pack_transposed,"
    f" {EPILOGUE_SCHEMA}) -> (Tensor, Tensor?)"
)
def _convolve(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, None]:
    """The kernel behind `sparse_conv`, with the options of include/args/conv.h and no derivative.

    With `pack_transposed`, a GPU also returns the weight as the `transposed` call takes it, in `packed`.
    """
    _sources, _targets, _tap_starts, _source_rows, target_rows, _plan, groups, _tf32, transposed, *_ = rest
    channels = weight.shape[1] * groups if transposed else weight.shape[2]
    return features.new_empty(target_rows.shape[0], channels), None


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
    dtype, recipe = autocast_dtype(features), fusion.recipe
    wide = acc_dtype(dtype)
    if not is_eager():
        bias = None if bias is None else autocast(bias).to(wide)
        taps = autocast(weight.flatten(0, -3)).to(wide)
        return _conv(features.to(dtype), taps, bias, *_Wiring(pairs, groups, tf32).arguments())
    if features.dtype != dtype:
        features, recipe = features.to(dtype), None
    cast_to = autocast_dtype(weight)
    if weight.dtype in (dtype, wide) and cast_to in (dtype, weight.dtype):
        rounded = cast_to != weight.dtype  # which the kernel does as it reads the weight
    else:
        weight, rounded = weight.to(cast_to).to(wide), False
    if bias is not None and not bias.dtype == autocast_dtype(bias) == wide:
        bias = autocast(bias).to(wide)
    wiring = _Wiring(pairs, groups, tf32 and dtype == torch.float32, rounded)
    if torch.is_grad_enabled():
        return _EagerConv.apply(features, weight, bias, wiring, recipe)
    return _forward(features, weight, bias, wiring, fusion.epilogue)[0]


def _forward(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wiring: _Wiring,
    last: Epilogue,
    pack_transposed: bool = False,
) -> tuple[Tensor, Tensor | None]:
    pairs, groups, tf32, rounded = wiring
    transposed = mirrored = False
    options = pairs.plan, groups, tf32, transposed, mirrored, rounded, None, pack_transposed
    return _convolve.kernel(features, weight.flatten(0, -3), bias, *pairs.lists(), *options, *last)


def _input_grad(grad: Tensor, weight: Tensor, wiring: _Wiring, packed: Tensor | None = None) -> Tensor:
    """`weight` is `[taps, Cin / groups, Cout]`, and `packed` is what the forward call made of it."""
    pairs, groups, tf32, rounded = wiring
    is_final = is_eager() and not torch.is_grad_enabled()  # nothing will differentiate this gradient
    if is_final and not (is_batched_gradient(grad) or is_batched_gradient(weight)):
        # The kernel reads the weight transposed.
        transposed, mirrored = True, pairs.symmetric
        backwards = pairs if mirrored else pairs.reversed()
        options = backwards.plan, groups, tf32, transposed, mirrored, rounded, packed, False
        return _convolve.kernel(grad, weight, None, *backwards.lists(), *options, *NO_FUSION.epilogue)[0]
    weight = (weight.to(grad.dtype) if rounded else weight).to(acc_dtype(grad.dtype))
    taps, group_in, group_out = weight.shape[0], weight.shape[1], weight.shape[2] // groups
    by_group = weight.reshape(taps, group_in, groups, group_out)
    swapped = by_group.transpose(1, 3).reshape(taps, group_out, groups * group_in)
    return _conv(grad, swapped, None, *_Wiring(pairs.reversed(), groups, tf32).arguments())


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Of the features, weight and bias.

    `ctx` has the weight, its packed transpose or None, and then the features or their recipe.
    """
    wiring, (weight, packed, *kept) = _Wiring.restore(ctx)
    needs_features, needs_weight, needs_bias, *others = ctx.needs_input_grad
    grad, grad_weight = grad.contiguous(), None
    if needs_weight:  # first, so that remade features are freed before the other gradient is allocated
        features = Recipe(*kept, *ctx.recipe_settings).make() if len(kept) > 1 else kept[0]
        grad_weight = weight_grad(features, grad, *wiring.arguments()).view(weight.shape)
        del features
    grad_features = _input_grad(grad, weight.flatten(0, -3), wiring, packed) if needs_features else None
    grad_bias = grad.sum(0, dtype=acc_dtype(grad.dtype)) if needs_bias else None
    return grad_features, grad_weight, grad_bias, *[None] * len(others)


class _EagerConv(torch.autograd.Function):
    """`SparseConv` at a fraction of its cost on the host, and with no cast of the weight."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        wiring, recipe = rest
        needs_features, needs_weight, *_ = ctx.needs_input_grad
        # Only under autocast, where torch's own layers also keep a narrow copy of each weight.
        pack_transposed = needs_features and wiring.rounded
        out, packed = _forward(features, weight, bias, wiring, NO_FUSION.epilogue, pack_transposed)
        if needs_weight and recipe:
            wiring.save(ctx, weight, packed, *recipe.tensors())
            ctx.recipe_settings = recipe.eps, recipe.relu
        else:
            wiring.save(ctx, weight, packed, features if needs_weight else None)
        return out

    backward = staticmethod(_gradients)


@derivative_of(_conv)
class SparseConv(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, weight, _, *wiring = inputs
        _Wiring.of(*wiring).save(ctx, weight, None, features)

    backward = staticmethod(_gradients)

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


@derivative_of(weight_grad)
class SparseConvWeightGrad(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, grad, *wiring = inputs
        _Wiring.of(*wiring).save(ctx, features, grad)

    @staticmethod
    def backward(ctx: Any, weight_like: Tensor) -> tuple[Tensor | None, ...]:
        wiring, (features, grad) = _Wiring.restore(ctx)
        needs_features, needs_grad, *others = ctx.needs_input_grad
        return (
            _input_grad(grad, weight_like, wiring) if needs_features else None,
            _conv(features, weight_like, None, *wiring.arguments()) if needs_grad else None,
            *[None] * len(others),
        )

    @staticmethod
    def tangent(inputs: list[Any], tangents: list[Any], output: Tensor) -> Tensor:
        return product_rule(weight_grad, inputs, tangents)
