"""Runs a batch norm module: in our kernels, with the residual and ReLU after it, or else in torch's ops.

Layers call `apply_norm`, which chooses. Only this package asks `can_fuse`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._core.checks import Checker
from .._core.dtypes import FLOATS, acc_dtype
from .._core.torch_internals import (
    AnyBatchNorm,
    assume,
    can_bypass,
    in_forward_mode,
    is_eager,
    is_transformed,
)
from ..ops.norm import NOT_TRACKED, Epilogue, Recipe, Running, batch_norm, composed_norm, normalise

_Norm = TypeVar("_Norm", bound=nn.Module)

# On the CPU, torch keeps one running float32 sum over the rows. By now it can be off by 1 part in 10,000.
_MAX_STOCK_ROWS = 2**12


def apply_norm(
    norm: Any, x: Tensor, *, caller: str = "BatchNorm", stock: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Recipe | None]:
    """`norm(x)` by the fastest way that is safe, and how to make it again if that is cheap.

    A norm that calls this from its own `forward` passes torch's as `stock`. Any other is bypassed only if it
    is a `BatchNorm1d` with no hooks. Errors name the `caller`.
    """
    if stock is None:
        fusable = type(norm) is nn.BatchNorm1d and can_bypass(norm)
    else:
        fusable = not isinstance(norm, (Synchronised, nn.SyncBatchNorm))
    if fusable and can_fuse(norm, x):
        return fused_norm(norm, x, None, False)
    if not isinstance(norm, AnyBatchNorm):  # a model may have put any layer in its norm's place
        return norm(x), None
    return plain_norm(Checker(caller), norm, x, stock or norm), None


def uses_running_statistics(norm: Any) -> bool:
    return not norm.training and norm.running_mean is not None


def _state(norm: Any) -> tuple[Tensor | None, ...]:
    return norm.running_mean, norm.running_var, norm.weight, norm.bias


def can_fuse(norm: Any, x: Tensor, channels: int | None = None) -> bool:
    """Whether `fused_norm` serves. If not, the plain layer does, or says what is wrong with the call.

    With `channels`, the norm's input is a convolution of `x` that is that wide.
    """
    if not is_eager() or x.dim() != 2 or x.dtype not in FLOATS or not (x.is_cuda or x.is_cpu):
        return False
    rows, width = x.shape if channels is None else (x.shape[0], channels)
    frozen, device, wide = uses_running_statistics(norm), x.device, acc_dtype(x.dtype)
    for tensor in _state(norm):
        if tensor is not None and not (tensor.device == device and (frozen or tensor.dtype == wide)):
            return False
    if width != norm.num_features:
        return False
    if frozen:  # the kernels have no derivative for this case
        return not torch.is_grad_enabled()
    return type(rows) is int and rows > 1 and width > 0 and norm.momentum is not None


def frozen_epilogue(norm: Any, dtype: torch.dtype, residual: Tensor | None, relu: bool) -> Epilogue:
    """A norm by its running statistics, for features of `dtype`."""
    wide = acc_dtype(dtype)
    mean, variance, weight, bias = [t if t is None or t.dtype == wide else t.to(wide) for t in _state(norm)]
    return Epilogue(mean, variance, weight, bias, norm.eps, residual, relu)


def running_of(norm: Any) -> Running:
    if norm.training and norm.track_running_stats:
        return Running(norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum)
    return NOT_TRACKED


def fused_norm(norm: Any, x: Tensor, residual: Tensor | None, relu: bool) -> tuple[Tensor, Recipe | None]:
    """`relu(norm(x) + residual)` and its recipe, for a caller that has asked `can_fuse`."""
    if uses_running_statistics(norm):
        return normalise.kernel(x, *frozen_epilogue(norm, x.dtype, residual, relu)), None
    return batch_norm(x, running_of(norm), norm.weight, norm.bias, norm.eps, residual, relu)


class Synchronised:
    """Marks a norm that pools its statistics over its `process_group`."""


def synchronised_copy(kind: Callable[..., _Norm], norm: AnyBatchNorm, process_group: Any) -> _Norm:
    """A layer of that `kind`, which shares the settings, parameters and buffers of `norm`."""
    settings = norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats
    synced = kind(*settings, process_group=process_group).train(norm.training)
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(synced, name, getattr(norm, name))
    return synced


class _Moments(NamedTuple):
    rows: Tensor
    mean: Tensor
    squares: Tensor
    """The sum of squared deviations from the mean."""


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, group: Any) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Any], output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(grad, ctx.group), None


class _TransformableSum(_SumOverRanks):
    """A class of its own, since the compiler refuses a Function that has a `jvp`."""

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _sum_over_ranks(tangent, ctx.group)

    @staticmethod
    def vmap(info: Any, dims: tuple[int, None], values: Tensor, group: Any) -> tuple[Tensor, int]:
        return _sum_over_ranks(values.movedim(dims[0], 0), group), 0


def _sum_over_ranks(values: Tensor, group: Any) -> Tensor:
    return (_SumOverRanks if torch.compiler.is_compiling() else _TransformableSum).apply(values, group)


def _pooled(own: _Moments, group: Any) -> _Moments:
    """Merges every rank's moments. Each fills its own row of a table, so one sum gathers them all."""
    rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
    row = torch.stack(torch.broadcast_tensors(*own))[None]
    table = _sum_over_ranks(functional.pad(row, (0, 0, 0, 0, rank, ranks - 1 - rank)), group)
    rows, means, squares = table.unbind(1)
    rows = rows.detach()
    total = rows[:, 0].sum()
    mean = (rows * means).sum(0) / total.clamp(min=1)
    return _Moments(total, mean, (squares + rows * (means - mean).square()).sum(0))


