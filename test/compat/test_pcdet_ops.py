"""OpenPCDet's compiled modules, against plain loops, called as its wrappers call them."""

import itertools
import math
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from points_kernels import compat
from points_kernels.compat._common.rotate_iou import rotate_iou_gpu_eval
from points_kernels.compat._finder import FINDER
from points_kernels.compat.pcdet_ops import (
    bev_pool_ext,
    ingroup_inds_cuda,
    iou3d_nms_cuda,
    ioubev_nms_cuda,
    pointnet2_stack_cuda,
    roiaware_pool3d_cuda,
    roipoint_pool3d_cuda,
)
from support import box_oracles
from support.box_oracles import random_boxes
from support.clouds import assert_equal, batch_of
from support.out_calls import called, counts_of, ints, pooled_by_loops


def test_overlaps(device):
    a, b = random_boxes(9).float(), random_boxes(9).float()
    a[0] = 0
    area, iou = (box_oracles.overlap(a, b, measure).float() for measure in ("area", "iou_bev"))
    for name, expected in {
        "boxes_overlap_bev_gpu": area,
        "boxes_iou_bev_gpu": iou,
        "boxes_iou_bev_cpu": iou,
        "boxes_aligned_overlap_bev_gpu": area.diagonal()[:, None],
        "paired_boxes_overlap_bev_gpu": area.diagonal()[:, None],
        "boxes_aligned_iou_bev_cpu": iou.diagonal()[:, None],
    }.items():
        out = torch.full(expected.shape, math.nan)
        assert_close(called(device, getattr(iou3d_nms_cuda, name), a, b, out)[2], expected)


def test_a_negative_size_is_accepted_and_no_gradient_is_recorded():
    boxes, out = random_boxes(2).float(), torch.ones(2, 2)
    boxes[0, 3:5] *= -1
    iou3d_nms_cuda.boxes_iou_bev_gpu(boxes.requires_grad_(), boxes, out)
    assert out.tolist() == [[0, 0], [0, 1]] and not out.requires_grad


@pytest.mark.parametrize(("count", "threshold"), [(40, 0.1), (0, 0.1), (5, -1)])
def test_nms(device, count, threshold):
    boxes = random_boxes(count).float()
    upright = boxes * torch.tensor([1, 1, 1, 1, 1, 1, 0])
    for nms, seen in ((iou3d_nms_cuda.nms_gpu, boxes), (iou3d_nms_cuda.nms_normal_gpu, upright)):
        keep = torch.empty(count, dtype=torch.int64)
        kept = nms(boxes.to(device), keep, threshold)
        suppresses = box_oracles.overlap(seen, seen, "iou_bev") > threshold
        assert_equal(keep[:kept], box_oracles.greedy(suppresses, -torch.arange(count)))


def clockwise_rectangles(boxes):
    return boxes[:, [0, 1, 3, 4, 6]] * torch.tensor([1, 1, 1, 1, -1])


def test_dsvts_rectangles_have_corners_and_turn_clockwise(device):
    boxes = random_boxes(30)
    centres, sizes, angles = clockwise_rectangles(boxes).split(2, 1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2, angles], 1).float()
    for name, measure in (("boxes_overlap_bev_gpu", "area"), ("boxes_iou_bev_gpu", "iou_bev")):
        out = called(device, getattr(ioubev_nms_cuda, name), corners[:4], corners, torch.ones(4, 30))[2]
        assert_close(out, box_oracles.overlap(boxes[:4], boxes, measure).float())
    upright = boxes * torch.tensor([1, 1, 1, 1, 1, 1, 0])
    for nms, seen in ((ioubev_nms_cuda.nms_gpu, boxes), (ioubev_nms_cuda.nms_normal_gpu, upright)):
        keep = torch.empty(30, dtype=torch.int64)
        kept = nms(corners.to(device), keep, 0.1, device.index)
        suppresses = box_oracles.overlap(seen, seen, "iou_bev") > 0.1
        assert_equal(keep[:kept], box_oracles.greedy(suppresses, -torch.arange(30)))


