"""The graphs of the point ops, against plain oracles."""

import math

import pytest
import torch

import points_kernels as pk
from points_kernels.compat import torch_scatter
from points_kernels.ops.segments import gather_csr
from support import oracles
from support.clouds import KINDS, batch_of, with_non_finite
from support.onnx_graphs import assert_agree, exported

RADIUS = 0.2
SEARCHES = [  # as the oracle takes them
    {"slots": 5},
    {"slots": 6, "radius": RADIUS, "nearest_first": False},
    {"slots": 6, "radius": RADIUS, "inclusive": False},
]


def packed_searches(x, y, batch_x, batch_y):
    batches = {"batch_x": batch_x, "batch_y": batch_y}
    return (
        *pk.knn(x, y, 5, **batches),
        *pk.ball_query(RADIUS, 6, x, y, **batches),
        *pk.ball_query(RADIUS, 6, x, y, sort=True, inclusive=False, **batches),
    )


@pytest.fixture(scope="module")
def searches():
    example = torch.rand(30, 3), torch.rand(20, 3), batch_of([10, 20]), batch_of([5, 15])
    return exported(packed_searches, example, ["n", "m", "n", "m"])


def assert_searches_match(searches, x, y, batch_x, batch_y):
    expected = [oracles.search(x, y, batch_x=batch_x, batch_y=batch_y, **rule) for rule in SEARCHES]
    assert_agree(searches(x, y, batch_x, batch_y), [part for pair in expected for part in pair], 0)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "georeferenced"])
def test_packed_searches_are_exact(searches, kind):
    batch_x, batch_y = batch_of([700, 0, 3, 0, 200]), batch_of([400, 10, 70, 0, 129])
    assert_searches_match(searches, KINDS[kind](903), KINDS[kind](609), batch_x * 10**12, batch_y * 10**12)


@pytest.mark.parametrize(("points", "centres"), [(0, 4), (4, 0), (0, 0), (1, 1)])
def test_searches_take_almost_nothing(searches, points, centres):
    x, y = torch.rand(points, 3) / 10, torch.rand(centres, 3) / 10
    assert_searches_match(searches, x, y, batch_of([points]), batch_of([centres]))


@pytest.mark.parametrize("batch", [[1, 0], [-1, 0]])
def test_a_batch_that_does_not_ascend_fails_in_the_runtime(searches, batch):
    with pytest.raises(Exception, match="batch ids must ascend"):
        searches(torch.rand(2, 3), torch.rand(2, 3), torch.tensor(batch), torch.tensor([0, 0]))


def test_dense_ops_in_float64_and_five_dimensions():
    def ops(x, y, features):
        ball, nearest = pk.ball_query(0.5, 4, x, y).idx, pk.knn(x, y, 3)
        carried = pk.three_interpolate(features, nearest.idx, nearest.dist2)
        return (
            pk.furthest_point_sample(x, 7, start=1),
            ball,
            *nearest,
            pk.grouping_operation(features, ball),
            carried,
        )

    def inputs(clouds, points, centres):
        x, y = (torch.rand(clouds, count, 5).double() for count in (points, centres))
        x[0, 1:-2, 4] = y[1, 0, 0] = math.nan
        return x, y, torch.randn(clouds, 2, points).double()

    run = exported(ops, inputs(2, 20, 9), ["bn", "bm", "b.n"])
    x, y, features = inputs(3, 150, 140)
    picks = torch.stack([oracles.furthest_point_sample(cloud, 7, start=1) for cloud in x])
    ball = torch.stack([oracles.search(*pair, 4, 0.5, False)[0] for pair in zip(x, y, strict=True)])
    ball = torch.where(ball < 0, ball[..., :1], ball)
    idx, dist2 = map(
        torch.stack, zip(*(oracles.search(*pair, 3) for pair in zip(x, y, strict=True)), strict=True)
    )
    expected = (
        picks,
        ball,
        idx,
        dist2,
        oracles.group(features, ball),
        oracles.interpolate(features, idx, dist2),
    )
    assert_agree(run(x, y, features), expected, 1e-14)
    with pytest.raises(Exception, match="npoint must be at most"):
        run(*inputs(2, 6, 5))


@pytest.fixture(scope="module")
def sampling():
    def ops(xyz, batch, counts, start):
        by_count = pk.furthest_point_sample(xyz, counts, batch=batch, start=start)
        return by_count, pk.furthest_point_sample(xyz, ratio=0.07, batch=batch)

    example = torch.rand(30, 3), batch_of([10, 20]), torch.tensor([2, 3]), torch.tensor([0, 1])
    return exported(ops, example, ["n", "n", "b", "b"])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "georeferenced"])
@pytest.mark.parametrize(
    ("size", "picks", "share"),
    [(700, 300, 49), (3000, 600, 210), (2100, 2100, 147)],
    ids=["in turn", "in rounds", "every point"],
)
def test_packed_sampling_is_exact(sampling, kind, size, picks, share):
    sizes, counts, starts, at_ratio = (
        [100, 0, 9, size, 5],
        [100, 2, 0, picks, 5],
        [7, 0, 0, size - 1, 2],
        [7, 0, 1, share, 1],
    )
    xyz, by_count, by_ratio = KINDS[kind](sum(sizes)), [], []
    for at, cloud in enumerate(xyz.split(sizes)):
        for found, count, start in ((by_count, counts[at], starts[at]), (by_ratio, at_ratio[at], 0)):
            own = oracles.furthest_point_sample(cloud, count, start)
            found.append(torch.where(own < 0, -1, own + sum(sizes[:at])))
    actual = sampling(xyz, batch_of(sizes), torch.tensor(counts), torch.tensor(starts))
    assert_agree(actual, [torch.cat(by_count), torch.cat(by_ratio)])


