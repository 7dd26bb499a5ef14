"""`mmcv._ext`'s box ops, against shapely and plain loops, called as mmcv's wrappers call them."""

import math

import pytest
import torch
from torch.testing import assert_close

from points_kernels.compat import mmcv as ext
from support import box_oracles
from support.box_oracles import BOX_KINDS, random_boxes
from support.clouds import assert_equal
from support.out_calls import called, ints, pooled_by_loops

UNTURNED = torch.tensor([1, 1, 1, 1, 1, 1, 0])


def standing(boxes):
    """With z at the bottom."""
    return torch.cat([boxes[..., :2], boxes[..., 2:3] - boxes[..., 5:6] / 2, boxes[..., 3:]], -1)


def rectangles(boxes):
    return boxes[:, [0, 1, 3, 4, 6]]


def kept_of(boxes, scores, threshold=0.1):
    return box_oracles.greedy(box_oracles.overlap(boxes, boxes, "iou_bev") > threshold, scores)


def test_points_in_boxes(device):
    boxes, points = random_boxes(2, 5), torch.rand(2, 300, 3) * torch.tensor([6, 6, 2])
    boxes[0, 0] = torch.tensor([-9, 0, 0, 2, 2, 2, 0])
    points[0, :5] = torch.tensor([[-9, 1, 0], [-10, 0, 0], [-9, 0.9999999, 0], [-9, 0, 1], [-9, 0, -1]])
    inside = torch.stack([box_oracles.holds(*scene) for scene in zip(points, boxes, strict=True)])
    inside[0, 0, :2] = False  # on a side, whereas the top and bottom count
    assert inside[0, 0, 2:5].all()
    boxes = standing(boxes)
    table = called(device, ext.points_in_boxes_all_forward, boxes, points, ints(2, 300, 5))[2]
    assert_equal(table, inside.mT.int())
    assert_equal(
        called(device, ext.points_in_boxes_cpu_forward, boxes[0], points[0], ints(5, 300))[2], inside[0].int()
    )
    given, _, lowest = called(device, ext.points_in_boxes_part_forward, boxes, points, ints(2, 300, fill=-1))
    assert_equal(lowest.long(), torch.stack(list(map(box_oracles.lowest, inside))))
    assert_equal(given, boxes)


@pytest.mark.parametrize("method", [0, 1], ids=["max", "mean"])
def test_roiaware_pooling(device, method):
    rois, points = random_boxes(3, spread=2.0), 3 * torch.rand(200, 3) - 0.5
    features = torch.randn(200, 2, requires_grad=True)
    expected, argmax, members = pooled_by_loops(rois, points, features, (3, 2, 2), 3, method, 0)
    arguments = standing(rois), points, features, *map(torch.zeros_like, (argmax, members, expected))
    actual = called(device, ext.roiaware_pool3d_forward, *arguments, pool_method=method)[3:]
    assert_close(actual[1:], [members, expected])
    grad = torch.randn_like(expected)
    arguments = members, actual[0], grad, torch.zeros(200, 2)
    sums = called(device, ext.roiaware_pool3d_backward, *arguments, pool_method=method)[3]
    assert_close(sums, torch.autograd.grad(expected, features, grad)[0])


def test_roipoint_pooling(device):
    boxes, columns = random_boxes(6, spread=4.0), 4 * torch.rand(60, 5)
    boxes[2, 0] = 50
    arguments = (
        columns[None, :, :3],
        standing(boxes)[None],
        columns[None, :, 3:],
        torch.zeros(1, 6, 4, 5),
        ints(1, 6),
    )
    [out], [empty] = called(device, ext.roipoint_pool3d_forward, *arguments)[3:]
    inside = box_oracles.holds(columns[:, :3], boxes)
    for pooled, row in zip(out, inside, strict=True):
        assert_equal(pooled, columns[row].repeat(4, 1)[:4] if row.any() else torch.zeros(4, 5))
    assert_equal(empty, (~inside.any(1)).int())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_overlaps(device, dtype):
    a, b = random_boxes(2, 9, spread=3.0).to(dtype)
    a[0] = 0
    area, iou = (box_oracles.overlap(a, b, measure) for measure in ("area", "iou_bev"))
    out = called(device, ext.iou3d_boxes_overlap_bev_forward, a, b, a.new_zeros(9, 9))[2]
    assert_close(out, area.to(dtype))
    for flag, expected in enumerate([iou, (area / a[:, 3:5].double().prod(1, keepdim=True)).nan_to_num()]):
        for aligned, flat in ((False, expected.flatten()), (True, expected.diagonal())):
            arguments = rectangles(a), rectangles(b), a.new_zeros(len(flat))
            out = called(device, ext.box_iou_rotated, *arguments, mode_flag=flag, aligned=aligned)[2]
            assert_close(out, flat.to(dtype))


