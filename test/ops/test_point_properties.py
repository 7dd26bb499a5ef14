"""Every point op against its oracle, on drawn sizes, dtypes, strides and kinds of cloud."""

import itertools
import math
from fractions import Fraction

import numpy as np
import torch

import points_kernels as pk
from support import oracles
from support.clouds import assert_equal, assert_rounded
from support.strategies import cloud_sizes, floats, for_all, sizes, st

RADII = 0.0, 0.1, 0.3, 2.0, 1e30, math.inf


def wide(points):
    return points.to(torch.promote_types(points.dtype, torch.float32))


def packed_pair(case):
    """A support and its centres, whose clouds need not pair up; then their batch vectors."""
    counts = case.draw(cloud_sizes()), case.draw(cloud_sizes(33))
    return *case.points(*map(sum, counts)), *map(case.batch, counts)


def in_eighths(values):
    """Their products add exactly in float32, so a sum that cancels keeps its relative accuracy."""
    return (values * 8).round() / 8


def assert_same_with_gradients(case, op, oracle, inputs, terms):
    ours = [case.put(t).requires_grad_() for t in inputs]
    exact = [t.to(torch.float64, copy=True).requires_grad_() for t in inputs]
    out, expected = op(*ours), oracle(*exact)
    assert_rounded(out, expected, inputs[0].dtype, terms)
    grad = in_eighths(torch.randn(out.shape)).to(out.dtype)
    out.backward(case.put(grad))
    expected.backward(grad.double())
    for mine, theirs in zip(ours, exact, strict=True):
        assert_rounded(mine.grad, theirs.grad, mine.dtype, terms)


@for_all(30)
def test_packed_searches(case):
    x, y, batch_x, batch_y = packed_pair(case)
    slots, radius, sort = case.draw(sizes(1, 129)), case.one_of(*RADII), case.one_of(False, True)
    on_device, batches = (
        (case.put(x), case.put(y)),
        {"batch_x": case.put(batch_x), "batch_y": case.put(batch_y)},
    )

    def expected(*rule):
        with np.errstate(over="ignore"):
            return oracles.search(wide(x), wide(y), *rule, batch_x, batch_y)

    for ours, theirs in (
        (pk.knn(*on_device, slots, **batches), expected(slots, math.inf, True)),
        (pk.ball_query(radius, slots, *on_device, sort=sort, **batches), expected(slots, radius, sort)),
    ):
        assert_equal(ours.idx, theirs[0])
        assert_equal(ours.dist2, theirs[1])
    lists, (idx, dist2) = pk.radius_search(*on_device, radius, **batches), expected(len(x), radius, False)
    assert_equal(lists.offsets.diff(), (idx >= 0).sum(1))
    assert_equal(lists.idx, idx[idx >= 0])
    assert_equal(lists.dist2, dist2[idx >= 0])


@for_all(20)
def test_dense_searches(case):
    clouds, support, centres = case.one_of(2, 1, 0), case.draw(sizes()), case.draw(sizes(0, 33))
    x, y = case.points(clouds * support, clouds * centres)
    x, y = x.view(clouds, support, 3), y.view(clouds, centres, 3)
    slots, radius, axes = case.draw(sizes(1, 65)), case.one_of(*RADII[:4]), case.one_of(1, 2, 4, 17)
    other_x, other_y = (points[..., torch.arange(axes) % 3] for points in (x, y))
    balls = pk.ball_query(radius, slots, case.put(x), case.put(y))
    three, nearest = (
        pk.three_nn(case.put(y), case.put(x)),
        pk.knn(case.put(other_x), case.put(other_y), slots),
    )
    for cloud in range(clouds):
        idx, dist2 = oracles.search(wide(x[cloud]), wide(y[cloud]), slots, radius, False)
        assert_equal(balls.idx[cloud], idx.where(idx >= 0, idx[:, :1]))
        assert_equal(balls.dist2[cloud], dist2)
        assert_equal(three.idx[cloud], oracles.search(wide(x[cloud]), wide(y[cloud]), 3)[0])
        assert_equal(nearest.idx[cloud], oracles.search(wide(other_x[cloud]), wide(other_y[cloud]), slots)[0])


