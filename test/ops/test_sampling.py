import math
from contextlib import nullcontext

import pytest
import torch

from emulator import emulated
from points_kernels import furthest_point_sample
from support import oracles
from support.clouds import KINDS, assert_equal, batch_of
from support.toolkit import package


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("points", "npoint"), [(1, 1), (65, 65), (700, 90), (5000, 60)])
def test_matches_brute_force(device, kind, points, npoint):
    xyz = torch.stack([KINDS[kind](points) for _ in range(2)])
    expected = torch.stack([oracles.furthest_point_sample(cloud, npoint) for cloud in xyz])
    assert_equal(furthest_point_sample(xyz.to(device), npoint), expected)


@pytest.mark.parametrize("kind", ["random", "lattice"])
def test_each_pick_is_farthest_by_ckdtree(device, kind):
    xyz = KINDS[kind](20_000).double()
    picks = furthest_point_sample(xyz.to(device), 40, start="random").cpu()
    for count in range(1, 40):
        gaps = package("scipy.spatial").cKDTree(xyz[picks[:count]]).query(xyz)[0]
        assert gaps[picks[count]] == pytest.approx(gaps.max(), rel=1e-12)


def test_coincident_points_never_repeat(device):
    assert furthest_point_sample(torch.ones(200, 3, device=device), 200, start=7).tolist() == [
        7,
        *range(7),
        *range(8, 200),
    ]


@pytest.mark.parametrize("amount", [{"npoint": 5}, {"ratio": 0.3}, {"ratio": 1}])
def test_packed_clouds_with_gaps_and_trailing_empties(device, amount):
    sizes, starts = [0, 70, 0, 0, 5, 131, 0], [9, 69, 0, 0, 2, 100, 0]
    xyz, expected = KINDS["non-finite"](sum(sizes)), []
    for cloud, start, first_row in zip(
        xyz.split(sizes), starts, [0, *torch.tensor(sizes).cumsum(0)], strict=False
    ):
        count = amount.get("npoint") or math.ceil(amount["ratio"] * len(cloud))
        picks = oracles.furthest_point_sample(cloud, count, start)
        expected.append(torch.where(picks < 0, -1, picks + first_row))
    batch, start = batch_of(sizes).to(device), torch.tensor(starts)
    picks = furthest_point_sample(xyz.to(device), batch=batch, batch_size=7, start=start, **amount)
    assert_equal(picks, torch.cat(expected))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_each_cloud_may_have_its_own_count(device, dtype):
    sizes, counts = [0, 70, 9, 0, 5, 2100, 8300, 0], [0, 11, 0, 2, 5, 3, 4, 0]
    xyz, expected, first_row = KINDS["non-finite"](sum(sizes)), [], 0
    for cloud, count in zip(xyz.split(sizes), counts, strict=True):
        picks = oracles.furthest_point_sample(cloud, count, 2)
        expected.append(torch.where(picks < 0, -1, picks + first_row))
        first_row += len(cloud)
    npoint, batch = torch.tensor(counts, dtype=dtype), batch_of(sizes).to(device)
    assert_equal(furthest_point_sample(xyz.to(device), npoint, batch=batch, start=2), torch.cat(expected))


def test_counts_for_one_cloud_and_for_none(device):
    xyz = torch.rand(9, 3, device=device)
    assert_equal(furthest_point_sample(xyz, torch.tensor([4])), oracles.furthest_point_sample(xyz.cpu(), 4))
    assert furthest_point_sample(xyz, torch.tensor([0])).shape == (0,)
    assert furthest_point_sample(xyz[:0], torch.empty(0, dtype=torch.int64)).shape == (0,)
    assert furthest_point_sample(xyz[None], torch.tensor(4)).shape == (1, 4)


def test_counts_are_for_packed_clouds():
    with pytest.raises(ValueError, match=r"npoint .* only for packed xyz, got \[2, 6, 3\]"):
        furthest_point_sample(torch.rand(2, 6, 3), torch.tensor([1, 2]))