def _spans_processes(norm: Any) -> bool:
    """Whether `norm`, ours or torch's, is about to pool its statistics with other ranks."""
    synchronised = isinstance(norm, Synchronised | nn.SyncBatchNorm)
    return (
        synchronised
        and norm.training
        and distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size(norm.process_group) > 1
    )


def check_channels(check: Checker, x: Tensor, channels: int, state: Tensor | None) -> None:
    """Checks that `x` suits a layer of that width, which holds the parameter or buffer `state`."""
    if x.shape[1] != channels:
        raise check.error(f"x must have {channels} channels, got {x.shape[1]}")
    if state is not None and state.device != x.device:
        raise check.error(f"x must be on the layer's device, {state.device}, got {x.device}")


def _is_too_long(x: Tensor) -> bool:
    """Whether torch's statistics of `x` would drift. It sums in float64 unless the channels are adjacent."""
    if torch.compiler.is_compiling() or not (x.is_cpu and x.dim() > 1 and x.dtype in FLOATS):
        return False
    return (x.dim() == 2 or x.stride(1) == 1) and x.numel() > _MAX_STOCK_ROWS * x.shape[1]


def _would_drift(norm: Any, x: Tensor) -> bool:
    return isinstance(norm, AnyBatchNorm) and not uses_running_statistics(norm) and _is_too_long(x)


