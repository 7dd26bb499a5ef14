"""Runs a shared MLP in our CPU kernels, which take a tile of rows at a time and skip a ball's spare slots."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.library import extension
from .._core.torch_internals import CPU_HAS_AMX
from ..ops.mlp import MlpArguments, mlp, mlp_grad, train_mlp
from ..ops.norm import Epilogue, Running
from .mlp_parts import (
    Balls,
    Settings,
    by_layer,
    cast,
    needs_plain_gradients,
    plain_gradients,
    project,
    unproject,
)
from .norm import running_of

_ISA = extension.build_info()["cpu_isa"]
_MAX_SLOTS = 2**10  # a ball is one thread's work, so whole clouds would leave threads idle


def _largest_weight(dtype: torch.dtype, has_balls: bool) -> int:
    """The most numbers in a layer's weight at which our product beats torch's."""
    if _ISA == "baseline" or (CPU_HAS_AMX and dtype.itemsize == 2):
        return 2**10  # torch's arithmetic is the wider, so we gain only while memory is the bound
    if _ISA == "avx512" and dtype == torch.bfloat16 and not has_balls:
        return 2**14  # torch has dot products too, and there are no spare slots to skip
    return 2**18  # which fits the L2 cache


def is_faster(weights: Sequence[Tensor], dtype: torch.dtype, x: Any, balls: Balls | None) -> bool:
    if not weights[0].is_cpu or (balls is not None and balls.idx.shape[1] > _MAX_SLOTS):
        return False
    rows, largest = len(x) if balls is None else balls.idx.numel(), _largest_weight(dtype, balls is not None)
    # With fewer rows than channels, packing the weights would take longer than multiplying by them.
    return all(0 < weight.numel() <= largest and len(weight) <= rows for weight in weights)


def _arguments(
    weights: Sequence[Tensor], norms: Sequence[Epilogue], rows: Tensor | None, balls: Balls | None
) -> MlpArguments:
    """With balls, `rows` are the projected features."""
    terms = [term for norm in norms for term in (norm.mean, norm.variance, norm.weight, norm.bias)]
    eps = [norm.eps for norm in norms]
    if balls is None:
        return MlpArguments(rows, None, None, None, 1.0, weights, terms, eps)
    return MlpArguments(rows, *balls, [weights[0][:, :3], *weights[1:]], terms, eps)


def evaluate(weights: list[Tensor], epilogues: list[Epilogue], x: Any, balls: Balls | None) -> Tensor:
    rows = x if balls is None else project(x, weights[0])
    return mlp.kernel(*_arguments(weights, epilogues, rows, balls))


def _track(running: Running, mean: Tensor, variance: Tensor, rows: int) -> None:
    """Through `.data`, as torch's norm does in effect: an earlier call may have saved these for backward."""
    if running.mean is not None and running.variance is not None:
        kept, momentum = 1 - running.momentum, running.momentum
        running.mean.data.mul_(kept).add_(mean, alpha=momentum)
        running.variance.data.mul_(kept).add_(variance, alpha=momentum * rows / (rows - 1))
    if running.batches is not None:
        running.batches.add_(1)


class Training(torch.autograd.Function):
    """Takes `Settings` and the input; then all the weights, all the norms' weights, and all their biases."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, x: Any, *parameters: Any) -> Tensor:
        norms, dtype, balls = settings
        weights = cast(parameters[: len(norms)], dtype)
        rows = x if balls is None else project(x, weights[0])
        epilogues = [Epilogue(None, None, norm.weight, norm.bias, norm.eps) for norm in norms]
        out, statistics, kept, winners = train_mlp.kernel(*_arguments(weights, epilogues, rows, balls))
        by_norm = statistics.split([len(weight) for weight in weights], dim=1)
        for norm, (mean, variance) in zip(norms, by_norm, strict=True):
            _track(running_of(norm), mean, variance, len(x) if balls is None else balls.idx.numel())
        ctx.save_for_backward(
            x, rows, statistics, kept, winners, *settings.note_in(ctx), *parameters, *weights
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, rows, statistics, kept, winners, xyz, centres, idx, *rest = ctx.saved_tensors
        parameters, scales, shifts, weights = by_layer(rest, len(ctx.eps))
        balls = None if idx is None else Balls(xyz, centres, idx, ctx.unit)
        if needs_plain_gradients(grad):
            return None, *plain_gradients(ctx, grad, balls, [x, *parameters, *scales, *shifts])

        widths = [len(weight) for weight in weights]
        means, variances = (each.split(widths) for each in statistics)
        epilogues = [
            Epilogue(*terms) for terms in zip(means, variances, scales, shifts, ctx.eps, strict=True)
        ]
        arguments = _arguments(weights, epilogues, rows, balls)
        wants_rows = ctx.needs_input_grad[1] if balls is None else x is not None
        grad_x, points, joined, norm_grads = mlp_grad.kernel(grad, kept, winners, wants_rows, *arguments)
        parts = joined.split([weight.numel() for weight in arguments.weights])
        weight_grads = [
            part.view(-1, width).T.contiguous() for part, width in zip(parts, widths, strict=True)
        ]
        if balls is not None and x is not None:
            first = torch.empty_like(weights[0])
            grad_x = unproject(grad_x, points, x, weights[0], first, ctx.needs_input_grad[1])
            first[:, :3] = weight_grads[0]
            weight_grads[0] = first
        grads = [grad_x, *weight_grads, *norm_grads[0].split(widths), *norm_grads[1].split(widths)]
        return None, *(
            grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad[1:], strict=True)
        )
