"""Grouping and interpolation of `[N, C]` features."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops.gather import gather
from ...ops.interpolate import three_interpolate
from ._offsets import as_indices
from ._search import Clouds, ball_query, knn_query

_DISTANCE_EPSILON = 1e-8


def _at_least_float32(features: Tensor) -> Tensor:
    return features.to(torch.promote_types(features.dtype, torch.float32))


def _last_row_for_missing(idx: Tensor, rows: int) -> Tensor:
    """Where the original indexes with a padded slot, -1 wraps around. Checkpoints were trained on that."""
    return idx.masked_fill(idx == -1, rows - 1)


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """`[M, K, C]`, or `with_xyz` `[M, K, 3 + C]` with the offsets from the centre first. -1 gives zeros."""
    check = Checker("grouping")
    idx = as_indices(check, "idx", idx, ("M", "K"))
    feat = _at_least_float32(check.tensor("feat", feat, POSITIONS, ("N", "C")))
    if not with_xyz:
        return gather(feat, idx, check.op)
    check.tensor("xyz", xyz, POSITIONS, (feat.shape[0], 3))
    centres = check.tensor("new_xyz", xyz if new_xyz is None else new_xyz, POSITIONS, (idx.shape[0], 3))
    offsets = gather(_at_least_float32(xyz), idx, check.op) - centres[:, None]
    return torch.cat([offsets.masked_fill(idx[..., None] < 0, 0), gather(feat, idx, check.op)], dim=2)


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    """`[M, K, C]`: the rows that `idx` names."""
    check = Checker("grouping2")
    check.tensor("input", input, POSITIONS, ("N", "C"))
    return gather(input, check.indices("idx", idx, ("M", "K")), check.op)


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(grouped, idx)`. It searches only if `idx` is None."""
    if idx is None:
        nsample = Checker("knn_query_and_group").integer("nsample", nsample, 1)
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def ball_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    max_radio: float | None = None,
    min_radio: float = 0,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(grouped, idx)`. It searches only if `idx` is None."""
    if idx is None:
        nsample = Checker("ball_query_and_group").integer("nsample", nsample, 1)
        idx, _ = ball_query(nsample, max_radio, min_radio, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def _dilated_neighbours(check: Checker, clouds: Clouds, nsample: int, dilation: int) -> Tensor:
    """Every `dilation + 1`-th nearest point. In a cloud too small for that, they spread over all of it."""
    reach = 1 + (nsample - 1) * (dilation + 1)
    idx, _ = clouds.nearest(check, reach)
    sizes = clouds.batch.counts().double()
    # The last bit of a step decides ranks, so it is rounded as in the original, by way of a dilation. The
    # divisor is a tensor, since CUDA would multiply by a number's reciprocal.
    spread = (sizes - 1).clamp(min=0) / torch.full_like(sizes, max(nsample - 1, 1))
    steps = torch.where(sizes < reach, spread - 1, dilation) + 1
    columns = (steps[:, None] * torch.arange(nsample, device=idx.device)).long()
    return idx.gather(1, columns[clouds.new_batch.ids()]).int()


def query_and_group(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor | None,
    dilation: int = 0,
    with_feat: bool = True,
    with_xyz: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """`(grouped, idx)` of dilated nearest neighbours, or `idx` alone. Index -1 reads the last row."""
    check = Checker("query_and_group")
    if idx is None:
        clouds = Clouds.of(check, xyz, offset, new_xyz, new_offset)
        nsample, dilation = check.integer("nsample", nsample, 1), check.integer("dilation", dilation, 0)
        idx = _dilated_neighbours(check, clouds, nsample, dilation)
    if not with_feat:
        return idx
    rows = _last_row_for_missing(as_indices(check, "idx", idx, ("M", "K")), xyz.shape[0])
    return (grouping(rows, feat, xyz, new_xyz, with_xyz) if with_xyz else grouping2(feat, rows)), idx


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """Carries `feat` from `xyz` to `new_xyz`, weighting the `k` nearest by inverse distance, not squared."""
    check = Checker("interpolation")
    clouds = Clouds.of(check, xyz, offset, new_xyz, new_offset)
    feat = _at_least_float32(check.tensor("feat", feat, POSITIONS, (xyz.shape[0], "C")))
    idx, dist = clouds.nearest(check, k)
    closeness = (dist + _DISTANCE_EPSILON).reciprocal()
    weight = closeness / closeness.sum(1, keepdim=True)
    return three_interpolate(feat, _last_row_for_missing(idx, xyz.shape[0]), weight)


def interpolation2(
    xyz: Tensor, new_xyz: Tensor, input: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """The same as `interpolation`."""
    return interpolation(xyz, new_xyz, input, offset, new_offset, k)