def plain_norm(check: Checker, norm: AnyBatchNorm, x: Tensor, stock: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `norm` to `[N, C, ...]`, in any dtype, with any number of rows and any number of processes.

    It goes through torch's faster `stock` forward where that is known to work.
    """
    state = norm.weight if norm.weight is not None else norm.running_mean
    check_channels(check, x, norm.num_features, state)
    pooling = _spans_processes(norm)
    # cuDNN leaves bfloat16 of over two axes to torch's kernel, whose backward rounds each product to it.
    widen = x.is_cuda and x.dtype == torch.bfloat16 and x.dim() > 2
    dtype = torch.float32 if widen else x.dtype
    dtypes_suit = state is None or state.dtype in (dtype, acc_dtype(dtype))
    stock_works = dtypes_suit and not pooling and not torch.compiler.is_compiling() and x.numel() > x.shape[1]
    if stock_works and _would_drift(norm, x):
        with _SoundNorms():
            return stock(x)
    if stock_works:
        return call_norm(stock, x.float()).to(x.dtype) if widen else call_norm(stock, x)
    return _normalise(norm, x.to(acc_dtype(x.dtype)).movedim(1, -1), pooling).movedim(-1, 1).to(x.dtype)


def _normalise(norm: AnyBatchNorm, x: Tensor, pooling: bool) -> Tensor:
    """Channels last. It never branches on the row count, which tracing may not know."""
    mean, variance = x.new_zeros(()), x.new_ones(())
    if norm.running_mean is not None and norm.running_var is not None:
        mean, variance = norm.running_mean.to(x.dtype), norm.running_var.to(x.dtype)
    if norm.training or norm.running_mean is None:
        axes, rows = tuple(range(x.dim() - 1)), x.new_full((), math.prod(x.shape[:-1]))
        centre = x.sum(axes) / rows.clamp(min=1)
        x = x - centre  # the only large tensor that backward keeps
        batch = _Moments(rows, centre, x.square().sum(axes))
        if pooling:
            batch = _pooled(batch, norm.process_group)
        mean = torch.where(batch.rows > 1, batch.mean, mean) - centre
        variance = torch.where(batch.rows > 1, batch.squares / batch.rows.clamp(min=1), variance)
        _track(norm, _Moments(batch.rows, batch.mean.detach(), batch.squares.detach()))
    scale = torch.rsqrt(variance + norm.eps)
    if norm.weight is not None:
        scale = scale * norm.weight.to(x.dtype)
    shift = -mean * scale if norm.bias is None else norm.bias.to(x.dtype) - mean * scale
    return x * scale + shift


def _track(norm: AnyBatchNorm, batch: _Moments) -> None:
    batches, mean, variance = norm.num_batches_tracked, norm.running_mean, norm.running_var
    if not norm.track_running_stats or batches is None or mean is None or variance is None:
        return
    enough = batch.rows > 1
    batches.add_(enough)
    momentum = 1 / batches.clamp(min=1).to(batch.mean.dtype) if norm.momentum is None else norm.momentum
    for running, latest in ((mean, batch.mean), (variance, batch.squares / (batch.rows - 1).clamp(min=1))):
        running.copy_(torch.where(enough, running + momentum * (latest - running), running))


def _is_affected(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or is_transformed():  # either can hide a tangent
        return True
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def _long_batch_norm(
    x: Tensor, running: Running, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Channels last, and with sums that do not drift."""
    rows, wide = x.flatten(0, -2), acc_dtype(x.dtype)
    if is_eager() and all(
        t is None or t.dtype == wide for t in (running.mean, running.variance, weight, bias)
    ):
        return batch_norm(rows, running, weight, bias, eps, None, False)[0].view(x.shape)
    if running.mean is not None and running.variance is not None:
        variance, mean = torch.var_mean(rows.detach().to(wide), 0)
        for kept, latest in ((running.mean, mean), (running.variance, variance)):
            kept.copy_(kept + running.momentum * (latest - kept))
    return composed_norm(rows, weight, bias, eps).view(x.shape)


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if training and _is_too_long(x):
        running = Running(running_mean, running_var, None, momentum)
        return _long_batch_norm(x.movedim(1, -1), running, weight, bias, eps).movedim(-1, 1)
    # This call also checks the arguments, and updates the running statistics.
    stock = functional.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    if not training or not _is_affected(x, weight, bias):
        return stock
    return composed_norm(x.movedim(1, -1), weight, bias, eps, tuple(range(x.dim() - 1))).movedim(-1, 1)


def _layer_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    if not _is_affected(x, weight, bias):
        return functional.layer_norm(x, normalized_shape, weight, bias, eps)
    return composed_norm(x, weight, bias, eps, tuple(range(-len(normalized_shape), 0)))


class _SoundNorms(TorchFunctionMode):
    """Swaps the functions and not the layers, whose hooks and subclasses must still run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm:
            func = _batch_norm
        elif func is functional.layer_norm:
            func = _layer_norm
        return func(*args, **(kwargs or {}))


def _promise_rows(norm: Any, *arguments: Any) -> None:
    """torch's batch norm asks whether there are enough rows, which export cannot tell after a strided layer.

    The promise also serves any later norm on the same sites, and the program checks it as it runs.
    """
    norms = norm.modules() if isinstance(norm, nn.Module) else ()
    for part in norms:
        if isinstance(part, AnyBatchNorm):
            assume(arguments[0].shape[0] > (0 if uses_running_statistics(part) else 1))


def call_norm(norm: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`norm(*arguments)`, for a layer or function that is built on one of torch's norms.

    Under `torch.func` and in forward mode, torch's own formulas take the saved mean and variance for
    constants, so their second derivatives are silently wrong. There, composed norms stand in for them. Ours
    also stands in for a batch norm of many rows on the CPU, whose sums would drift.
    """
    if torch.compiler.is_exporting() and not torch.onnx.is_in_onnx_export():
        _promise_rows(norm, *arguments)
    if not (in_forward_mode() or is_transformed() or (arguments and _would_drift(norm, arguments[0]))):
        return norm(*arguments)
    with _SoundNorms():
        return norm(*arguments)