def test_counts_compile_and_export():
    class Sample(torch.nn.Module):
        def forward(self, xyz, counts, batch):
            return furthest_point_sample(xyz, counts, batch=batch)

    xyz, batch = torch.rand(9, 3), batch_of([4, 0, 5])
    exported = torch.export.export(Sample(), (xyz, torch.tensor([1, 0, 2]), batch)).module()
    inputs = xyz, torch.tensor([0, 1, 5]), batch
    for traced in exported, torch.compile(Sample(), backend="aot_eager", fullgraph=True):
        assert_equal(traced(*inputs), Sample()(*inputs))


@pytest.mark.parametrize("pick_offsets", [[1, 2, 3], [-1, 0, 1], [0, 2, 1], [0, 1, 2**62], [0, 4, 5], [0, 1]])
@pytest.mark.parametrize("back_end", [nullcontext, emulated])
def test_the_op_refuses_bad_pick_offsets(back_end, pick_offsets):
    inputs = torch.rand(6, 3), torch.tensor([0, 3, 6]), torch.tensor([0, 0])
    with back_end(), pytest.raises((ValueError, RuntimeError), match=r"offset|npoint must be at most"):
        torch.ops.points_kernels.furthest_point_sample(*inputs, 0, None, torch.tensor(pick_offsets))


@pytest.mark.parametrize("ratio", [0.0, 1.5, math.nan])
def test_the_op_allows_the_same_ratios_as_the_function(device, ratio):
    inputs = torch.rand(6, 3), torch.tensor([0, 6]), torch.tensor([0])
    with pytest.raises(ValueError, match="ratio must be above 0 and at most 1"):
        torch.ops.points_kernels.furthest_point_sample(*(part.to(device) for part in inputs), 0, ratio)


def test_number_of_clouds_follows_the_last_id(device):
    xyz, batch = torch.rand(4, 3, device=device), torch.tensor([0, 0, 2, 2], dtype=torch.int32, device=device)
    assert furthest_point_sample(xyz, 2, batch=batch).tolist() == [0, 1, -1, -1, 2, 3]
    assert furthest_point_sample(xyz, 1, batch_size=2).tolist() == [0, -1]


@pytest.mark.parametrize(
    ("ratio", "points", "picks"),
    [(0.07, 100, 7), (0.55, 200, 110), (100 / 732, 732, 100), (0.070001, 100, 8)],
)
def test_a_ratios_own_rounding_adds_no_pick(device, ratio, points, picks):
    xyz, batch = torch.rand(points, 3, device=device), torch.zeros(points, dtype=torch.int64, device=device)
    assert len(furthest_point_sample(xyz, ratio=ratio)) == picks
    assert len(furthest_point_sample(xyz, ratio=ratio, batch=batch)) == picks


def test_ratio_rounds_up(device):
    assert furthest_point_sample(torch.rand(2, 10, 3, device=device), ratio=0.25).shape == (2, 3)
    assert furthest_point_sample(torch.rand(10, 3, device=device), ratio=0.01).shape == (1,)


def test_non_finite_start_moves_to_the_first_finite_point(device):
    xyz = torch.tensor([[math.nan, 0, 0], [1, 0, 0], [0, math.inf, 0], [2, 0, 0]], device=device)
    assert furthest_point_sample(xyz, 4, start=2).tolist() == [1, 3, -1, -1]
    assert furthest_point_sample(xyz * math.nan, 2).tolist() == [-1, -1]


def test_random_start_follows_the_generator(device):
    xyz = torch.rand(40, 4, 3, device=device)

    def starts(seed):
        return (
            furthest_point_sample(xyz, 1, start="random", generator=torch.Generator().manual_seed(seed))
            .flatten()
            .tolist()
        )

    assert starts(1) == starts(1) != starts(2)
    assert set(starts(1)) == {0, 1, 2, 3}


