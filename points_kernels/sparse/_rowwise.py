"""Layers that change features and leave the sites alone."""

import torch
from torch import Tensor, distributed, nn

from ..ops._checks import Checker, sum_dtype
from ._tensor import SparseTensor, check_sparse


class ReLU(nn.Module):
    """`torch.nn.ReLU`. `inplace` overwrites the input's features, as it does there."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, x: SparseTensor) -> SparseTensor:
        return check_sparse(Checker("ReLU"), "x", x).with_feats(nn.functional.relu(x.feats, self.inplace))


class BatchNorm(nn.Module):
    """`torch.nn.BatchNorm1d` over the rows, with its arguments, for features of any float dtype.

    The parameters live in the child `norm`. Fewer than two rows have no variance, so they are normalised by
    the running statistics, which they leave unchanged.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_features = Checker("BatchNorm").integer("num_features", num_features, 1)
        self.norm = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats, device, dtype)

    def forward(self, x: SparseTensor) -> SparseTensor:
        check = Checker("BatchNorm")
        feats, norm = check_sparse(check, "x", x).feats, self.norm
        if feats.shape[1] != norm.num_features:
            raise check.error(f"x must have {norm.num_features} channels, got {feats.shape[1]}")
        state = norm.weight if norm.weight is not None else norm.running_mean
        if state is not None and state.device != feats.device:
            raise check.error(f"x must be on the layer's device, {state.device}, got {feats.device}")
        # torch's kernel is the fast way, where it is known to apply.
        dtypes_suit = state is None or state.dtype in (feats.dtype, sum_dtype(feats.dtype))
        if _spans_processes(norm) or (
            dtypes_suit and not torch.compiler.is_compiling() and feats.shape[0] > 1
        ):
            return x.with_feats(norm(feats))
        return x.with_feats(_normalise_any_rows(norm, feats.to(sum_dtype(feats.dtype))).to(feats.dtype))


def _spans_processes(norm: nn.Module) -> bool:
    if isinstance(norm, nn.BatchNorm1d) or not norm.training:
        return False
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _normalise_any_rows(norm: nn.BatchNorm1d, feats: Tensor) -> Tensor:
    """Chooses the statistics without a branch on the row count, which tracing may not know."""
    mean, variance = feats.new_zeros(()), feats.new_ones(())
    if norm.running_mean is not None and norm.running_var is not None:
        mean, variance = norm.running_mean.to(feats.dtype), norm.running_var.to(feats.dtype)
    if norm.training or norm.running_mean is None:
        rows = feats.new_full((), feats.shape[0])
        enough = rows > 1
        batch_mean = feats.sum(0) / rows.clamp(min=1)
        squares = (feats - batch_mean).square().sum(0)
        mean = torch.where(enough, batch_mean, mean)
        variance = torch.where(enough, squares / rows.clamp(min=1), variance)
        _track(norm, enough, batch_mean.detach(), squares.detach() / (rows - 1).clamp(min=1))
    normalised = (feats - mean) * torch.rsqrt(variance + norm.eps)
    return normalised * norm.weight + norm.bias if norm.affine else normalised


def _track(norm: nn.BatchNorm1d, enough: Tensor, mean: Tensor, variance: Tensor) -> None:
    batches = norm.num_batches_tracked
    if (
        not norm.track_running_stats
        or batches is None
        or norm.running_mean is None
        or norm.running_var is None
    ):
        return
    batches.add_(enough)
    momentum = 1 / batches.clamp(min=1) if norm.momentum is None else norm.momentum
    for running, latest in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.copy_(torch.where(enough, running + momentum * (latest - running), running))
