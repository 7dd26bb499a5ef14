"""Proposals of instances: finding, pooling and scoring them. Offsets mark each one's run of rows."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, POSITIONS
from ...ops.batch import Batch
from ...ops.gather import take_rows
from ...ops.instances import grow_clusters
from ...ops.search import ball_query
from ...ops.segments import segment_csr

_MOST_NEIGHBOURS = 1000  # the original's limit
_FEW_NEIGHBOURS = 64  # tried first, since every slot takes time
# Points are shifted to their instances' centres, so a ball can hold thousands. This bounds the memory.
_CENTRES_AT_ONCE = 2**14
_UNION_EPSILON = 1e-5


def ballquery_batch_p(
    coords: Tensor, batch_idxs: Tensor | None, batch_offsets: Tensor | None, radius: float, mean_active: int
) -> tuple[Tensor, Tensor]:
    """Every point's lowest 1,000 neighbours in one vector, and the `[N, 2]` start and length of its list."""
    check = Checker("ballquery_batch_p")
    xyz = check.tensor("coords", coords, POSITIONS, ("N", 3)).detach()
    ids = check.batch("batch_idxs", batch_idxs, xyz)
    lists, lengths = [], []
    for rows in torch.arange(len(xyz), device=xyz.device).split(_CENTRES_AT_ONCE):
        centre_ids = None if ids is None else ids[rows]
        for slots in (_FEW_NEIGHBOURS, _MOST_NEIGHBOURS):
            idx = ball_query(radius, slots, xyz, xyz[rows], None, ids, centre_ids, inclusive=False).idx.int()
            if (idx[:, -1] < 0).all():
                break
        found = idx >= 0
        lists.append(idx[found])
        lengths.append(found.sum(1))
    counts = torch.cat(lengths)
    return torch.cat(lists), torch.stack([counts.cumsum(0) - counts, counts], 1).int()


def bfs_cluster(
    semantic_label: Tensor | None, ball_query_idxs: Tensor, start_len: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """`[S, 2]` clusters and their points, breadth first, and the offsets. No cluster mixes labels."""
    check = Checker("bfs_cluster")
    idx = check.indices("ball_query_idxs", ball_query_idxs, ("E",)).cpu()
    spans = check.indices("start_len", start_len, ("N", 2)).cpu()
    if semantic_label is not None:
        semantic_label = check.indices("semantic_label", semantic_label, spans.shape[:1]).cpu()
    members, sizes = grow_clusters(idx, spans, semantic_label, math.ceil(threshold), True)
    clusters = torch.stack([torch.repeat_interleave(sizes), members], 1)
    return clusters.int().to(start_len.device), pad(sizes.cumsum(0), (1, 0)).int().to(start_len.device)


def pool(op: str, feats: Tensor, offsets: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """`[P, C]`, and the row of each extreme. That of an empty proposal is infinite, in row -1."""
    check = Checker(op)
    check.tensor("the features", feats, FLOATS, ("N", "C"))
    pooled, rows = segment_csr(feats, check.indices("offsets", offsets, ("P + 1",)), reduce)
    if reduce != "mean":
        pooled = pooled.masked_fill(rows < 0, math.inf if reduce == "min" else -math.inf)
    return pooled, rows


def roipool(feats: Tensor, proposals_offset: Tensor) -> Tensor:
    """Each proposal's maximum, with a gradient. The `sec_` functions give none."""
    return pool("roipool", feats, proposals_offset, "max")[0]


def sec_mean(inp: Tensor, offsets: Tensor) -> Tensor:
    return pool("sec_mean", inp, offsets, "mean")[0].detach()


def sec_min(inp: Tensor, offsets: Tensor) -> Tensor:
    return pool("sec_min", inp, offsets, "min")[0].detach()


def sec_max(inp: Tensor, offsets: Tensor) -> Tensor:
    return pool("sec_max", inp, offsets, "max")[0].detach()


def memberships(check: Checker, idx: Tensor, offsets: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The proposal and the true instance of each of the proposals' points."""
    rows = check.indices("proposals_idx", idx, ("S",))
    owners = Batch.from_offsets(check, "proposals_offset", offsets, len(rows)).ids()
    return owners, take_rows(check.indices("instance_labels", labels, ("N",))[:, None], rows, check.op)[:, 0]


def get_iou(
    proposals_idx: Tensor,
    proposals_offset: Tensor,
    instance_labels: Tensor,
    instance_pointnum: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """float32 `[P, G]`, for instances numbered from 0. `mask` keeps some of the proposals' points."""
    check = Checker("get_iou")
    owners, labels = memberships(check, proposals_idx, proposals_offset, instance_labels)
    sizes = check.indices("instance_pointnum", instance_pointnum, ("G",))
    columns = torch.where((labels >= 0) & (labels < len(sizes)), labels + 1, 0)  # 0 is for no instance
    counted = torch.ones_like(owners) if mask is None else mask.reshape(owners.shape).long()
    shared = owners.new_zeros(len(proposals_offset) - 1, len(sizes) + 1)
    shared.index_put_((owners, columns), counted, accumulate=True)
    either = shared.sum(1, keepdim=True) + sizes - shared[:, 1:]
    return (shared[:, 1:] / (either.double() + _UNION_EPSILON)).float()