@for_all(25)
def test_sampling(case):
    counts, ratio = case.draw(cloud_sizes(257)), case.one_of(0.01, 0.1, 0.3)
    clouds, starts = case.points(*counts), [case.draw(st.integers(0, max(n - 1, 0))) for n in counts]
    picks = pk.furthest_point_sample(
        case.put(torch.cat(clouds)),
        ratio=ratio,
        batch=case.put(case.batch(counts)),
        batch_size=len(counts),
        start=torch.tensor(starts),
    )
    expected = []
    for cloud, start, first_row in zip(clouds, starts, itertools.accumulate([0, *counts]), strict=False):
        local = oracles.furthest_point_sample(
            wide(cloud), math.ceil(Fraction(str(ratio)) * len(cloud)), start
        )
        expected.append(torch.where(local < 0, -1, local + first_row))
    assert_equal(picks, torch.cat(expected))


def indexed_features(case):
    rows, channels, lead = case.draw(sizes(0, 65)), case.draw(sizes(0, 65)), case.one_of((), (1,), (2,))
    features = torch.randn((*lead, channels, rows) if lead else (rows, channels)).to(case.draw(floats))
    return features, case.indices(rows, *lead, case.draw(sizes(0, 33)), case.draw(sizes(0, 9)))


@for_all(30)
def test_grouping(case):
    features, idx = indexed_features(case)
    assert_same_with_gradients(
        case,
        lambda f: pk.grouping_operation(f, case.put(idx)),
        lambda f: oracles.group(f, idx),
        [features],
        idx.numel(),
    )
    rows = idx.flatten(-2)
    assert_equal(pk.gather_operation(case.put(features), case.put(rows)), oracles.group(features, rows))


@for_all(30)
def test_interpolation(case):
    features, idx = indexed_features(case)
    assert_same_with_gradients(
        case,
        lambda f, w: pk.three_interpolate(f, case.put(idx), w),
        lambda f, w: oracles.interpolate(f, idx, w),
        [in_eighths(features), in_eighths(torch.rand(idx.shape)).to(features.dtype)],
        idx.numel() + features.numel(),
    )


@for_all(15)
def test_knn_interpolation(case):
    x, y, batch_x, batch_y = packed_pair(case)
    features, k = torch.rand(len(x), 3).to(case.draw(floats)), case.one_of(1, 3, 9)
    idx, dist2 = oracles.search(wide(x), wide(y), k, batch_x=batch_x, batch_y=batch_y)
    out = pk.knn_interpolate(
        *map(case.put, (features, x, y)), k, batch_x=case.put(batch_x), batch_y=case.put(batch_y)
    )
    weight = (idx >= 0) / dist2.double().clamp(1e-16, torch.finfo(dist2.dtype).max)
    weight = (weight / weight.sum(1, keepdim=True)).nan_to_num()
    assert_rounded(out, oracles.interpolate(features.double(), idx, weight), features.dtype)


@for_all(30)
def test_scatter(case):
    rows, size, reduce = case.draw(sizes()), case.draw(sizes(1, 33)), case.one_of("sum", "mean", "max", "min")
    features = (torch.randn(rows, case.draw(sizes(1, 65))) * 4).round().to(case.draw(floats))  # with ties
    index = case.indices(size, rows)
    assert_same_with_gradients(
        case,
        lambda f: pk.scatter(f, case.put(index), size, reduce),
        lambda f: oracles.scatter(f, index, size, reduce),
        [features],
        rows + 1,
    )


@for_all(25)
def test_voxelize(case):
    counts = case.draw(cloud_sizes(257))
    [points], batch = case.points(sum(counts)), case.batch(counts)
    size, origin = case.one_of(0.1, 0.25, 1e-9 / 2, 1e3), case.one_of(0.0, -0.3, 1.0)
    cells = np.floor((points.double().numpy() - origin) / size)
    points = points.masked_fill(torch.from_numpy((cells < -(2**31)) | (cells >= 2**31)), math.inf)
    kept = np.flatnonzero(points.isfinite().all(1))
    sites = np.column_stack([batch, cells])[kept]
    coords, first, inverse, members = np.unique(sites, True, True, True, axis=0)
    voxels = pk.voxelize(case.put(points), size, batch=case.put(batch), origin=origin)
    assert voxels.coords.tolist() == coords.tolist()
    assert (voxels.first.tolist(), voxels.counts.tolist()) == (kept[first].tolist(), members.tolist())
    assert voxels.inverse[kept].tolist() == inverse.flatten().tolist()
    assert (voxels.inverse == -1).sum() == len(points) - len(kept)


