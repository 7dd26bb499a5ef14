import math
from itertools import accumulate, pairwise

import pytest
import torch
from torch.testing import assert_close

from points_kernels.compat import pointgroup_ops
from points_kernels.compat.pointgroup_ops import _proposals, compiled
from support.clouds import assert_equal, batch_of

OFFSETS = torch.tensor([0, 7, 7, 8, 30], dtype=torch.int32)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def lists_of(idx, start_len):
    return [idx[start : start + length].tolist() for start, length in start_len.tolist()]


@pytest.mark.parametrize("mode", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("shape", [(60, 4), (40, 3), (0, 4)])
def test_voxels_come_in_order_of_first_appearance(mode, shape):
    coords = torch.randint(3, shape) - (torch.arange(shape[1]) > 0).long()
    voxels = {}
    for row, cell in enumerate(coords.tolist()):
        voxels.setdefault(tuple(cell), []).append(row)
    kept = [rows if mode > 2 else rows[-1:] if mode == 2 else rows[:1] for rows in voxels.values()]
    width = max(map(len, kept), default=1)
    outs = coords.new(), ints(len(coords)), ints(0)
    compiled.voxelize_idx(coords, *outs, 3, mode)
    assert_close(outs, pointgroup_ops.voxelization_idx(coords, 3, mode))
    assert outs[0].tolist() == [list(cell) for cell in voxels]
    assert outs[1].tolist() == [list(voxels).index(tuple(cell)) for cell in coords.tolist()]
    assert outs[2].tolist() == [[len(rows), *rows, *[0] * (width - len(rows))] for rows in kept]
    assert outs[2].shape[1] == 1 + width


@pytest.mark.parametrize("mode", [3, 4])
def test_features_go_to_voxels_and_back(device, mode):
    _, voxel_of, table = pointgroup_ops.voxelization_idx(torch.randint(2, (40, 4)), 2, mode)
    members = torch.nn.functional.one_hot(voxel_of.long()).float().to(device)
    weights = members / members.sum(0) if mode == 4 else members
    table, points, voxels = (
        table.to(device),
        torch.rand(40, 3).to(device),
        torch.rand(len(table), 3).to(device),
    )
    for fill, given, options, expected in (
        (compiled.voxelize_fp, points, [mode], weights.T @ points),
        (compiled.voxelize_bp, voxels, [mode], weights @ voxels),
        (compiled.point_recover_fp, voxels, [], members @ voxels),
        (compiled.point_recover_bp, points, [], members.T @ points),
    ):
        out = torch.ones_like(expected)
        fill(given, out, table, *options, len(table), table.shape[1] - 1, 3)
        assert_close(out, expected + 1)
    pooled = pointgroup_ops.voxelization(points.requires_grad_(), table, mode)
    assert_close(torch.autograd.grad(pooled, points, voxels)[0], weights @ voxels)


@pytest.mark.parametrize("sizes", [[90, 0, 40], [1030, 5], [0]])
def test_balls_are_strict_and_hold_their_lowest_thousand(monkeypatch, sizes):
    monkeypatch.setattr(_proposals, "_CENTRES_AT_ONCE", 100)
    ids = batch_of(sizes).int()
    xyz = torch.randint(3, (len(ids), 3)) * (ids[:, None] > 0).float()
    near = (xyz[:, None] - xyz).square().sum(2) < 4
    expected = [row.nonzero()[:1000, 0].tolist() for row in near & (ids[:, None] == ids)]
    offsets, total = torch.tensor([0, *accumulate(sizes)]).int(), sum(map(len, expected))
    assert lists_of(*pointgroup_ops.ballquery_batch_p(xyz, ids, offsets, 2, 1)) == expected

    idx, start_len = ints(total + 3), ints(len(ids), 2)
    for room in (idx[: len(ids)], idx):  # the first is too little
        assert compiled.ballquery_batch_p(xyz, ids, offsets, room, start_len, len(ids), 1, 2) == total
    assert lists_of(idx, start_len) == expected
    idx = ints(len(ids) * 1000)
    compiled.octree_ball_query(xyz, None, None, None, idx, start_len, 1000, 2)
    assert lists_of(idx, start_len) == [row.nonzero()[:1000, 0].tolist() for row in near]


def clusters_of(lists, labels, least):
    clusters, seen = [], set()
    for seed in range(len(lists)):
        queue = [] if seed in seen else [seed]
        seen.add(seed)
        for row in queue:
            for other in lists[row]:
                if other not in seen and labels[other] == labels[row]:
                    seen.add(other)
                    queue.append(other)
        clusters += [queue] if len(queue) >= least else []
    rows = [[number, row] for number, cluster in enumerate(clusters) for row in cluster]
    return [rows, [0, *accumulate(map(len, clusters))]]


@pytest.mark.parametrize("least", [1, 3, 1000])
def test_clusters_grow_breadth_first_through_the_callers_lists(least):
    idx, labels = torch.randint(200, (400,)).int(), torch.randint(2, (200,)).int()
    start_len = torch.stack([torch.randint(396, (200,)), torch.randint(5, (200,))], 1).int()
    lists, outs = lists_of(idx, start_len), [ints(0), ints(0)]
    compiled.bfs_cluster(labels, idx, start_len, *outs, 200, least)
    assert [out.tolist() for out in outs] == clusters_of(lists, labels, least)
    assert_close(outs, pointgroup_ops.bfs_cluster(labels, idx, start_len, least))
    for class_id, threshold in ((0, least), (1, (least - 0.5) / 40)):  # SoftGroup's
        compiled.bfs_cluster(torch.tensor([-1.0, 40]), idx, start_len, *outs, 200, threshold, class_id)
        assert [out.tolist() for out in outs] == clusters_of(lists, [0] * 200, least)


def test_lists_are_checked():
    with pytest.raises(ValueError, match="each list must lie within the 2 indices, got 3 from 0"):
        pointgroup_ops.bfs_cluster(ints(1), ints(2), torch.tensor([[0, 3]]), 1)


@pytest.mark.parametrize(
    ("name", "reduce", "empty"),
    [
        ("sec_mean", torch.mean, 0),
        ("sec_min", torch.amin, math.inf),
        ("sec_max", torch.amax, -math.inf),
        ("global_avg_pool_fp", torch.mean, 0),
        ("roipool_fp", torch.amax, -math.inf),
    ],
)
def test_pooling(device, name, reduce, empty):
    feats = torch.randn(30, 3, device=device, requires_grad=True)
    runs = [feats[begin:end] for begin, end in pairwise(OFFSETS)]
    expected = torch.stack([reduce(run, 0) if len(run) else feats.new_full((3,), empty) for run in runs])
    out, offsets, grad = torch.zeros_like(expected), OFFSETS.to(device), torch.randn_like(expected)
    rows = [ints(4, 3).to(device)] if name == "roipool_fp" else []
    getattr(compiled, name)(feats, offsets, out, *rows, 4, 3)
    assert_close(out, expected)
    if name.endswith("_fp"):
        out = torch.zeros_like(feats)
        getattr(compiled, name.replace("_fp", "_bp"))(out, offsets, *rows, grad, 4, 3)
        assert_close(out, torch.autograd.grad(expected, feats, grad)[0])
    if rows:
        assert_close(torch.autograd.grad(pointgroup_ops.roipool(feats, offsets), feats, grad)[0], out)


def test_scores(device):
    labels = torch.tensor([-100, 0, 1, 2])[torch.randint(4, (50,))]
    idx, scores, classes = torch.randperm(50)[:30], torch.rand(30), torch.tensor([4, -100, 7])
    sizes = labels[labels >= 0].bincount()

    def ious(counted):
        proposals = [labels[idx[begin:end][counted[begin:end]]] for begin, end in pairwise(OFFSETS)]
        shared = torch.stack([(proposal[:, None] == torch.arange(3)).sum(0) for proposal in proposals])
        return shared / (torch.tensor([*map(len, proposals)])[:, None] + sizes - shared + 1e-5)

    proposals = idx.int().to(device), OFFSETS.to(device), labels.to(device)
    out, marks = torch.zeros(4, 3, device=device), torch.full((30,), -1.0, device=device)
    compiled.get_mask_iou_on_pred(*proposals, sizes.int().to(device), out, 3, 4, scores.to(device))
    assert_close(out.cpu(), ious(scores > 0.5))
    compiled.get_mask_iou_on_cluster(*proposals, sizes.int().to(device), out, 3, 4)
    assert_close(out.cpu(), ious(scores >= 0))

    iou = torch.tensor([[0.5, 0.9, 0.5], [1, 1, 1], [0.4, 0.9, 0], [0.1, 0, 0.6]], device=device)
    compiled.get_mask_label(*proposals, classes.to(device), iou, 3, 4, 0.5, marks)
    assert_equal(marks, torch.cat([labels[idx[:7]] == 0, torch.tensor([-1.0]), labels[idx[8:]] == 2]))
