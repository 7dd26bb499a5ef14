"""Runs a `torch.nn.BatchNorm1d` over `[N, C]` rows in our kernels, with the residual and ReLU after it."""

from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import FLOATS, acc_dtype
from .._core.torch_internals import is_eager
from .norm import NOT_TRACKED, Epilogue, Recipe, Running, batch_norm, normalise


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


def fused_norm(
    norm: Any, x: Tensor, residual: Tensor | None = None, relu: bool = False
) -> tuple[Tensor, Recipe | None]:
    """`relu(norm(x) + residual)`, and how to make that again where that is cheap. Ask `can_fuse` first."""
    if uses_running_statistics(norm):
        return normalise.kernel(x, *frozen_epilogue(norm, x.dtype, residual, relu)), None
    return batch_norm(x, running_of(norm), norm.weight, norm.bias, norm.eps, residual, relu)
