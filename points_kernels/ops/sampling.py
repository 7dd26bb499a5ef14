"""Farthest point sampling."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import INDICES, POSITIONS, widen_positions
from .._core.library import define, dynamic_size
from .batch import Batch, check_batch, offsets_from_counts
from .search import at_least_3d


@define(
    "furthest_point_sample(Tensor xyz, Tensor? offsets, Tensor start, SymInt npoint, float? ratio,"
    " Tensor? pick_offsets=None) -> Tensor"
)
def _sample(
    xyz: Tensor,
    offsets: Tensor | None,
    start: Tensor,
    npoint: int,
    ratio: float | None,
    pick_offsets: Tensor | None = None,
) -> Tensor:
    """Packed clouds have `offsets`. For those, `ratio` or `pick_offsets` may take the place of `npoint`."""
    if offsets is None:
        return start.new_empty(xyz.shape[0], npoint)
    if ratio is None and pick_offsets is None:
        return start.new_empty(start.shape[0] * npoint)
    return start.new_empty(dynamic_size())


def _picks_at_ratio(ratio: float, rows: int) -> int:
    """As `picks_at_ratio` in include/args/sampling.h, which says why."""
    return math.ceil(ratio * rows * (1 - 2**-50))


def _on_device_of(like: Tensor, values: Tensor) -> Tensor:
    return values.to(like.device, non_blocking=values.is_cpu)  # only a copy to the host must be waited for


def _pick_offsets(check: Checker, counts: Tensor, xyz: Tensor, batch_size: int | None) -> Tensor:
    if xyz.dim() == 3:
        raise check.error(f"npoint may be one count per cloud only for packed xyz, got {list(xyz.shape)}")
    clouds = "B" if batch_size is None else batch_size
    return offsets_from_counts(check, "npoint", _on_device_of(xyz, counts), clouds)


def _first_picks(
    check: Checker, start: object, xyz: Tensor, packed: Batch | None, generator: torch.Generator | None
) -> Tensor:
    """One for each cloud of dense `xyz`, or of `packed`."""
    clouds = (xyz.shape[0] if packed is None else packed.size(),)
    if isinstance(start, str):
        check.choice("start", start, ("random",))
        # With `generator=None` spelt out, torch picks an overload that takes no symbolic size.
        seeded: dict[str, Any] = {} if generator is None else {"generator": generator}
        draws = torch.rand(clouds, dtype=torch.float64, device="cpu", **seeded)
        sizes = xyz.shape[1] if packed is None else packed.counts()
        return (_on_device_of(xyz, draws) * sizes).long()
    if isinstance(start, Tensor):
        return check.tensor("start", _on_device_of(xyz, start), INDICES, clouds, ()).long().expand(clouds)
    return xyz.new_full(clouds, check.integer("start", start, 0), dtype=torch.int64)


def furthest_point_sample(
    xyz: Tensor,
    npoint: int | Tensor | None = None,
    *,
    ratio: float | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    start: int | Tensor | Literal["random"] = 0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Picks points one by one, each as far as possible from those before it.

    No index is picked twice, and a tie goes to the lowest index. Picks that cannot be made, because a cloud
    is empty or its finite points have run out, are -1.

    Args:
        xyz: Dense `[B, N, D]` or packed `[N, D]` positions, in any dimension.
        npoint: The number of picks from each cloud. Every cloud that is not empty must have that many
            points. For packed points it may instead be a tensor `[B]` with a count, or zero, for each cloud.
        ratio: Instead of `npoint`, takes `ceil(ratio * n)` of a cloud's `n` points.
        batch: The ascending cloud ids `[N]` of packed points.
        batch_size: The number of packed clouds, which is by default the last id plus one.
        start: The first pick, counted within its cloud: an int, a tensor `[B]`, or `"random"`.
        generator: The CPU generator for `start="random"`.

    Returns:
        int64 indices. For dense input they are `[B, npoint]`, and count within each cloud. For packed input
        they are one vector of rows of `xyz`, cloud after cloud.

    Example:
        >>> line = torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0], [9, 0, 0]])
        >>> furthest_point_sample(line, 3)
        tensor([0, 3, 2])
    """
    check = Checker("furthest_point_sample")
    check.tensor("xyz", xyz, POSITIONS, ("B", "N", "D"), ("N", "D"))
    if xyz.shape[-1] == 0:
        raise check.error(f"xyz must have at least one coordinate, got shape {list(xyz.shape)}")
    xyz = at_least_3d(*widen_positions(xyz))
    dense, rows = xyz.dim() == 3, xyz.shape[-2]
    if batch_size is not None:
        batch_size = check.integer("batch_size", batch_size, 0)
        if dense and batch_size != xyz.shape[0]:
            raise check.error(f"batch_size must match the {xyz.shape[0]} dense clouds, got {batch_size}")

    if (npoint is None) == (ratio is None):
        raise check.error(f"give either npoint or ratio, got npoint={npoint} and ratio={ratio}")
    picks_each, pick_offsets = 0, None
    if ratio is not None:
        ratio = check.real("ratio", ratio)
        if not 0 < ratio <= 1:
            raise check.error(f"ratio must be above 0 and at most 1, got {ratio}")
    elif isinstance(npoint, Tensor) and npoint.dim() > 0:
        pick_offsets = _pick_offsets(check, npoint, xyz, batch_size)
        batch_size = npoint.shape[0]
    else:
        picks_each = check.integer("npoint", npoint, 0)

    if not dense and batch is None and batch_size is not None:
        batch = xyz.new_zeros(rows, dtype=torch.int64)
    packed = check_batch(check, "batch", batch, xyz, batch_size)
    if packed is not None:
        first = _first_picks(check, start, xyz, packed, generator)
        return _sample(xyz, packed.offsets(), first, picks_each, ratio, pick_offsets)

    clouds = xyz if dense else xyz[None]
    first = _first_picks(check, start, clouds, None, generator)
    if ratio is not None:
        picks_each = _picks_at_ratio(ratio, check.constant("the number of picks", rows))
    picks = _sample(clouds, None, first, picks_each, None)
    return picks if dense else picks[0]