def test_empty_input(device):
    nothing, no_ids = torch.empty(0, 3, device=device), torch.empty(0, dtype=torch.int64, device=device)
    assert furthest_point_sample(nothing.expand(2, 0, 3), 2).tolist() == [[-1, -1], [-1, -1]]
    assert furthest_point_sample(torch.empty(0, 5, 3, device=device), 2).shape == (0, 2)
    assert furthest_point_sample(torch.rand(5, 3, device=device), 0).shape == (0,)
    assert furthest_point_sample(nothing, 2, batch=no_ids).shape == (0,)
    assert furthest_point_sample(nothing, ratio=0.5, batch=no_ids, batch_size=3).shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"npoint": 7}, ValueError, "npoint .* 6 points .* got 7"),
        ({"npoint": 2**30}, ValueError, "npoint .* 6 points"),
        ({"npoint": -1}, ValueError, "npoint .* got -1"),
        ({"npoint": 2.0}, TypeError, "npoint must be an int, got float"),
        ({"npoint": torch.tensor([1.0])}, TypeError, "npoint .* got torch.float32"),
        ({"npoint": torch.tensor([[1]])}, ValueError, r"npoint .* got \[1, 1\]"),
        ({"npoint": torch.tensor([-1])}, ValueError, "npoint .* got -1"),
        ({"npoint": torch.tensor([1]), "batch_size": 2}, ValueError, r"npoint .* \[2\], got \[1\]"),
        ({"npoint": torch.tensor([1]), "batch": batch_of([3, 3])}, ValueError, "batch must stay below"),
        ({"npoint": torch.tensor([1, 4]), "batch": batch_of([3, 3])}, ValueError, "npoint .* cloud 1, got 4"),
        ({}, ValueError, "either npoint or ratio"),
        ({"npoint": 1, "ratio": 0.5}, ValueError, "either npoint or ratio"),
        ({"ratio": 1.5}, ValueError, "ratio .* got 1.5"),
        ({"ratio": math.nan}, ValueError, "ratio .* got nan"),
        ({"npoint": 1, "start": 6}, ValueError, "start .* 6 points .* got 6"),
        ({"npoint": 1, "start": "first"}, ValueError, "start .* got 'first'"),
        ({"npoint": 1, "start": torch.tensor([0, 0])}, ValueError, r"start .* got \[2\]"),
        ({"npoint": 1, "batch": batch_of([3, 4])}, ValueError, r"batch .* \[6\], got \[7\]"),
        ({"npoint": 1, "batch": torch.zeros(6)}, TypeError, "batch .* got torch.float32"),
        ({"npoint": 4, "batch": batch_of([3, 3])}, ValueError, "npoint .* 3 points .* got 4"),
        ({"npoint": 1, "batch": batch_of([3, 3]).flip(0)}, ValueError, "batch must ascend"),
        ({"npoint": 1, "batch": batch_of([3, 3]) - 1}, ValueError, "batch must not be negative"),
        ({"npoint": 1, "batch": batch_of([3, 3]) << 40}, ValueError, "batch .* clouds"),
        (
            {"npoint": 1, "batch": batch_of([3, 3]), "batch_size": 1},
            ValueError,
            "batch .* batch_size 1, got 1",
        ),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"furthest_point_sample: .*{message}"):
        furthest_point_sample(torch.rand(6, 3), **arguments)


def test_a_random_start_compiles_for_any_number_of_clouds():
    def sample(xyz):
        return furthest_point_sample(xyz, 3, start="random")

    torch.compiler.reset()
    compiled = torch.compile(sample, fullgraph=True, dynamic=True, backend="eager")
    for clouds in 5, 4:
        xyz = torch.rand(clouds, 6, 3)
        picks = compiled(xyz)
        assert_equal(picks, furthest_point_sample(xyz, 3, start=picks[:, 0]))