@pytest.mark.parametrize("criterion", [-1, 0, 1, 2])
def test_kitti_scoring(criterion):
    a, b = random_boxes(7), random_boxes(9)
    a[0], b[0] = 0, a[1]
    shared = box_oracles.overlap(a, b, "area")
    area_a, area_b = a[:, 3:4] * a[:, 4:5], b[:, 3] * b[:, 4]
    expected = shared / {-1: area_a + area_b - shared, 0: area_b, 1: area_a, 2: 1}[criterion]
    rows_a, rows_b = clockwise_rectangles(a).numpy(), clockwise_rectangles(b).numpy()
    actual = rotate_iou_gpu_eval(rows_a[::-1], rows_b, criterion)
    assert_close(actual, expected.flip(0).nan_to_num().float().numpy())
    assert rotate_iou_gpu_eval(np.array([]), rows_b, criterion).shape == (0, 9)


def test_points_in_boxes_and_their_margins(device):
    boxes, points = random_boxes(2, 5).float(), torch.rand(2, 1100, 3) * torch.tensor([6, 6, 2])
    boxes[0, 0] = torch.tensor([-9, 0, 0, 2, 2, 2, 0])
    points[0, :4] = torch.tensor([[-9, 1.000005, 0], [-9, 1.005, 0], [-9, 1.02, 0], [-9, 0, 1.000005]])
    lowest = called(device, roiaware_pool3d_cuda.points_in_boxes_gpu, boxes, points, ints(2, 1100, fill=-1))[
        2
    ]
    table = called(device, roiaware_pool3d_cuda.points_in_boxes_cpu, boxes[0], points[0], ints(5, 1100))[2]
    assert lowest[0, :4].tolist() == [0, -1, -1, -1] and table[0, :4].tolist() == [1, 1, 0, 0]
    assert_equal(table, box_oracles.holds(points[0], boxes[0], 1e-2).int())
    for found, cloud, scene in zip(lowest, points, boxes, strict=True):
        assert_equal(found.long(), box_oracles.lowest(box_oracles.holds(cloud, scene, 1e-5)))


def prepared_sample(seed):
    torch.manual_seed(seed)
    boxes, points = random_boxes(40).float(), 6 * torch.rand(3000, 3)
    iou, table = torch.zeros(40, 40), ints(40, 3000)
    iou3d_nms_cuda.boxes_iou_bev_cpu(boxes, boxes, iou)
    roiaware_pool3d_cuda.points_in_boxes_cpu(boxes, points, table)
    return iou, table


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("two_threads")
def test_the_cpu_calls_work_in_dataloader_workers():
    expected = [prepared_sample(seed) for seed in range(2)]
    loader = torch.utils.data.DataLoader(
        range(2), None, num_workers=2, collate_fn=prepared_sample, timeout=60, multiprocessing_context="fork"
    )
    assert_close(list(loader), expected, rtol=0, atol=0)


@pytest.mark.parametrize("method", [0, 1], ids=["max", "mean"])
def test_roiaware_pooling(device, method):
    rois, points = random_boxes(4, spread=2.0).float(), 3 * torch.rand(400, 3) - 0.5
    rois[1], rois[2, 0] = 0, 50
    features, grid = torch.randint(-5, 3, (400, 2)).float().requires_grad_(), (3, 2, 4)
    expected, argmax, members = pooled_by_loops(rois, points, features, grid, 3, method, 1e-5)
    assert set(members[..., 0].unique().tolist()) == {0, 1, 2, 3}

    blank = [torch.zeros_like(t) for t in (argmax, members, expected)]
    actual = called(device, roiaware_pool3d_cuda.forward, rois, points, features.detach(), *blank, method)[3:]
    assert_close(actual, [argmax if method == 0 else blank[0], members, expected])
    grad = torch.randn(expected.shape)
    sums = called(device, roiaware_pool3d_cuda.backward, members, actual[0], grad, torch.ones(400, 2), method)
    assert_close(sums[3], 1 + torch.autograd.grad(expected, features, grad)[0])


@pytest.mark.parametrize(("rois", "points"), [(0, 5), (2, 0)])
def test_pooling_nothing(device, rois, points):
    boxes, xyz, features = random_boxes(rois).float(), torch.rand(points, 3), torch.rand(points, 1)
    grids = ints(rois, 2, 2, 2, 1), ints(rois, 2, 2, 2, 4), torch.zeros(rois, 2, 2, 2, 1)
    argmax, members, out = called(device, roiaware_pool3d_cuda.forward, boxes, xyz, features, *grids, 0)[3:]
    assert (argmax == -1).all() and not members.any() and not out.any()
    assert_equal(
        called(device, roiaware_pool3d_cuda.backward, members, argmax, out, features, 0)[3], features
    )
    blank = torch.zeros(1, rois, 3, 4), ints(1, rois)
    out, empty = called(device, roipoint_pool3d_cuda.forward, xyz[None], boxes[None], features[None], *blank)[
        3:
    ]
    assert empty.all() and not out.any()


