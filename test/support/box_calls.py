"""The op table's sample calls of the ops for detection."""

from functools import partial

import torch

from points_kernels import boxes
from points_kernels.ops.box_overlap import box_overlap
from points_kernels.ops.box_points import box_members
from points_kernels.ops.voxel_query import voxel_query


def crowd(*shape):
    """Most overlap, and all reach into the unit cube."""
    return torch.rand(*shape, 7) * torch.tensor([1, 1, 1, 1, 1, 1, 6]) + torch.tensor(
        [0, 0, 0, 0.5, 0.5, 0.5, 0]
    )


def iou_bev():
    return boxes.iou_bev, crowd(2), crowd(3)


def aligned_iou_3d():
    return partial(boxes.iou_3d, aligned=True), crowd(3), crowd(3)


def shared_area():
    return partial(box_overlap, measure="area", aligned=False), crowd(2, 1), crowd(2, 2)


def packed_nms():
    return (
        lambda b, s, batch: boxes.nms(b, s, 0.2, batch=batch),
        crowd(9),
        torch.rand(9),
        torch.randint(3, (9,)),
    )


def plain_nms():
    return partial(boxes.nms, threshold=0.2), crowd(9), torch.rand(9)


def dense_nms():
    return partial(boxes.nms, threshold=0.2), crowd(2, 5), torch.rand(2, 5)


def points_in_boxes():
    return boxes.points_in_boxes, torch.rand(9, 3), crowd(3)


def dense_points_in_boxes():
    return boxes.points_in_boxes, torch.rand(2, 9, 3), crowd(2, 3)


def points_in_boxes_with_batch(points, batch):
    return boxes.points_in_boxes(points, crowd(len(points)), batch_points=batch, batch_boxes=batch)


def members():
    return partial(box_members, margin=0.01, grid=(2, 3, 2)), torch.rand(2, 9, 3), crowd(2, 3)


def query_of_voxels():
    query = partial(voxel_query, reach=(1, 1, 2), radius=0.7, nsample=3)
    table = torch.randint(-1, 9, (2, 2, 3, 4), dtype=torch.int32)
    return query, torch.rand(9, 3), torch.rand(4, 3), torch.randint(2, (4, 4)), table
