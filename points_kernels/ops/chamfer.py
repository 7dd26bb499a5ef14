"""The chamfer distance: a nearest-neighbour search, then differentiable distances to what it found."""

import math

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import POSITIONS, distance_dtype
from .._core.torch_internals import is_eager
from .batch import count_clouds, packed_rows
from .distances import neighbour_dist2
from .scatter import scatter
from .search import SearchInput, nearest


def nearest_dist2(check: Checker, clouds: SearchInput, ignore_zeros: bool = False) -> Tensor:
    """Differentiable `[..., M]` squared distances from each point of `y` to the nearest of `x`.

    A point that is ignored, or has no neighbour, gives 0. A non-finite one gives NaN.
    """
    dtype = distance_dtype(clouds.x, clouds.y)
    x, y = clouds.x.to(dtype), clouds.y.to(dtype)
    seen_x, seen_y = x.detach(), y.detach()
    if ignore_zeros:  # searches pass over NaN
        seen_x, seen_y = (p.masked_fill((p == 0).all(-1, keepdim=True), math.nan) for p in (seen_x, seen_y))
    idx = nearest(check, SearchInput(seen_x, seen_y, clouds.batch_x, clouds.batch_y), 1).idx
    rows = packed_rows(idx, x, check.op)
    return neighbour_dist2(x.flatten(0, -2), y.flatten(0, -2), rows).view(y.shape[:-1])


def _mean(values: Tensor) -> Tensor:
    """Over the last axis, and 0 if that is empty. Tracing must not branch on its length."""
    if is_eager() and values.shape[-1] > 0:
        return values.mean(-1)
    return values.sum(-1) / values.new_full((), values.shape[-1]).clamp(min=1)


def _mean_per_cloud(check: Checker, clouds: SearchInput, ignore_zeros: bool, count: int) -> Tensor:
    dist2 = nearest_dist2(check, clouds, ignore_zeros)
    if clouds.batch_y is None and not ignore_zeros:
        return _mean(dist2).view(-1)
    counted = (clouds.y != 0).any(-1) if ignore_zeros else torch.ones_like(dist2, dtype=torch.bool)
    if clouds.batch_y is None:
        return (dist2.sum(-1) / counted.sum(-1).clamp(min=1)).view(-1)
    # A running float32 sum would drift over a large cloud.
    means = scatter(dist2[:, None].double(), torch.where(counted, clouds.batch_y, -1), count)
    return means[:, 0].to(dist2.dtype)


def _last_id(check: Checker, name: str, batch: Tensor) -> Tensor:
    ascends = batch.diff(prepend=batch.new_zeros(1)) >= 0
    check.contents(ascends, f"{name} must ascend from 0 or more", lambda: int(batch[~ascends][0]))
    return batch[-1:]


def chamfer_dist(
    xyz1: Tensor,
    xyz2: Tensor,
    ignore_zeros: bool = False,
    *,
    batch1: Tensor | None = None,
    batch2: Tensor | None = None,
    batch_size: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Measures how far apart two clouds are, as a loss with gradients for both.

    It is the mean squared distance from each point of one cloud to the nearest point of the other, plus the
    same in the other direction. A pair with an empty side scores 0, and one with a non-finite point NaN.

    Args:
        xyz1: Dense `[B, N, 3]` or packed `[N, 3]` positions.
        xyz2: The positions to compare them with, `[B, M, 3]` or `[M, 3]`.
        ignore_zeros: Takes points at exactly (0, 0, 0) for padding, and leaves them out.
        batch1, batch2: The ascending cloud ids of packed points. Give both or neither.
        batch_size: The number of packed clouds, which is by default the largest id plus one.
        reduction: `"mean"` or `"sum"` over the clouds, or `"none"`.

    Returns:
        A scalar, or `[B]` for `"none"`: float64 if either input is float64 or integer, otherwise float32.

    Example:
        >>> chamfer_dist(torch.tensor([[0.0, 0, 0], [3, 0, 0]]), torch.tensor([[1.0, 0, 0]]))
        tensor(3.5000)
    """
    check = Checker("chamfer_dist")
    check.tensor("xyz1", xyz1, POSITIONS, ("B", "N", 3), ("N", 3))
    check.tensor("xyz2", xyz2, POSITIONS, (*xyz1.shape[:-2], "M", 3))
    batch1, batch2 = check.batch("batch1", batch1, xyz1), check.batch("batch2", batch2, xyz2)
    check.choice("reduction", reduction, ("mean", "sum", "none"))
    if batch1 is not None and batch2 is not None:
        last_ids = torch.cat([_last_id(check, "batch1", batch1), _last_id(check, "batch2", batch2)])
        count = count_clouds(check, last_ids.sort().values, batch_size)
    elif batch1 is not None or batch2 is not None:
        raise check.error("give both batch1 and batch2 or neither, got one")
    else:
        count = xyz1.shape[0] if xyz1.dim() == 3 else 1
        if batch_size is not None and batch_size != count:
            raise check.error(f"batch_size must match the {count} clouds given, got {batch_size}")

    losses = _mean_per_cloud(check, SearchInput(xyz2, xyz1, batch2, batch1), ignore_zeros, count)
    losses = losses + _mean_per_cloud(check, SearchInput(xyz1, xyz2, batch1, batch2), ignore_zeros, count)
    if reduction == "none":
        return losses
    return _mean(losses) if reduction == "mean" else losses.sum()
