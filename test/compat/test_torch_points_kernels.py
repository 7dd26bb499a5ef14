"""Where torch-points-kernels' conventions differ from the native ones."""

import pytest
import torch

import points_kernels
from compat.point_oracles import count_hits
from points_kernels.compat import torch_points_kernels as tp
from points_kernels.compat.torch_points_kernels import points_cpu
from points_kernels.compat.torch_points_kernels.cubic_feature_sampling import CubicFeatureSamplingFunction
from support import oracles
from support.clouds import assert_equal, batch_of

RADIUS = 0.25


def expected_balls(x, y, slots, sort, **batches):
    """The oracle's table, as wide as the fullest ball if `slots` is not positive."""
    idx, dist2 = oracles.search(x, y, slots if slots > 0 else len(x), RADIUS, sort, **batches)
    width = slots if slots > 0 else int((idx >= 0).sum(1).max())
    assert (idx[:, 0] < 0).any(), "no ball is empty"
    return idx[:, :width], dist2[:, :width].float()


def densely_padded(idx):
    return torch.tensor([[i if i >= 0 else max(row[0], 0) for i in row] for row in idx.tolist()])


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("slots", [3, -1])
def test_ball_query(device, slots, sort):
    x, y = torch.rand(2, 60, 3).double(), torch.rand(2, 20, 3).double() * 1.3
    batches = {"batch_x": batch_of([60, 0, 60]), "batch_y": batch_of([20, 0, 20])}
    idx, dist2 = expected_balls(x.flatten(0, 1), y.flatten(0, 1), slots, sort, **batches)
    x, y, batch_x, batch_y = (t.to(device) for t in (x, y, *batches.values()))
    packed = tp.ball_query(
        RADIUS, slots, x.flatten(0, 1), y.flatten(0, 1), "PARTIAL_DENSE", batch_x, batch_y, sort
    )
    assert_equal(packed[0], idx)
    assert_equal(packed[1], dist2)
    dense = tp.ball_query(RADIUS, slots, x, y, sort=sort)
    assert_equal(dense[0].flatten(0, 1), densely_padded(idx.where(idx < 0, idx % 60)))
    assert_equal(dense[1].flatten(0, 1), dist2)


def test_ball_query_errors():
    x, batch = torch.rand(5, 3), torch.zeros(5, dtype=torch.int64)
    for error, message, arguments in [
        (ValueError, "mode must be", (x, x, None)),
        (ValueError, "got them in mode 'dense'", (x[None], x[None], "dense", batch, batch)),
        (ValueError, "needs both", (x, x, "partial_dense", batch)),
        (AssertionError, "3 dimensions", (x, x)),
        (AssertionError, "5 and 5 entries", (x, x, "partial_dense", batch, batch[1:])),
    ]:
        with pytest.raises(error, match=message):
            tp.ball_query(1, 2, *arguments)


def test_sampling_and_interpolation(device):
    xyz = torch.rand(2, 30, 3) * 0.01  # the original ignores points this near the origin
    picks = torch.stack([oracles.furthest_point_sample(cloud, 5) for cloud in xyz])
    xyz = xyz.to(device)
    assert_equal(tp.furthest_point_sample(xyz, 5), picks)
    assert_equal(points_cpu.fps(xyz, 5, False), picks)
    assert len({int(points_cpu.fps(xyz, 1, True)[0]) for _ in range(5)}) > 1

    dist, idx = tp.three_nn(xyz[:, :1].double(), xyz[:, 1:3].double())
    assert (dist.dtype, idx[..., 2].tolist(), dist[..., 2].tolist()) == (
        torch.float32,
        [[0]] * 2,
        [[torch.inf]] * 2,
    )
    features, weight = (torch.rand(shape).to(device).requires_grad_() for shape in [(2, 4, 2), (2, 1, 3)])
    out = tp.ThreeInterpolate.apply(features, idx.int(), weight)
    torch.testing.assert_close(out.cpu(), oracles.interpolate(features.cpu(), idx.cpu(), weight.cpu()))
    out.backward(out)
    assert weight.grad is None
    torch.testing.assert_close(points_cpu.knn_interpolate_grad(out, idx, weight, 2), features.grad)


def test_knn_and_grouping():
    x = torch.randint(9, (1, 7, 3))
    idx, dist2 = oracles.search(x[0].double(), x[0, :2].double(), 7)
    for knn in (tp.knn, points_cpu.dense_knn):
        torch.testing.assert_close(knn(x, x[:, :2], 7), (idx[None], dist2[None].float()), rtol=0, atol=0)
    assert_equal(tp.grouping_operation(x.mT, idx[None]), oracles.group(x.mT, idx[None]))
    with pytest.raises(RuntimeError, match="at most the 7 points"):
        tp.knn(x, x, 8)
    with pytest.raises(ValueError, match="at most the 7 points"):
        tp.furthest_point_sample(x, 8)
    with pytest.raises(RuntimeError, match="must not be negative"):
        tp.grouping_operation(x.mT, idx[None] - 1)


