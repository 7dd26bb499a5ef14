"""torch's batch and layer norms, with right second derivatives under `torch.func` and in forward mode.

There, torch's own formulas take the saved mean and variance for constants, and nothing says so.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._core.torch_internals import in_forward_mode, is_transformed
from .norm import composed_norm


def _is_affected(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or is_transformed():  # either can hide a tangent
        return True
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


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


class _ComposedNorms(TorchFunctionMode):
    """Swaps the functions and not the layers, whose hooks and subclasses must still run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm:
            func = _batch_norm
        elif func is functional.layer_norm:
            func = _layer_norm
        return func(*args, **(kwargs or {}))


def call_norm(norm: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`norm(*arguments)`, for a layer or function that is built on one of torch's norms."""
    if not (in_forward_mode() or is_transformed()):
        return norm(*arguments)
    with _ComposedNorms():
        return norm(*arguments)
