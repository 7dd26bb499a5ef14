"""Farthest point sampling as other libraries do it: once distinct points run out, one row repeats.

The native op instead goes on to points that coincide with earlier picks, so such picks are found and
replaced. A pick's distance from the earlier ones never grows, so if a cloud's last pick is at a new position,
then all its picks are. That is quick to test, and usually spares the search.
"""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import widen_positions
from ...ops.batch import Batch, offsets_from_counts
from ...ops.sampling import furthest_point_sample
from ...ops.search import knn
from .shortcuts import can_look_at


def _surely_all_new(points: Tensor, picks: Tensor, taken: Tensor | None = None) -> bool:
    """For dense picks, or packed ones and each cloud's count. It uses NumPy, whose small calls cost less."""
    if not can_look_at(picks) or type(points.detach()) is not Tensor:  # a subclass may have no array
        return False
    positions, rows = points.numpy(force=True), picks.numpy()
    if rows.min() < 0:
        return False
    if taken is None:
        picked = np.stack([cloud.take(own, 0) for cloud, own in zip(positions, rows, strict=True)])
        last, clouds = picked[:, -1:], len(rows)
    else:
        picked, counts = positions.take(rows, 0), taken.numpy()
        last, clouds = picked[counts.cumsum() - 1].repeat(counts, 0), int(np.count_nonzero(counts))
    with np.errstate(all="ignore"):
        gaps = picked - last
        return bool(np.count_nonzero(np.einsum("...i,...i", gaps, gaps) == 0) == clouds)


def _lie_on_earlier_ones(picked: Tensor, ids: Tensor | None = None) -> Tensor:
    first_at_that_place = knn(picked, picked, 1, batch_x=ids, batch_y=ids).idx[..., 0]
    return first_at_that_place != torch.arange(picked.shape[-2], device=picked.device)


def sample_dense(check: Checker, points: Tensor, npoint: int, start: Tensor | int = 0) -> Tensor:
    """`[B, npoint]` picks, with -1 where the caller's repeated row belongs."""
    [points] = widen_positions(points)
    clouds, rows, dims = points.shape
    if rows == 0 < npoint * clouds:
        raise check.error(f"cannot take {npoint} picks from clouds with no points")
    picks = furthest_point_sample(points, min(npoint, rows), start=start)
    if not _surely_all_new(points, picks):
        picked = points.gather(1, picks.clamp(min=0)[..., None].expand(-1, -1, dims))
        picks = picks.masked_fill(_lie_on_earlier_ones(picked), -1)
    if not torch.compiler.is_exporting() and npoint <= rows:  # a graph must serve smaller clouds too
        return picks
    return torch.nn.functional.pad(picks, (0, npoint - picks.shape[1]), value=-1)


def sample_packed(
    check: Checker, points: Tensor, clouds: Batch, counts: Tensor, start: Literal[0, "random"] = 0
) -> Tensor:
    """`counts[b]` rows of each cloud in turn. A cloud's first row repeats, and an empty cloud gives -1."""
    [points] = widen_positions(points)
    sizes = clouds.counts()
    taken = torch.minimum(counts, sizes)
    picks = furthest_point_sample(points, taken, batch=clouds, start=start)  # type: ignore[arg-type]
    if _surely_all_new(points, picks, taken) and torch.equal(taken, counts):
        return picks
    picked = points.index_select(0, picks.clamp(min=0))
    ids = torch.repeat_interleave(taken, output_size=picks.shape[0])
    first_rows = clouds.offsets()[:-1].masked_fill(sizes == 0, -1)
    picks = torch.where((picks < 0) | _lie_on_earlier_ones(picked, ids), first_rows[ids], picks)
    repeats_before = offsets_from_counts(check, "the numbers of picks", counts - taken)
    slots = torch.arange(picks.shape[0], device=picks.device) + repeats_before[ids]
    return first_rows.repeat_interleave(counts).index_copy_(0, slots, picks)
