import math
import pickle
from fractions import Fraction
from importlib import import_module

import pytest
import torch

from points_kernels import tiles

module = import_module("points_kernels.ops.tiles")


def oracle(xyz, size, margin, origin=(0, 0, 0)):
    """In exact arithmetic, so the tests use sizes and margins that float64 holds."""
    plan = {
        row: [Fraction(point[axis]) - Fraction(origin[axis]) for axis in range(2)]
        for row, point in enumerate(xyz.tolist())
        if all(map(math.isfinite, point))
    }
    size = Fraction(size)

    def within(point, square, gap):
        return all(at * size - gap <= x < (at + 1) * size + gap for x, at in zip(point, square, strict=True))

    result = []
    for square in sorted({(x // size, y // size) for x, y in plan.values()}):
        rows = [row for row, point in plan.items() if within(point, square, margin)]
        result.append((rows, [within(plan[row], square, 0) for row in rows]))
    return result


def as_lists(sequence):
    return [(rows.tolist(), inside.tolist()) for rows, inside in sequence]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 64)


@pytest.mark.parametrize("margin", [0, 1, 2.5, 4, 5, 11, math.inf])
def test_equals_a_test_of_every_point_against_every_square(device, margin):
    xyz = torch.randint(-24, 24, (150, 3)) / 2  # many lie on an edge
    xyz[3, 0], xyz[70, 1], xyz[71, 2], xyz[9, :2] = math.nan, math.inf, -math.inf, 1e8
    assert as_lists(tiles(xyz.to(device), 5, margin)) == oracle(xyz, 5, margin)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.int64])
def test_takes_any_dtype_and_strides_and_leaves_them_intact(dtype):
    xyz = (torch.randn(3, 200) * 4).to(dtype).T[::2]
    before = xyz.clone()
    assert as_lists(tiles(xyz, 3, 0.75, origin=(1, -0.5, 9))) == oracle(before, 3, 0.75, (1, -0.5, 9))
    assert torch.equal(xyz, before)


def test_map_coordinates_keep_their_precision(device):
    xyz = torch.rand(150, 3, dtype=torch.float64) + torch.tensor([7e5, 6.26e6, 90])
    assert as_lists(tiles(xyz.to(device), 0.25, 0.0625)) == oracle(xyz, 0.25, 0.0625)


@pytest.mark.parametrize("margin", [0, 0.1, 0.3])
def test_rounding_puts_no_point_inside_two_tiles_or_none(margin):
    xyz = torch.arange(-60, 60, dtype=torch.float64)[:, None].expand(-1, 3) / 10
    parts = list(tiles(xyz, 0.1, margin))
    assert torch.cat([rows[inside] for rows, inside in parts]).sort().values.tolist() == list(range(120))
    assert all(inside.all() for _, inside in parts) == (margin == 0)


@pytest.mark.parametrize("xyz", [torch.empty(0, 3), torch.full((5, 3), math.nan)])
def test_a_cloud_without_finite_points_has_no_tiles(device, xyz):
    result = tiles(xyz.to(device), 1, 1)
    assert len(result) == 0 and list(result) == [] and list(result[1::2]) == []


def test_is_a_sequence_that_slices_and_pickles():
    xyz = torch.rand(100, 3, requires_grad=True)
    result, expected = tiles(xyz, 0.25, 0.125), oracle(xyz, 0.25, 0.125)
    for part in slice(1, None, 2), slice(None, None, -3), slice(40, 50):
        assert as_lists(result[part]) == expected[part]
    assert as_lists([result[-1], result[2:][1]]) == [expected[-1], expected[3]]
    assert as_lists(pickle.loads(pickle.dumps(result))) == expected
    assert (result[0].rows.dtype, result[0].inside.dtype) == (torch.int64, torch.bool)
    with pytest.raises(IndexError):
        result[len(expected)]


def test_a_tile_does_not_look_at_the_cloud_again():
    xyz = torch.rand(100, 3)
    result, expected = tiles(xyz, 0.25, 0.125), oracle(xyz, 0.25, 0.125)
    xyz.zero_()
    assert as_lists(result) == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "size must be finite and above 0, got 0"),
        ((-1,), ValueError, "size must be finite and above 0"),
        ((math.nan,), ValueError, "size must be finite and above 0"),
        ((math.inf,), ValueError, "size must be finite and above 0"),
        (("1",), TypeError, "size must be a number"),
        ((1, -1), ValueError, "margin must be at least 0"),
        ((1, math.nan), ValueError, "margin must be at least 0"),
        ((1e-9,), ValueError, r"a point is 1e\+09 squares of size 1e-09 from the origin"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=f"tiles: {message}"):
        tiles(torch.ones(4, 3), *arguments)


def test_a_dense_batch_is_refused():
    with pytest.raises(ValueError, match=r"tiles: xyz must have shape \[N, 3\]"):
        tiles(torch.ones(2, 4, 3), 1)


def test_over_a_million_tiles_are_refused(monkeypatch):
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"tiles: size 0\.5 would make 1,000,001 tiles"):
        tiles(torch.arange(1_000_001)[:, None].expand(-1, 3), 0.5)
