"""Batch normalisation of rows, fused with the residual and the ReLU that follow it. For eager mode."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.dtypes import acc_dtype
from .._core.library import define
from .._core.torch_internals import is_eager

EPILOGUE_SCHEMA = (
    "Tensor? mean, Tensor? variance, Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor? residual,"
    " bool relu"
)


class Epilogue(NamedTuple):
    """`relu((x - mean) / sqrt(variance + eps) * weight + bias + residual)`. Any part may be absent."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None
    relu: bool = False


class Recipe(NamedTuple):
    """How a norm made its result, from tensors that its backward keeps anyway.

    The next layer keeps these in place of that result, and makes it again for its own backward.
    """

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    eps: float
    relu: bool

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.x, self.weight, self.bias, self.mean, self.variance

    def make(self) -> Tensor:
        x, weight, bias, mean, variance, eps, relu = self
        if not torch.is_grad_enabled():
            return normalise(x, mean, variance, weight, bias, eps, None, relu)
        if is_eager():
            return batch_norm(x, NOT_TRACKED, weight, bias, eps, None, relu)[0]
        # A transform of the backward pass alone, which cannot apply `_BatchNorm`.
        result = composed_norm(x, weight, bias, eps)
        return result.relu() if relu else result


class Running(NamedTuple):
    """The statistics that a norm updates in place."""

    mean: Tensor | None
    variance: Tensor | None
    batches: Tensor | None
    momentum: float


NOT_TRACKED = Running(None, None, None, 0.0)


@define(
    "batch_statistics(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches,"
    " float momentum) -> (Tensor, Tensor)"
)
def batch_statistics(x: Tensor, *running: Any) -> tuple[Tensor, ...]:
    """The mean and biased variance of two or more rows. It also updates a `Running`."""
    return tuple(x.new_empty(x.shape[1], dtype=acc_dtype(x.dtype)) for _ in range(2))


@define(
    "batch_norm(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches,"
    " float momentum, Tensor? weight, Tensor? bias, float eps, Tensor? residual, bool relu)"
    " -> (Tensor, Tensor, Tensor)"
)
def batch_norm_op(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The result, and the mean and biased variance of `x`."""
    mean, variance = (x.new_empty(x.shape[1], dtype=acc_dtype(x.dtype)) for _ in range(2))
    return x.new_empty(x.shape), mean, variance


def batch_norm(
    x: Tensor,
    running: Running,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    relu: bool,
) -> tuple[Tensor, Recipe | None]:
    """Normalises two or more rows by their own statistics. With no residual, there is also a recipe."""
    result, mean, variance = batch_norm_op.kernel(x, *running, weight, bias, eps, residual, relu)
    recipe = Recipe(x, weight, bias, mean, variance, eps, relu)
    if torch.is_grad_enabled():
        result = _BatchNorm.apply(x, weight, bias, residual, (recipe, result))
    return result, recipe if residual is None else None


def add_relu(result: Tensor, recipe: Recipe) -> tuple[Tensor, Recipe]:
    """Turns what `batch_norm` gave without a ReLU into what it gives with one, in the same memory.

    The old `result` is spoilt, so nothing else may refer to it.
    """
    recipe, rectified = recipe._replace(relu=True), result.detach().relu_()
    return _BatchNorm.apply(recipe.x, recipe.weight, recipe.bias, None, (recipe, rectified)), recipe


@define(f"normalise(Tensor x, {EPILOGUE_SCHEMA}) -> Tensor")
def normalise(x: Tensor, *epilogue: Any) -> Tensor:
    """Applies an `Epilogue`, with no gradient."""
    return x.new_empty(x.shape)


@define(
    "batch_norm_grad(Tensor grad, Tensor x, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias,"
    " float eps, Tensor? result, bool relu) -> (Tensor, Tensor, Tensor, Tensor)"
)
def batch_norm_grad(grad: Tensor, x: Tensor, mean: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Of `x`, the weight, the bias and, if there is a `result`, the residual."""
    *_, result, _ = rest
    shapes = (x, x.shape), (mean, mean.shape), (mean, mean.shape), (x, (0,) if result is None else x.shape)
    return tuple(like.new_empty(shape) for like, shape in shapes)


def _standardise(x: Tensor, eps: float, axes: tuple[int, ...] = (0,)) -> tuple[Tensor, Tensor]:
    """In torch's ops: `x` normalised by its own statistics over `axes`, and the scale that was applied."""
    deviation = x - x.mean(axes, keepdim=True)
    scale = torch.rsqrt(deviation.square().mean(axes, keepdim=True) + eps)
    return deviation * scale, scale


def composed_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, axes: tuple[int, ...] = (0,)
) -> Tensor:
    """A norm over `axes`, with no residual or ReLU, in torch's ops, which any transform can differentiate."""
    result, _ = _standardise(x.to(acc_dtype(x.dtype)), eps, axes)
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(x.dtype)


def _differentiable_gradients(grad: Tensor, recipe: Recipe, result: Tensor | None) -> tuple[Tensor, ...]:
    """As `batch_norm_grad`, in torch's ops, for a higher derivative."""
    if recipe.relu:
        with torch.no_grad():
            dropped = (recipe.make() if result is None else result) <= 0
        grad = grad.masked_fill(dropped, 0)
    x, wide_grad = recipe.x.to(recipe.mean.dtype), grad.to(recipe.mean.dtype)
    standard, scale = _standardise(x, recipe.eps)
    grad_weight, grad_bias = (wide_grad * standard).sum(0), wide_grad.sum(0)
    centred = wide_grad - (grad_bias + standard * grad_weight) / x.shape[0]
    grad_x = centred * (scale if recipe.weight is None else scale * recipe.weight)
    return grad_x.to(grad.dtype), grad_weight, grad_bias, grad


class _BatchNorm(torch.autograd.Function):
    """Gives a derivative to a result that exists already, which spares `apply` two further outputs."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *_, residual, (recipe, result) = arguments
        ctx.eps, ctx.relu = recipe.eps, recipe.relu
        # Without a residual, backward can tell from `x` what the ReLU dropped.
        ctx.save_for_backward(*recipe.tensors(), result if ctx.relu and residual is not None else None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, variance, result = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_eager():
            recipe = Recipe(x, weight, bias, mean, variance, ctx.eps, ctx.relu)
            grads = _differentiable_gradients(grad, recipe, result)
        else:
            grads = batch_norm_grad.kernel(grad, x, mean, variance, weight, bias, ctx.eps, result, ctx.relu)
        grad_x, grad_weight, grad_bias, grad_residual = grads
        return (
            grad_x,
            None if weight is None else grad_weight,
            None if bias is None else grad_bias,
            (grad if result is None else grad_residual) if ctx.needs_input_grad[3] else None,
            None,
        )