def test_roipoint_pooling(device):
    boxes, points = random_boxes(2, 6, spread=4.0).float(), 4 * torch.rand(2, 60, 3)
    boxes[0, 2, 0] = 50
    features, blank = torch.rand(2, 60, 2), (torch.zeros(2, 6, 5, 5), ints(2, 6))
    out, empty = called(device, roipoint_pool3d_cuda.forward, points, boxes, features, *blank)[3:]
    sizes = []
    for scene, box in itertools.product(range(2), range(6)):
        rows = box_oracles.holds(points[scene], boxes[scene], 1e-5)[box].nonzero()[:, 0].tolist()
        columns = torch.cat([points[scene], features[scene]], 1)
        assert_equal(out[scene, box], columns[(rows * 5)[:5]] if rows else torch.zeros(5, 5))
        assert empty[scene, box] == (not rows)
        sizes.append(len(rows))
    assert min(sizes) == 0 and max(sizes) > 5 and {2, 3, 4} & set(sizes)


def padded_ball(hits, slots, untouched):
    return (hits + hits[:1] * slots)[:slots] if hits else [-1] + [untouched] * (slots - 1)


def test_stack_ball_query(device):
    xyz, centres = torch.randint(4, (50, 3)).float(), torch.randint(6, (12, 3)).float()
    clouds, groups = counts_of(20, 0, 30), counts_of(5, 2, 5)
    query = pointnet2_stack_cuda.ball_query_wrapper
    out = called(device, query, 3, 12, 2.0, 4, centres, groups, xyz, clouds, ints(12, 4, fill=7))[-1]
    for ball, centre, cloud in zip(out, centres, batch_of(groups.tolist()), strict=True):
        dist2 = (xyz.split(clouds.tolist())[cloud] - centre).square().sum(1)
        assert ball.tolist() == padded_ball((dist2 < 4).nonzero()[:, 0].tolist(), 4, 7)


@pytest.mark.parametrize("slots", [3, 40])
def test_voxel_query(device, slots):
    shape, reach = (4, 6, 7), (1, 2, 3)
    sites = (torch.rand(2, *shape) < 0.6).nonzero()
    sites = sites[torch.randperm(len(sites))]
    table, xyz = ints(2, *shape, fill=-1), sites[:, 1:].float()
    table[tuple(sites.T)] = torch.arange(len(sites), dtype=torch.int32)
    cells = torch.cat([torch.randint(2, (30, 1)), torch.randint(-2, 7, (30, 3))], 1).int()
    centres = cells[:, 1:].float()
    arguments = 30, *shape, slots, 3.0, *reach, centres, xyz, cells, table, ints(30, slots)
    out = called(device, pointnet2_stack_cuda.voxel_query_wrapper, *arguments)[-1]
    for ball, centre, (scene, *cell) in zip(out, centres, cells.tolist(), strict=True):
        axes = [range(max(c - r, 0), min(c + r + 1, n)) for c, r, n in zip(cell, reach, shape, strict=True)]
        rows = [int(table[scene][place]) for place in itertools.product(*axes)]
        hits = [row for row in rows if row >= 0 and (xyz[row] - centre).square().sum() <= 9]
        assert ball.tolist() == padded_ball(hits, slots, 0)
    assert 0 < (out[:, 0] < 0).sum() < 30


def test_stack_grouping(device):
    features, idx = torch.rand(9, 2, requires_grad=True), torch.randint(4, (6, 3), dtype=torch.int32)
    clouds, groups = counts_of(4, 5, 0), counts_of(2, 3, 1)
    idx[5] = 0
    rows = idx[:5] + torch.tensor([0, 0, 4, 4, 4])[:, None]
    expected = torch.cat([features[rows].transpose(1, 2), torch.zeros(1, 2, 3)])
    arguments = 3, 6, 2, 3, features.detach(), clouds, idx, groups, torch.ones(6, 2, 3)
    assert_equal(called(device, pointnet2_stack_cuda.group_points_wrapper, *arguments)[-1], expected)
    grad = torch.rand(6, 2, 3)
    arguments = 3, 6, 2, 9, 3, grad, idx, groups, clouds, torch.ones(9, 2)
    sums = called(device, pointnet2_stack_cuda.group_points_grad_wrapper, *arguments)[-1]
    assert_close(sums, 1 + torch.autograd.grad(expected, features, grad)[0])


