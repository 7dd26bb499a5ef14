"""Proposing instances, and scoring the proposals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.checks import MAX_ROWS, Checker
from .._core.dtypes import INTEGERS, POSITIONS
from .._core.library import define, dynamic_size
from .batch import Batch
from .gather import take_rows
from .search import ball_query


@define(
    "grow_clusters(Tensor idx, Tensor spans, Tensor? labels, SymInt min_size, bool breadth_first)"
    " -> (Tensor, Tensor)"
)
def grow_clusters(
    idx: Tensor, spans: Tensor, labels: Tensor | None, min_size: int, breadth_first: bool
) -> tuple[Tensor, Tensor]:
    """Walks lists on the CPU. Gives the members of one cluster after another, and each cluster's size.

    A row of `spans` is the start and the length of a point's neighbours in `idx`. With `labels`, a cluster
    takes only the points that share its seed's.
    """
    return idx.new_empty(dynamic_size()), idx.new_empty(dynamic_size())


def _cloud_ids(check: Checker, batch: Tensor | None, per_point: Tensor) -> tuple[Tensor, int]:
    if batch is None:
        return torch.zeros_like(per_point), 1
    clouds = Batch.from_ids(check, "batch", batch, per_point.shape[0])
    return clouds.ids(), clouds.size()


def _ignored_labels(check: Checker, labels: Sequence[int] | Tensor) -> Tensor:
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(values, list | tuple | range | set):
        raise check.type_error("ignore_labels", "a sequence of ints", values)
    return torch.tensor([check.integer("ignore_labels", v, -MAX_ROWS) for v in values], dtype=torch.int64)


def region_grow(
    pos: Tensor,
    labels: Tensor,
    batch: Tensor | None = None,
    ignore_labels: Sequence[int] | Tensor = (),
    nsample: int = 16,
    radius: float = 0.02,
    min_cluster_size: int = 32,
) -> list[Tensor]:
    """Clusters nearby points that share a label and a cloud, as PointGroup proposes instances.

    A cluster starts at each point not yet taken, in ascending order, and grows depth first through
    `ball_query`'s neighbours. These are connected components as long as no ball holds more than `nsample`.

    Args:
        pos: Packed positions `[N, 3]`.
        labels: Integer classes `[N]`.
        batch: The points' ascending cloud ids `[N]`.
        ignore_labels: Classes that form no clusters.
        nsample: The most neighbours that a cluster follows from each point.
        radius: The distance within which two points are neighbours.
        min_cluster_size: Smaller clusters are left out.

    Returns:
        A list with each cluster's int64 rows. Clusters come by ascending label, and then in the order found.

    Example:
        >>> pos = torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0], [3, 0, 0], [9, 0, 0]])
        >>> region_grow(pos, torch.tensor([7, 7, 4, 4, 4]), radius=1, min_cluster_size=2)
        [tensor([2, 3]), tensor([0, 1])]
    """
    check = Checker("region_grow")
    check.tensor("pos", pos, POSITIONS, ("N", 3))
    labels = check.tensor("labels", labels, INTEGERS, pos.shape[:1]).long()
    batch, _ = _cloud_ids(check, batch, labels)
    nsample, radius = check.integer("nsample", nsample, 1), check.radius("radius", radius)
    min_cluster_size = check.integer("min_cluster_size", min_cluster_size, 0)

    rows = labels.argsort(stable=True)
    rows = rows[~torch.isin(labels[rows], _ignored_labels(check, ignore_labels).to(pos.device))]
    # Each label of each cloud becomes a cloud of its own, so that one search serves them all.
    keys, points = torch.stack([labels, batch], dim=1)[rows], pos.detach()[rows]
    groups = (keys != keys.roll(1, 0)).any(1).cumsum(0)
    neighbours = ball_query(radius, nsample, points, points, batch_x=groups, batch_y=groups).idx
    starts = torch.arange(points.shape[0], device="cpu") * nsample
    spans = torch.stack([starts, torch.full_like(starts, nsample)], dim=1)
    members, sizes = grow_clusters(neighbours.flatten().cpu(), spans, None, min_cluster_size, False)
    return list(rows[members.to(pos.device)].split(check.constant("the number of clusters", sizes).tolist()))


def _memberships(check: Checker, proposals: Sequence[Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """Every proposal's rows but -1, one proposal after another, and the proposal that each belongs to."""
    if not isinstance(proposals, list | tuple):
        raise check.type_error("instance_idx", "a list or tuple of tensors", proposals)
    parts = [check.indices(f"instance_idx[{at}]", part, ("n",)) for at, part in enumerate(proposals)]
    rows = torch.cat([like[:0], *parts])
    owners = torch.repeat_interleave(like.new_tensor([len(part) for part in parts]), output_size=len(rows))
    [present] = (rows != -1).nonzero(as_tuple=True)
    return rows[present], owners[present]


def _require_distinct(check: Checker, rows: Tensor, owners: Tensor) -> None:
    rows, order = rows.sort(stable=True)  # owners ascend, so a proposal's repeats end up side by side
    distinct = (rows.diff() != 0) | (owners[order].diff() != 0)
    rule = "each of instance_idx must hold distinct rows"
    check.contents(distinct, rule, lambda: f"row {int(rows[1:][~distinct][0])} twice")


def instance_iou(instance_idx: Sequence[Tensor], gt_instances: Tensor, batch: Tensor | None = None) -> Tensor:
    """Computes the intersection over union of every proposal with every true instance.

    Args:
        instance_idx: A list with the distinct rows of each proposed instance. A proposal belongs to the
            cloud of its first point, and scores 0 in the others.
        gt_instances: Each point's true instance, `[N]`. The ids restart at 1 in each cloud, and 0 or less
            means that the point is in none.
        batch: The points' ascending cloud ids `[N]`.

    Returns:
        float32 `[proposals, G]`. Each cloud in turn has as many columns as its largest id.

    Example:
        >>> instance_iou([torch.tensor([0, 1]), torch.tensor([3])], torch.tensor([1, 1, 2, 2]))
        tensor([[1.0000, 0.0000],
                [0.0000, 0.5000]])
    """
    return overlaps(instance_idx, gt_instances, batch, allow_repeats=False)


def overlaps(
    instance_idx: Sequence[Tensor], gt_instances: Tensor, batch: Tensor | None, *, allow_repeats: bool
) -> Tensor:
    """`instance_iou`. With `allow_repeats`, a row counts as often as a proposal lists it."""
    check = Checker("instance_iou")
    ids = check.tensor("gt_instances", gt_instances, INTEGERS, ("N",)).long()
    batch, clouds = _cloud_ids(check, batch, check.constant("the number of instances", ids))
    rows, owners = _memberships(check, instance_idx, ids)
    if not allow_repeats:
        _require_distinct(check, rows, owners)

    # Columns count from 1 here; column 0 collects the points that match no instance.
    widths = ids.new_zeros(clouds).scatter_reduce(0, batch, ids, "amax")
    proposals, width = len(instance_idx), sum(widths.tolist()) + 1
    check.result_fits("the ids in gt_instances", proposals, width - 1)
    columns = torch.where(ids > 0, (widths.cumsum(0) - widths)[batch] + ids, 0)
    column, cloud = take_rows(torch.stack([columns, batch], dim=1), rows, check.op).unbind(1)
    at_home = cloud == cloud[torch.searchsorted(owners, owners)]
    shared = (owners * width + column * at_home).bincount(minlength=proposals * width).view(proposals, width)
    either = shared.sum(1, keepdim=True) + columns.bincount(minlength=width) - shared
    return (shared[:, 1:].double() / either[:, 1:].clamp(min=1)).float()
