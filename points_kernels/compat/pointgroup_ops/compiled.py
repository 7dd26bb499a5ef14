"""PointGroup's `PG_OP` and SoftGroup's `ops`, which fill the caller's tensors.

Their last arguments mostly repeat those tensors' sizes, and are not read. Gradients add to what is there.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...ops.segments import gather_csr
from .._common.results import write
from . import _proposals, _voxels

_IGNORED_CLASS = -100


def _resize_and_write(op: str, *pairs: tuple[Tensor, Tensor]) -> None:
    write(op, *((out.resize_(result.shape), result) for out, result in pairs))


def voxelize_idx(
    coords: Tensor, cells: Tensor, voxel_of: Tensor, table: Tensor, clouds: int, mode: int
) -> None:
    results = _voxels.voxelization_idx(coords, clouds, mode)
    _resize_and_write("voxelize_idx", *zip((cells, voxel_of, table), results, strict=True))


def voxelize_fp(feats: Tensor, out: Tensor, table: Tensor, mode: int, *sizes: int) -> None:
    write("voxelize_fp", (out, _voxels.voxelization(feats, table, mode)), add=True)


def voxelize_bp(grad: Tensor, out: Tensor, table: Tensor, mode: int, *sizes: int) -> None:
    point_recover_fp(grad / table[:, :1].clamp(min=1) if mode == _voxels.MEAN else grad, out, table)


def point_recover_fp(feats: Tensor, out: Tensor, table: Tensor, *sizes: int) -> None:
    write("point_recover_fp", (out, _voxels.point_recover(feats, table, len(out))), add=True)


def point_recover_bp(grad: Tensor, out: Tensor, table: Tensor, *sizes: int) -> None:
    voxelize_fp(grad, out, table, 0)


def ballquery_batch_p(
    xyz: Tensor,
    batch_idxs: Tensor | None,
    batch_offsets: Tensor | None,
    idx: Tensor,
    start_len: Tensor,
    n: int,
    mean_active: int,
    radius: float,
) -> int:
    """Returns the number of neighbours in all. If `idx` is too short for them, the caller tries again."""
    found, spans = _proposals.ballquery_batch_p(xyz, batch_idxs, batch_offsets, radius, mean_active)
    write("ballquery_batch_p", (idx[: len(found)], found[: len(idx)]), (start_len, spans))
    return len(found)


def build_and_export_octree(*arguments: Tensor | int) -> None:
    """The search builds a tree of its own."""


def octree_ball_query(xyz: Tensor, *arguments: Any) -> int:
    *_octree, idx, start_len, mean_active, radius = arguments
    return ballquery_batch_p(xyz, None, None, idx, start_len, len(xyz), mean_active, radius)


def bfs_cluster(
    classes: Tensor,
    idx: Tensor,
    start_len: Tensor,
    clusters: Tensor,
    offsets: Tensor,
    n: int,
    threshold: float,
    class_id: int | None = None,
) -> None:
    """PointGroup's `classes` are the points' labels. With SoftGroup's `class_id`, they are mean sizes."""
    if class_id is not None and classes[class_id] != -1:
        threshold = float(classes[class_id].float() * threshold)
    results = _proposals.bfs_cluster(classes if class_id is None else None, idx, start_len, threshold)
    _resize_and_write("bfs_cluster", *zip((clusters, offsets), results, strict=True))


def sec_mean(feats: Tensor, offsets: Tensor, out: Tensor, *sizes: int) -> None:
    write("sec_mean", (out, _proposals.sec_mean(feats, offsets)))


def sec_min(feats: Tensor, offsets: Tensor, out: Tensor, *sizes: int) -> None:
    write("sec_min", (out, _proposals.sec_min(feats, offsets)))


def sec_max(feats: Tensor, offsets: Tensor, out: Tensor, *sizes: int) -> None:
    write("sec_max", (out, _proposals.sec_max(feats, offsets)))


global_avg_pool_fp = sec_mean


def global_avg_pool_bp(out: Tensor, offsets: Tensor, grad: Tensor, *sizes: int) -> None:
    write("global_avg_pool_bp", (out, gather_csr(grad, offsets.long(), len(out), True)), add=True)


def roipool_fp(feats: Tensor, offsets: Tensor, out: Tensor, rows: Tensor, *sizes: int) -> None:
    write("roipool_fp", *zip((out, rows), _proposals.pool("roipool_fp", feats, offsets, "max"), strict=True))


def roipool_bp(out: Tensor, offsets: Tensor, rows: Tensor, grad: Tensor, *sizes: int) -> None:
    write("roipool_bp", (out, gather_csr(grad, offsets.long(), len(out), False, rows.long())), add=True)


def get_iou(idx: Tensor, offsets: Tensor, labels: Tensor, pointnum: Tensor, out: Tensor, *sizes: int) -> None:
    write("get_iou", (out, _proposals.get_iou(idx, offsets, labels, pointnum)))


get_mask_iou_on_cluster = get_iou


def get_mask_iou_on_pred(
    idx: Tensor,
    offsets: Tensor,
    labels: Tensor,
    pointnum: Tensor,
    out: Tensor,
    instances: int,
    proposals: int,
    scores: Tensor,
) -> None:
    write("get_mask_iou_on_pred", (out, _proposals.get_iou(idx, offsets, labels, pointnum, scores > 0.5)))


def get_mask_label(
    idx: Tensor,
    offsets: Tensor,
    labels: Tensor,
    classes: Tensor,
    iou: Tensor,
    instances: int,
    proposals: int,
    iou_thr: float,
    out: Tensor,
) -> None:
    """Where a proposal's best IoU reaches `iou_thr`, marks whether each of its points is in that instance."""
    check = Checker("get_mask_label")
    owners, labels = _proposals.memberships(check, idx, offsets, labels)
    check.tensor("proposals_iou", iou, FLOATS, (len(offsets) - 1, len(classes)))
    best, instance = pad(iou.masked_fill(classes == _IGNORED_CLASS, 0), (0, 1)).max(1)
    write(check.op, (out, torch.where((best >= iou_thr)[owners], labels == instance[owners], out)))