@pytest.mark.parametrize(("max_num", "sort"), [(-1, False), (-1, True), (2, True), (40, False)])
def test_points_cpu_ball_queries(max_num, sort):
    x, y = torch.rand(60, 3), torch.rand(20, 3) * 1.3
    idx, dist2 = expected_balls(x, y, max_num, sort)
    options = {"radius": RADIUS, "max_num": max_num, "sorted": sort}
    torch.testing.assert_close(points_cpu.ball_query(x, y, **options), (densely_padded(idx), dist2))
    dense = points_cpu.dense_ball_query(y.expand(2, -1, -1), x.expand(2, -1, -1), **options)
    torch.testing.assert_close([part[1] for part in dense], [densely_padded(idx), dist2])

    def edges(idx, dist2, kept):
        return torch.stack([idx[kept].clamp(min=0), kept.nonzero()[:, 0]], dim=1), dist2[kept][:, None]

    with_placeholders = (idx >= 0) | (torch.arange(idx.shape[1]) == 0)
    torch.testing.assert_close(
        points_cpu.ball_query(x, y, mode=1, **options), edges(idx, dist2, with_placeholders)
    )

    batches = batch_of([30, 30]), batch_of([8, 12])
    idx, dist2 = expected_balls(x, y, max_num, sort, batch_x=batches[0], batch_y=batches[1])
    torch.testing.assert_close(points_cpu.batch_ball_query(x, y, *batches, **options), (idx, dist2))
    torch.testing.assert_close(
        points_cpu.batch_ball_query(x, y, *batches, mode=1, **options), edges(idx, dist2, idx >= 0)
    )


def test_points_cpu_draws_each_overflowing_ball_from_torchs_generator():
    def draw():
        torch.manual_seed(1)
        return points_cpu.ball_query(torch.zeros(10, 3), torch.zeros(500, 3), 1, max_num=2)[0]

    assert_equal(draw(), draw())
    assert (draw().diff() != 0).all()
    assert draw().flatten().bincount().min() > 60  # each of the ten is expected 100 times


def test_points_cpu_with_nothing_to_find():
    some, none = torch.rand(2, 3), torch.rand(0, 3)
    assert points_cpu.ball_query(none, some, 1)[0].tolist() == [[0], [0]]
    assert points_cpu.ball_query(some, none, 1, mode=1)[0].shape == (0, 2)
    assert points_cpu.dense_ball_query(some[None], none[None], 1)[1].tolist() == [[[-1], [-1]]]


def test_clusters_grow_depth_first():
    pos = torch.tensor([0.0, -1, 1, -2, 2, 9])[:, None] * torch.tensor([1, 0, 0])
    assert tp.cluster.grow_proximity(pos, torch.zeros(6).long(), 16, 1.0, 2) == [[0, 1, 2, 4, 3]]


def test_chamfer_gridding_and_cubic_sampling():
    a, b = torch.rand(2, 9, 3).requires_grad_(), torch.rand(2, 5, 3)
    dist2 = (a[:, :, None] - b[:, None]).square().sum(3)
    torch.testing.assert_close(tp.chamfer_dist.ChamferFunction.apply(a, b), (dist2.amin(2), dist2.amin(1)))
    torch.testing.assert_close(tp.chamfer_dist(a, b), dist2.amin(2).mean() + dist2.amin(1).mean())
    with pytest.raises(ValueError, match="xyz1 must have shape"):
        tp.chamfer_dist(a[0], b[0])

    assert_equal(tp.gridding(a, 2), points_kernels.gridding(a, 2))
    assert_equal(tp.gridding.GriddingFunction.apply(a * 2, 2), tp.gridding(a, 2))
    assert tp.gridding.GriddingFunction.apply(torch.zeros(1, 1, 3), 2).sum() == 1
    cubes = torch.rand(2, 3, 4, 4, 4)
    assert_equal(CubicFeatureSamplingFunction.apply((b + 1) * 2, cubes), tp.cubic_feature_sampling(b, cubes))


def test_instance_iou_counts_a_repeated_row_twice():
    iou = tp.instance_iou([torch.tensor([0, 0, 2])], torch.tensor([1, 1, 2, 2]))
    torch.testing.assert_close(iou, torch.tensor([[2 / 3, 1 / 4]]))


@pytest.mark.parametrize("sort", [False, True])
def test_points_cpu_lists_crowded_balls_a_part_at_a_time(sort):
    x, batch = torch.rand(3000, 3), torch.arange(3000) // 1500
    with torch.profiler.profile(profile_memory=True) as profiler:
        idx, dist2 = points_cpu.batch_ball_query(x, x, batch, batch, 2, max_num=8, sorted=sort)
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < 8 * 3000 * 1500 / 4
    assert_equal(batch[idx], batch[:, None].expand(-1, 8))
    assert (idx.sort().values.diff() > 0).all()
    torch.testing.assert_close(dist2, (x[idx] - x[:, None]).square().sum(2))
    if sort:
        apart = (x - x[:, None]).square().sum(2) + 9 * (batch != batch[:, None])
        torch.testing.assert_close(dist2, apart.topk(8, largest=False).values)
    else:
        assert len(idx.unique()) > 2980  # each is expected eight times


def test_points_cpu_searches_padding_once_in_each_cloud(monkeypatch):
    x, batch = (torch.rand(3000, 3) + 1) * (torch.rand(3000, 1) < 0.1), torch.arange(3000) // 1500
    hits = count_hits(monkeypatch)
    actual = points_cpu.batch_ball_query(x, x, batch, batch, RADIUS, max_num=8, sorted=True)
    assert sum(hits) < 100_000  # the padding alone has over 3 million pairs
    torch.testing.assert_close(
        actual, tuple(points_kernels.ball_query(RADIUS, 8, x, x, None, batch, batch, True))
    )