def test_stack_sampling(device):
    xyz = torch.tensor([0.0, 1, 2, 9, 5, 7])[:, None] * torch.ones(3)
    arguments = xyz, torch.full((6,), 1e10), counts_of(4, 2), ints(7), counts_of(3, 4)
    picks = called(device, pointnet2_stack_cuda.stack_farthest_point_sampling_wrapper, *arguments)[3]
    assert picks.tolist() == [0, 3, 2, 4, 5, 4, 4]


def test_stack_interpolation(device):
    unknown, known, features = torch.rand(5, 3), torch.rand(8, 3), torch.rand(8, 2, requires_grad=True)
    arguments = unknown, counts_of(3, 2), known, counts_of(6, 2), torch.zeros(5, 3), ints(5, 3)
    dist2, idx = called(device, pointnet2_stack_cuda.three_nn_wrapper, *arguments)[4:]
    apart = batch_of([3, 2])[:, None] != batch_of([6, 2])
    nearest = (unknown[:, None] - known).square().sum(2).masked_fill(apart, math.inf).topk(3, largest=False)
    assert_close(dist2, nearest.values)
    assert_equal(idx.long(), nearest.indices.masked_fill(nearest.values.isinf(), 6))

    weight, grad = torch.rand(5, 3), torch.rand(5, 2)
    expected = (features[idx] * weight[..., None]).sum(1)
    arguments = features.detach(), idx, weight, torch.zeros(5, 2)
    assert_close(called(device, pointnet2_stack_cuda.three_interpolate_wrapper, *arguments)[-1], expected)
    sums = called(
        device, pointnet2_stack_cuda.three_interpolate_grad_wrapper, grad, idx, weight, torch.ones(8, 2)
    )
    assert_close(sums[-1], 1 + torch.autograd.grad(expected, features, grad)[0])


def test_numbering_within_groups():
    out = torch.full((6,), -1)
    ingroup_inds_cuda.forward(torch.tensor([7, 2, 7, 7, 0, 2]), out)
    assert out.tolist() == [0, 0, 1, 2, 0, 1]


def test_errors_name_their_cause():
    with pytest.raises(NotImplementedError, match=r"vector_pool_wrapper is left out.*PV-RCNN\+\+"):
        pointnet2_stack_cuda.vector_pool_wrapper()
    with pytest.raises(NotImplementedError, match=r"bev_pool_forward is left out.*BEVFusion"):
        bev_pool_ext.bev_pool_forward()
    with pytest.raises(ValueError, match=r"boxes_iou_bev_gpu: out must have shape \[2, 3\], got \[3, 2\]"):
        iou3d_nms_cuda.boxes_iou_bev_gpu(torch.zeros(2, 7), torch.zeros(3, 7), torch.zeros(3, 2))
    xyz = torch.rand(4, 3)
    with pytest.raises(ValueError, match="xyz_batch_cnt must add up to the number of rows, got 3 for 4"):
        pointnet2_stack_cuda.ball_query_wrapper(
            1, 4, 1.0, 2, xyz, counts_of(4), xyz, counts_of(3), ints(4, 2)
        )


@pytest.mark.parametrize("written", [None, "0.6.0+abcdef0"])
def test_a_checkout_imports_without_its_build(monkeypatch, tmp_path, written):
    package = tmp_path / "pcdet"
    (package / "ops" / "iou3d_nms").mkdir(parents=True)
    (package / "__init__.py").write_text("from .version import __version__")
    (package / "ops" / "iou3d_nms" / "wrappers.py").write_text("from . import iou3d_nms_cuda")
    if written:
        (package / "version.py").write_text(f"__version__ = {written!r}")
    monkeypatch.setattr(FINDER, "layers", {})
    try:
        compat.install("pcdet_ops")
        monkeypatch.syspath_prepend(tmp_path)
        assert import_module("pcdet.ops.iou3d_nms.wrappers").iou3d_nms_cuda is iou3d_nms_cuda
        assert import_module("pcdet").__version__ == (written or "0.6.0+0000000")
        compat.install("pcdet_ops")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "pcdet"]:
            del sys.modules[name]