@pytest.mark.parametrize("axes", ["", "bn"], ids=["fixed", "dynamic"])
def test_dense_sampling_in_rounds_breaks_exact_ties(axes):
    grid = torch.cartesian_prod(*[torch.arange(7.0, dtype=torch.float64)] * 4)
    xyz = torch.stack([grid, grid[torch.randperm(len(grid))], grid / 0])
    run = exported(lambda xyz: pk.furthest_point_sample(xyz, 520, start=3), (xyz,), [axes])
    assert_agree(run(xyz), [torch.stack([oracles.furthest_point_sample(cloud, 520, 3) for cloud in xyz])])


def test_sampling_takes_no_points(sampling):
    by_count, by_ratio = sampling(torch.rand(0, 3), batch_of([0]), torch.tensor([2]), torch.tensor([0]))
    assert by_count.tolist() == [-1, -1] and by_ratio.tolist() == []


@pytest.mark.parametrize(
    ("counts", "start", "rule"),
    [([2], [0], "below batch_size"), ([2, 2], [0, 4], "start is out"), ([2, -1], [0, 0], "must hold counts")],
)
def test_bad_sampling_input_fails_in_the_runtime(sampling, counts, start, rule):
    with pytest.raises(Exception, match=rule):
        sampling(torch.rand(8, 3), batch_of([4, 4]), torch.tensor(counts), torch.tensor(start))


def test_scatter_and_gather():
    reductions = "sum", "mean", "max", "min"

    def ops(features, index):
        reduced = [pk.scatter(features, index, 6, reduce) for reduce in reductions]
        winners = pk.scatter(features, index, 6, "max", return_arg=True)[1]
        return *reduced, winners, pk.gather_operation(reduced[0], index)

    run = exported(ops, (torch.rand(9, 16), torch.randint(6, (9,))), ["n", "n"])
    features, index = torch.randint(-50, 50, (20_000, 16)).float(), torch.randint(-1, 5, (20_000,))
    features[100:110, 0], features[50, 1] = math.nan, math.inf
    reduced = [oracles.scatter(features, index, 6, reduce) for reduce in reductions]
    members = [(index == group).nonzero()[:, 0] for group in range(5)]
    winners = torch.stack([*(rows[features[rows].argmax(0)] for rows in members), torch.full((16,), -1)])
    assert_agree(run(features, index), [*reduced, winners, oracles.group(reduced[0], index)], 1e-6)
    assert not run(features[:0], index[:0])[2].any()
    for stray in (-2, 6):
        with pytest.raises(Exception, match="index is out of range"):
            run(features[:1], torch.tensor([stray]))


def test_segments():
    def ops(features, indptr):
        reduced = [
            torch_scatter.segment_csr(features, indptr, reduce=name) for name in ("sum", "mean", "min")
        ]
        gathered = gather_csr(reduced[2], indptr, features.shape[0])
        return *reduced, *torch_scatter.segment_max_csr(features, indptr), gathered

    run = exported(ops, (torch.rand(9, 3), torch.tensor([0, 2, 5, 9])), ["n", "s"])
    features, indptr = torch.randint(-5, 5, (60, 3)).float(), torch.tensor([2, 3, 3, 4, 20, 57])
    features[2, 0], features[3, 1], features[5:8, 2] = math.nan, -math.inf, math.nan
    assert_agree(run(features, indptr), ops(features, indptr), 1e-6)
    assert_agree(run(features[:0], indptr * 0), ops(features[:0], indptr * 0))
    for bad in (indptr.flip(0), indptr - 3, indptr + 4):
        with pytest.raises(Exception, match="indptr must ascend"):
            run(features, bad)


def test_voxelize():
    size, origin = torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64), [-4e3, 0.5, 9]
    run = exported(
        lambda xyz, batch, size: tuple(pk.voxelize(xyz, size, batch=batch, origin=origin)),
        (torch.rand(9, 3), batch_of([4, 5]), size),
        ["n", "n", ""],
    )
    xyz, batch = with_non_finite(900), batch_of([500, 0, 400])
    rows = xyz.isfinite().all(1).nonzero()[:, 0]
    cells = ((xyz.double() - torch.tensor(origin)) / size).floor()
    sites = torch.cat([batch[:, None], cells], 1)[rows].int()
    coords, voxel, counts = sites.unique(dim=0, return_inverse=True, return_counts=True)
    first = torch.stack([rows[voxel == at][0] for at in range(len(coords))])
    assert_agree(
        run(xyz, batch, size), [coords, torch.full((900,), -1).index_put((rows,), voxel), first, counts]
    )
    assert [len(part) for part in run(xyz[:0], batch[:0], size)] == [0] * 4
    with pytest.raises(Exception, match="cell is beyond int32"):
        run(xyz * 1e9, batch, size)
