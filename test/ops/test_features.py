"""Gathering, grouping and interpolation."""

import math

import pytest
import torch

from points_kernels import gather_operation, grouping_operation, knn_interpolate, three_interpolate
from support import oracles
from support.clouds import FLOATS, assert_equal, assert_rounded, batch_of

LAYOUTS = pytest.mark.parametrize("dense", [True, False], ids=["dense", "packed"])
SIZES = pytest.mark.parametrize(
    ("channels", "points", "queries", "k"), [(1, 1, 1, 1), (3, 50, 33, 5), (37, 70, 129, 3)]
)


def indexed(dense, channels, points, *per_cloud):
    features = torch.randn((2, channels, points) if dense else (points, channels))
    return features, torch.randint(-1, points, (2, *per_cloud) if dense else per_cloud)


def assert_matches(op, oracle, device, features, idx, *weight):
    """The value and every gradient, each in its own dtype, against the oracle in float64."""
    ours = [t.to(device, copy=True).requires_grad_() for t in (features, *weight)]
    exact = [t.to(torch.float64, copy=True).requires_grad_() for t in (features, *weight)]
    out, expected = op(ours[0], idx.to(device), *ours[1:]), oracle(exact[0], idx, *exact[1:])
    assert_rounded(out, expected, features.dtype)
    grad = torch.randn(out.shape).to(out.dtype)
    out.backward(grad.to(device))
    expected.backward(grad.double())
    for mine, theirs in zip(ours, exact, strict=True):
        assert_rounded(mine.grad, theirs.grad, mine.dtype)


@LAYOUTS
@SIZES
@pytest.mark.parametrize("dtype", FLOATS)
def test_grouping(device, dense, channels, points, queries, k, dtype):
    features, idx = indexed(dense, channels, points, queries, k)
    assert_matches(grouping_operation, oracles.group, device, features.to(dtype), idx.int())


@LAYOUTS
@pytest.mark.parametrize("dtype", FLOATS)
def test_gathering_distinct_points(device, dense, dtype):
    features, _ = indexed(dense, 19, 40)
    idx = torch.randperm(41)[:30] - 1
    assert_matches(
        gather_operation, oracles.group, device, features.to(dtype), idx.expand(2, 30) if dense else idx
    )


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_gathering_integers_is_exact(device, dense, dtype):
    features, idx = indexed(dense, 3, 20, 35_000 if dense else 50)
    features = torch.randint_like(features, torch.iinfo(dtype).max, dtype=dtype)
    assert_equal(gather_operation(features.to(device), idx.to(device)), oracles.group(features, idx))


@LAYOUTS
@SIZES
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [*zip(FLOATS, FLOATS, strict=True), (torch.float16, torch.float32), (torch.float32, torch.float64)],
)
def test_interpolation(device, dense, channels, points, queries, k, dtype, weight_dtype):
    features, idx = indexed(dense, channels, points, queries, k)
    weight = torch.randn(idx.shape).to(weight_dtype)
    assert_matches(three_interpolate, oracles.interpolate, device, features.to(dtype), idx, weight)


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_half_gradients_meet_without_stalling(device, dense, dtype):
    features, idx = indexed(dense, 2, 1, 200, 32)
    features = features.to(device, dtype).requires_grad_()
    grouping_operation(features, torch.zeros_like(idx, device=device)).sum().backward()
    assert (features.grad == 6400).all()


@LAYOUTS
def test_missing_neighbours_ignore_non_finite_values(device, dense):
    features, idx = (t.to(device) for t in indexed(dense, 3, 4, 5, 3))
    features, idx = (features * math.nan).requires_grad_(), torch.full_like(idx, -1)
    weight = torch.full(idx.shape, math.nan, device=device, requires_grad=True)
    out = three_interpolate(features, idx, weight)
    out.backward(torch.full_like(out, math.inf))
    for tensor in (out, grouping_operation(features, idx), features.grad, weight.grad):
        assert (tensor == 0).all()


@LAYOUTS
@pytest.mark.parametrize("sizes", [(0, 4, 5, 3), (2, 0, 5, 3), (2, 4, 0, 3), (2, 4, 5, 0)])
def test_empty_input(device, dense, sizes):
    channels, points, *per_cloud = sizes
    features = torch.randn((2, channels, points) if dense else (points, channels))
    idx = torch.full((2, *per_cloud) if dense else per_cloud, -1)
    assert_matches(grouping_operation, oracles.group, device, features, idx)
    assert_matches(three_interpolate, oracles.interpolate, device, features, idx, torch.rand(idx.shape))


@pytest.mark.parametrize("dtype", FLOATS)
def test_knn_interpolate_packed(device, dtype):
    batch_x, batch_y = batch_of([30, 0, 2]), batch_of([20, 3, 6])
    x, y, features = torch.rand(32, 3).double(), torch.rand(29, 3).double(), torch.randn(32, 5).to(dtype)
    y[0], y[1] = x[4], math.nan
    idx, dist2 = oracles.search(x, y, 4, batch_x=batch_x, batch_y=batch_y)
    weight = torch.where(idx < 0, 0, 1 / dist2.clamp(min=1e-16))
    weight = (weight / weight.sum(1, keepdim=True)).nan_to_num()
    x, y, batch_x, batch_y = (t.to(device) for t in (x, y, batch_x, batch_y))

    def op(features, _):
        return knn_interpolate(features, x, y, 4, batch_x=batch_x, batch_y=batch_y)

    assert_matches(
        op, lambda features, idx: oracles.interpolate(features, idx, weight), device, features, idx
    )


def test_knn_interpolate_dense_equals_packed(device):
    features, x, y = (torch.rand(shape, device=device) for shape in [(2, 5, 30), (2, 30, 3), (2, 40, 3)])
    expected = torch.stack([knn_interpolate(f.T, a, b).T for f, a, b in zip(features, x, y, strict=True)])
    torch.testing.assert_close(knn_interpolate(features, x, y), expected)


F, IDX = torch.rand(2, 3, 5), torch.zeros(2, 4, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: grouping_operation(F, IDX + 5), ValueError, "grouping_operation: idx .* 5 rows, got 5"),
        (
            lambda: grouping_operation(F, IDX[:1]),
            ValueError,
            r"idx must have shape \[2, M, K\], got \[1, 4, 3\]",
        ),
        (
            lambda: grouping_operation(F, IDX.float()),
            TypeError,
            "grouping_operation: idx .* got torch.float32",
        ),
        (lambda: gather_operation(F, IDX[..., 0] - 2), ValueError, "gather_operation: idx .* got -2"),
        (lambda: gather_operation(F[0], torch.tensor([2**63 - 1])), ValueError, "got 9223372036854775807"),
        (lambda: gather_operation(F[0], torch.tensor([-(2**63)])), ValueError, "got -9223372036854775808"),
        (
            lambda: gather_operation(F[0, 0], IDX[0, 0]),
            ValueError,
            r"features .* \[B, C, N\] or \[N, C\], got \[5\]",
        ),
        (lambda: three_interpolate(F, IDX + 9, IDX.float()), ValueError, "three_interpolate: idx .* got 9"),
        (lambda: three_interpolate(F, IDX, F), ValueError, r"three_interpolate: weight .* \[2, 4, 3\]"),
        (lambda: three_interpolate(F.long(), IDX, IDX.float()), TypeError, "features .* got torch.int64"),
        (lambda: knn_interpolate(F, IDX, IDX), ValueError, r"knn_interpolate: features .* \[2, C, 4\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
