"""The sigmoid focal loss, which mmdet's heads call for tensors on a GPU."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, acc_dtype

__all__ = ["sigmoid_focal_loss_backward", "sigmoid_focal_loss_forward"]

_LEAST = torch.finfo(torch.float32).tiny  # the original's floor under a probability, before its logarithm


def _terms(
    op: str, input: Tensor, target: Tensor, weight: Tensor, out: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each logit: whether its class is the target, the chances of each answer, and its weight."""
    check = Checker(op)
    rows, classes = check.tensor("input", input, FLOATS, ("N", "C")).shape
    target = check.indices("target", target, (rows,))[:, None]
    check.tensor("weight", weight, FLOATS, (classes,), (0,))
    check.tensor("out", out, FLOATS, input.shape)
    positive = target == torch.arange(classes, device=input.device)
    p = input.to(acc_dtype(input.dtype)).sigmoid()
    right, wrong = torch.where(positive, p, 1 - p), torch.where(positive, 1 - p, p)
    scale = torch.full_like(p, 1 - alpha).masked_fill_(positive, alpha)
    if len(weight):
        valid = (target >= 0) & (target < classes)
        check.contents(valid, "with a weight, each target must be a class", lambda: int(target[~valid][0]))
        scale *= weight[target]
    return positive, right, wrong, scale


@torch.no_grad()
def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """A target that is not one of the classes stands for the background. An empty `weight` means none."""
    _, right, wrong, scale = _terms("sigmoid_focal_loss_forward", input, target, weight, output, alpha)
    output.copy_(-scale * wrong**gamma * right.clamp(min=_LEAST).log())


@torch.no_grad()
def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Each loss's derivative in its own logit."""
    positive, right, wrong, scale = _terms(
        "sigmoid_focal_loss_backward", input, target, weight, grad_input, alpha
    )
    slope = scale * wrong**gamma * (wrong - gamma * right * right.clamp(min=_LEAST).log())
    grad_input.copy_(torch.where(positive, -slope, slope))