@for_all(15)
def test_chamfer(case):
    counts, skip_zeros = [case.draw(cloud_sizes(65)) for _ in range(2)], case.one_of(False, True)
    clouds = [torch.randn(sum(n), 3).double() * (torch.rand(sum(n), 1) > 0.2 * skip_zeros) for n in counts]
    batch1, batch2 = map(case.batch, counts)

    def ours(a, b):
        batches = {"batch1": case.put(batch1), "batch2": case.put(batch2)}
        return pk.chamfer_dist(a, b, skip_zeros, **batches, batch_size=3, reduction="none")

    def plain(a, b):
        pairs = [(a[(batch1 == i) & a.any(1)], b[(batch2 == i) & b.any(1)]) for i in range(3)]
        tables = [(p[:, None] - q).square().sum(2) for p, q in pairs]
        return torch.stack([t.amin(0).mean() + t.amin(1).mean() if t.numel() else t.sum() for t in tables])

    assert_same_with_gradients(case, ours, plain, clouds, 256)


@for_all(15)
def test_gridding(case):
    scale, count = case.one_of(1, 2, 3), case.draw(sizes(0, 65))
    points = case.points(2 * count)[0].double().view(2, count, 3) * case.one_of(1, -1.5)
    vertices = torch.cartesian_prod(*[torch.arange(-scale, scale)] * 3)
    hats = (1 - (points[:, :, None] * scale - vertices).abs()).clamp(min=0).prod(3).nan_to_num()
    expected = (hats * points.any(2, keepdim=True)).sum(1)
    torch.testing.assert_close(pk.gridding(case.put(points), scale).cpu(), expected, rtol=0, atol=1e-12)


@for_all(15)
def test_cubic_feature_sampling(case):
    side, reach = case.one_of(1, 2, 5), case.one_of(1, 2)
    points = case.points(case.draw(sizes(0, 17)))[0].double() * case.one_of(1, -1.5)
    cubes = torch.randn(case.draw(sizes(1, 9)), side, side, side).to(case.draw(floats))
    expected = cubes.new_zeros(len(points), (2 * reach) ** 3, len(cubes))
    for row, cell in enumerate(((points + 1) * side / 2).floor().tolist()):
        for slot, step in enumerate(itertools.product(range(1 - reach, 1 + reach), repeat=3)):
            vertex = np.add(cell, step)
            if ((vertex >= 0) & (vertex < side)).all():
                expected[row, slot] = cubes[(..., *vertex.astype(int))]
    assert_equal(pk.cubic_feature_sampling(case.put(points[None]), case.put(cubes[None]), reach)[0], expected)


@for_all(10)
def test_region_grow_finds_connected_components(case):
    counts, radius = case.draw(cloud_sizes(33)), case.one_of(0.1, 0.3)
    [points], batch, labels = case.points(sum(counts)), case.batch(counts), torch.randint(3, (sum(counts),))
    dist2 = oracles.squared_distances(wide(points), wide(points))
    joined = torch.from_numpy(dist2 <= np.square(dist2.dtype.type(radius)))
    joined &= (labels == labels[:, None]) & (batch == batch[:, None]) & (labels != 1)
    for _ in range(6):  # each squaring doubles the length of the paths
        joined = joined.float() @ joined.float() > 0
    expected = {tuple(row.nonzero()[:, 0].tolist()) for row in joined if row.sum() >= 2}
    clusters = pk.region_grow(*map(case.put, (points, labels, batch)), [1], 33, radius, 2)
    assert sorted(tuple(sorted(cluster.tolist())) for cluster in clusters) == sorted(expected)


@for_all(10)
def test_instance_iou(case):
    counts = case.draw(cloud_sizes(33))
    batch, ids = case.batch(counts), torch.randint(-1, 4, (sum(counts),))
    proposals = [torch.randperm(len(ids))[:size] for size in (0, 1, 5, 40)]
    truths = [
        (cloud, set(((batch == cloud) & (ids == instance)).nonzero()[:, 0].tolist()))
        for cloud in range(len(counts))
        for instance in range(1, max([0, *ids[batch == cloud].tolist()]) + 1)
    ]
    expected = [
        [
            len(truth & {*rows}) / len(truth | {*rows}) if rows and batch[rows[0]] == cloud else 0.0
            for cloud, truth in truths
        ]
        for rows in map(torch.Tensor.tolist, proposals)
    ]
    iou = pk.instance_iou(list(map(case.put, proposals)), case.put(ids), case.put(batch))
    assert_equal(iou, torch.tensor(expected))
