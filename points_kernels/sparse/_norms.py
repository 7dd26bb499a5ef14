"""Normalisation layers. They compute in at least float32, and return the dtype that they were given."""

import torch
from torch import Tensor, nn

from .._core.checks import Checker
from .._core.dtypes import acc_dtype
from ..fusion.norm import apply_norm, call_norm, check_channels
from ._clouds import CloudSums
from ._tensor import SparseTensor, check_sparse


class BatchNorm(nn.Module):
    """`torch.nn.BatchNorm1d` over the rows, with its arguments, for features of any float dtype.

    The parameters live in the child `norm`. Fewer than two rows have no variance, so they are normalised by
    the running statistics, which they leave unchanged.

    Args:
        num_features: The number of channels.
        eps, momentum, affine, track_running_stats, device, dtype: These mean what they do in torch's layer.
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
        feats = check_sparse(Checker("BatchNorm"), "x", x).feats
        return x.with_feats(apply_norm(self.norm, feats)[0])


def _widened(check: Checker, x: SparseTensor, channels: int, state: Tensor | None) -> Tensor:
    check_channels(check, check_sparse(check, "x", x).feats, channels, state)
    return x.feats.to(acc_dtype(x.dtype))


def _affine(x: SparseTensor, normalised: Tensor, weight: Tensor | None, bias: Tensor | None) -> SparseTensor:
    scaled = normalised if weight is None else normalised * weight
    return x.with_feats((scaled if bias is None else scaled + bias).to(x.dtype))


def _standardise(feats: Tensor, sums: CloudSums, groups: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises each group of channels in each cloud. Also gives the `[B, C]` means and variances."""

    def average(values: Tensor) -> Tensor:
        grouped = sums.mean(values).unflatten(1, (groups, feats.shape[1] // groups))
        return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)

    mean = average(feats)
    centred = feats - sums.to_rows(mean, feats.dtype)
    variance = average(centred.square())
    return centred * sums.to_rows(torch.rsqrt(variance + eps), feats.dtype), mean, variance


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` over the voxels of each cloud."""

    def forward(self, x: SparseTensor, batch_size: int | None = None) -> SparseTensor:  # type: ignore[override]
        """Normalises each cloud by itself.

        Args:
            x: The input.
            batch_size: The number of clouds. Passing it saves a wait for the GPU.
        """
        check = Checker("GroupNorm")
        feats = _widened(check, x, self.num_channels, self.weight)
        normalised, _, _ = _standardise(feats, CloudSums(check, x, batch_size), self.num_groups, self.eps)
        return _affine(x, normalised, self.weight, self.bias)


class InstanceNorm(nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` over the voxels of each cloud.

    Running statistics, if tracked, average over the clouds that have two voxels or more.
    """

    def forward(self, x: SparseTensor, batch_size: int | None = None) -> SparseTensor:  # type: ignore[override]
        """Normalises each cloud by itself.

        Args:
            x: The input.
            batch_size: The number of clouds. Passing it saves a wait for the GPU.
        """
        check = Checker("InstanceNorm")
        mean, variance = self.running_mean, self.running_var
        feats = _widened(check, x, self.num_features, mean if self.weight is None else self.weight)
        if mean is not None and variance is not None and not self.training:
            return _affine(x, (feats - mean) * torch.rsqrt(variance + self.eps), self.weight, self.bias)
        sums = CloudSums(check, x, batch_size)
        normalised, means, variances = _standardise(feats, sums, self.num_features, self.eps)
        if mean is not None and variance is not None and self.momentum:
            rows = sums.rows
            shares = (rows > 1).to(rows.dtype) / (rows > 1).sum().clamp(min=1)
            for running, latest in ((mean, means), (variance, variances * rows / (rows - 1).clamp(min=1))):
                running.add_(self.momentum * (shares * (latest.detach() - running)).sum(0))
        return _affine(x, normalised, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` over the channels of each row."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        check = Checker("LayerNorm")
        if len(self.normalized_shape) != 1:
            raise check.error(f"normalized_shape must be one channel count, got {self.normalized_shape}")
        feats = _widened(check, x, self.normalized_shape[0], self.weight)
        weight, bias = (None if p is None else p.to(feats.dtype) for p in (self.weight, self.bias))
        normalised = call_norm(nn.functional.layer_norm, feats, self.normalized_shape, weight, bias, self.eps)
        return x.with_feats(normalised.to(x.dtype))
