"""PAConv's weighted sum over its bank of `M` kernels."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, acc_dtype
from ...ops.interpolate import interpolate, neighbour_dot, spread

__all__ = ["assign_score_withk_backward", "assign_score_withk_forward"]


def _banks(
    check: Checker, points: Tensor, centers: Tensor, scores: Tensor, knn_idx: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each slot, `[B * N1 * K, M]`: its point's flattened rows, its centre's, and their weights.

    A centre is its own first neighbour. A slot whose index is out of range gets -1, and so zeros.
    """
    clouds, rows, kernels, _ = check.tensor("points", points, FLOATS, ("B", "N0", "M", "O")).shape
    check.tensor("centers", centers, FLOATS, points.shape)
    idx = check.indices("knn_idx", knn_idx, (clouds, "N1", "K"))[..., None]
    check.tensor("scores", scores, FLOATS, (*knn_idx.shape, kernels))
    valid = (idx >= 0) & (idx < rows)
    first_rows = rows * torch.arange(clouds, device=idx.device).view(-1, 1, 1, 1)
    flat = (first_rows + idx) * kernels + torch.arange(kernels, device=idx.device)
    of_points = torch.where(valid, flat, -1)
    of_centers = torch.where(valid, of_points[:, :, :1], -1)
    return of_points.flatten(0, 2), of_centers.flatten(0, 2), scores.flatten(0, 2).to(acc_dtype(points.dtype))


@torch.no_grad()
def assign_score_withk_forward(
    points: Tensor, centers: Tensor, scores: Tensor, knn_idx: Tensor, output: Tensor, **sizes: int
) -> None:
    """`[B, O, N1, K]`: each neighbour's features less its centre's, summed over the bank by their scores.

    `sizes` repeat the shapes. Among them is `aggregate`, which the original ignores too.
    """
    check = Checker("assign_score_withk_forward")
    of_points, of_centers, weights = _banks(check, points, centers, scores, knn_idx)
    slots = check.tensor(
        "output", output, FLOATS, (len(points), points.shape[3], *knn_idx.shape[1:])
    ).movedim(1, 3)
    points, centers = points.flatten(0, 2), centers.flatten(0, 2).to(points.dtype)
    sums = interpolate(points, of_points, weights) - interpolate(centers, of_centers, weights)
    slots.copy_(sums.view(slots.shape))


@torch.no_grad()
def assign_score_withk_backward(
    grad_out: Tensor,
    points: Tensor,
    centers: Tensor,
    scores: Tensor,
    knn_idx: Tensor,
    grad_points: Tensor,
    grad_centers: Tensor,
    grad_scores: Tensor,
    **sizes: int,
) -> None:
    """Adds to the three gradients."""
    check = Checker("assign_score_withk_backward")
    of_points, of_centers, weights = _banks(check, points, centers, scores, knn_idx)
    check.tensor("grad_out", grad_out, FLOATS, (len(points), points.shape[3], *knn_idx.shape[1:]))
    check.tensor("grad_points", grad_points, FLOATS, points.shape)
    check.tensor("grad_centers", grad_centers, FLOATS, points.shape)
    check.tensor("grad_scores", grad_scores, FLOATS, scores.shape)
    grad = grad_out.movedim(1, 3).flatten(0, 2).to(points.dtype)
    for features, idx, out, sign in (
        (points, of_points, grad_points, 1),
        (centers, of_centers, grad_centers, -1),
    ):
        rows = features.flatten(0, 2).to(points.dtype)
        out.add_(spread(grad, idx, weights, len(rows)).view(out.shape), alpha=sign)
        grad_scores.add_(neighbour_dot(rows, idx, grad).view(scores.shape), alpha=sign)
