"""Farthest point sampling."""

import math
from typing import Literal

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import INDICES, POSITIONS, widen_positions
from .._core.library import define, dynamic_size
from .batch import check_batch + 1)


def count_clouds(check: Checker, batch: Tensor, batch_size: int | None) -> int:
    """Validates an ascending batch vector. Without `batch_size`, the count is its last id plus one."""
    if batch_size is not None:
        batch_size = check.integer("batch_size", batch_size, 0)
    offsets = batch_offsets(batch, batch_size, check.op)
    return offsets.shape[0] - 1 if batch_size is None else batch_size


@define(
    "furthest_point_sample(Tensor xyz, Tensor? offsets, Tensor start, SymInt npoint, float? ratio) -> Tensor"
)
def _sample(xyz: Tensor, offsets: Tensor | None, start: Tensor, npoint: int, ratio: float | None) -> Tensor:
    if offsets is None:
        return start.new_empty(xyz.shape[0], npoint)
    return start.new_empty(start.shape[0] * npoint if ratio is None else dynamic_size())


def _picks_at_ratio(ratio: float, rows: int) -> int:
    """As `picks_at_ratio` in include/args/sampling.h, which says why."""
    return math.ceil(ratio * rows * (1 - 2**-50))


def _first_picks(check: Checker, start: object, sizes: Tensor, generator: torch.Generator | None) -> Tensor:
    if isinstance(start, str):
        check.choice("start", start, ("random",))
        draws = torch.rand(sizes.shape, dtype=torch.float64, device="cpu", generator=generator)
        return (draws.to(sizes.device, non_blocking=True) * sizes).long()
    if isinstance(start, Tensor):
        start = start.to(
            sizes.device, non_blocking=start.is_cpu
        )  # only a copy to the host must be waited for
        return check.tensor("start", start, INDICES, sizes.shape, ()).long().expand_as(sizes)
    return torch.full_like(sizes, check.integer("start", start, 0))


def furthest_point_sample(
    xyz: Tensor,
    npoint: int | None = None,
    *,
    ratio: float | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    start: int | Tensor | Literal["random"] = 0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Picks points one by one, each as far as possible from those before it.

    No index repeats, and ties go to the lowest. -1 fills an empty cloud's slots, and those left when a
    cloud's finite points run out.

    Args:
        xyz: Dense `[B, N, 3]` or packed `[N, 3]` positions.
        npoint: Picks per cloud; no more than any non-empty cloud has.
        ratio: Instead of `npoint`, takes `ceil(ratio * n)` of a cloud's `n` points.
        batch: Ascending cloud ids `[N]` of packed points.
        batch_size: The number of packed clouds; by default the last id plus one.
        start: The first pick, counted within its cloud: an int, one per cloud, or `"random"`.
        generator: The CPU generator for `start="random"`.

    Returns:
        int64 indices. Dense: `[B, npoint]`, within each cloud. Packed: rows of `xyz`, cloud after cloud.

    Example:
        >>> line = torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0], [9, 0, 0]])
        >>> furthest_point_sample(line, 3)
        tensor([0, 3, 2])
    """
    check = Checker("furthest_point_sample")
    [xyz] = widen_positions(check.tensor("xyz", xyz, POSITIONS, ("B", "N", 3), ("N", 3)))
    packed = check_batch(check, "batch", batch, xyz, batch_size)
    dense, rows = xyz.dim() == 3, xyz.shape[-2]
    if (npoint is None) == (ratio is None):
        raise check.error(f"give either npoint or ratio, got npoint={npoint} and ratio={ratio}")
    if ratio is None:
        npoint = check.integer("npoint", npoint, 0)
    else:
        ratio = check.real("ratio", ratio)
        if not 0 < ratio <= 1:
            raise check.error(f"ratio must be above 0 and at most 1, got {ratio}")
    if batch_size is not None:
        batch_size = check.integer("batch_size", batch_size, 0)
        if dense and batch_size != xyz.shape[0]:
            raise check.error(f"batch_size must match the {xyz.shape[0]} dense clouds, got {batch_size}")
        if not dense and packed is None:
            packed = check_batch(check, "batch", xyz.new_zeros(rows, dtype=torch.int64), xyz, batch_size)

    if packed is not None:
        first = _first_picks(check, start, packed.counts(), generator)
        return _sample(xyz, packed.offsets(), first, 0 if npoint is None else npoint, ratio)
    clouds = xyz if dense else xyz[None]
    first = _first_picks(check, start, xyz.new_full(clouds.shape[:1], rows, dtype=torch.int64), generator)
    if ratio is not None:
        npoint = _picks_at_ratio(ratio, check.constant("the number of picks", rows))
    picks = _sample(clouds, None, first, npoint, None)
    return picks if dense else picks[0]