@pytest.mark.parametrize("count", [40, 0])
def test_nms(device, count):
    boxes, scores = random_boxes(count).float(), torch.randint(20, (count,)).float()
    order = scores.argsort(descending=True, stable=True)
    for nms, seen in ((ext.iou3d_nms3d_forward, boxes), (ext.iou3d_nms3d_normal_forward, boxes * UNTURNED)):
        blank = torch.zeros(count, dtype=torch.int64), torch.tensor(-1)
        keep, kept = called(device, nms, boxes[order], *blank, nms_overlap_thresh=0.1)[1:]
        assert_equal(order[keep[:kept]], kept_of(seen, scores))

    labels = torch.arange(count)  # which the original carries along, and ignores
    for dets in (rectangles(boxes), torch.cat([rectangles(boxes), labels[:, None]], 1)):
        arguments = (t.to(device) for t in (dets, scores, order, dets[order], labels))
        assert_equal(ext.nms_rotated(*arguments, 0.1, dets.shape[1] == 6), kept_of(boxes, scores))

    for offset in (0, 1):
        corners = torch.cat([boxes[:, :2] - boxes[:, 3:5] / 2, boxes[:, :2] + boxes[:, 3:5] / 2 - offset], 1)
        kept = ext.nms(corners.to(device), scores.to(device), iou_threshold=0.1, offset=offset)
        assert_equal(kept, kept_of(boxes * UNTURNED, scores))


def candidates(a, b):
    """For each pair of boxes, 8 corners and 16 crossings of edges, and which are on the shared polygon."""

    def cross(u, v):
        return u[..., 0] * v[..., 1] - u[..., 1] * v[..., 0]

    def corners_of(boxes):
        x, y = (torch.tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]]) * boxes[:, None, 3:5] / 2).unbind(2)
        cos, sin = boxes[:, 6:].cos(), boxes[:, 6:].sin()
        return torch.stack([cos * x - sin * y, sin * x + cos * y], 2) + boxes[:, None, :2]

    p, q = corners_of(a)[:, :, None], corners_of(b)[:, None]
    along_p, along_q = p.roll(-1, 1) - p, q.roll(-1, 2) - q
    t, u = (cross(q - p, along) / cross(along_p, along_q) for along in (along_q, along_p))
    crosses = ((t > 0) & (t < 1) & (u > 0) & (u < 1)).flatten(1)
    crossings = torch.where(crosses[..., None], (p + t[..., None] * along_p).flatten(1, 2), 0)
    inside = (cross(along_q, p - q) > -1e-5).all(2), (cross(along_p, q - p) > -1e-5).all(1)
    return torch.cat([p[:, :, 0], q[:, 0], crossings], 1), torch.cat([*inside, crosses], 1)


def area_by_sorting(device, a, b):
    vertices, mask = candidates(a, b)
    counts = mask.sum(1)
    centred = vertices - (vertices * mask[..., None]).sum(1, keepdim=True) / counts[:, None, None]
    arguments = (t[None].to(device) for t in (centred, mask, counts.int()))
    [idx] = ext.diff_iou_rotated_sort_vertices_forward(*arguments).cpu()
    x, y = vertices.take_along_dim(idx.long()[..., None], 1).unbind(2)
    return (x[:, :-1] * y[:, 1:] - y[:, :-1] * x[:, 1:]).sum(1) / 2, counts


@pytest.mark.parametrize("kind", ["random", "nearly identical", "lattice", "nested"])
def test_sorted_vertices_enclose_the_shared_area(device, kind):
    a, b = BOX_KINDS[kind](120).double().chunk(2)
    area, counts = area_by_sorting(device, a, b)
    assert_close(area, box_oracles.overlap(a, b, "area").diagonal(), rtol=1e-4, atol=1e-4)
    assert kind != "nearly identical" or counts.max() > 8


def test_equal_boxes_give_the_first_ones_corners_alone(device):
    a = torch.tensor([[1, 2, 0, 3, 2, 1, 0]], dtype=torch.float64)
    vertices, mask = candidates(a, a)
    arguments = (t[None].to(device) for t in (vertices - a[:, :2], mask, mask.sum(1).int()))
    [[idx]] = ext.diff_iou_rotated_sort_vertices_forward(*arguments).tolist()
    assert mask[0, :8].all() and idx == [0, 1, 2, 3, 0, 8, 8, 8, 8]


def test_vertices_start_at_the_x_axis_and_go_anticlockwise(device):
    angles, mask = torch.zeros(24), torch.zeros(24, dtype=torch.bool)
    angles[[8, 3, 20, 0]], mask[[8, 3, 20, 0]] = torch.tensor([0.1, 2, math.pi + 0.1, 6]), True
    vertices = torch.stack([angles.cos(), angles.sin()], 1)
    arguments = (t[None, None].to(device) for t in (vertices, mask, mask.sum().int()))
    assert_equal(
        ext.diff_iou_rotated_sort_vertices_forward(*arguments)[0, 0],
        torch.tensor([8, 3, 20, 0, 8, 9, 9, 9, 9]).int(),
    )
