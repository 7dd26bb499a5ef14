import math

import pytest
import torch

from points_kernels import scatter
from support import oracles
from support.clouds import FLOATS, assert_equal, assert_rounded

REDUCTIONS = pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])


@REDUCTIONS
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "channels", "size"), [(0, 3, 2), (1, 1, 1), (40, 0, 3), (90, 5, 60), (900, 37, 50), (700, 70, 2)]
)
def test_matches_oracle_with_ties(device, reduce, dtype, rows, channels, size):
    features, index = (torch.randint(-9, 9, (rows, channels)) / 4).double(), torch.randint(-1, size, (rows,))
    ours = features.to(device, dtype, copy=True).requires_grad_()
    out = scatter(ours, index.to(device), size, reduce)
    expected = oracles.scatter(features.requires_grad_(), index, size, reduce)
    assert_rounded(out, expected, dtype)
    grad = torch.randn(out.shape).to(dtype)
    out.backward(grad.to(device))
    expected.backward(grad.double())
    assert_rounded(ours.grad, features.grad, dtype)


@REDUCTIONS
@pytest.mark.parametrize("shape", [(30,), (0,), (30, 2, 3), (30, 2, 0, 3), (0, 2, 3)])
def test_rows_of_any_shape(device, reduce, shape):
    features, index = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True),
        torch.randint(-1, 9, shape[:1]),
    )
    out = scatter(features.to(device), index.to(device), 9, reduce).cpu()
    flat = features.reshape(shape[0], math.prod(shape[1:]))
    expected = oracles.scatter(flat, index, 9, reduce).reshape(9, *shape[1:])
    torch.testing.assert_close(out, expected)
    grad = torch.randn_like(out)
    torch.testing.assert_close(*(torch.autograd.grad(y, features, grad) for y in (out, expected)))


def test_the_winners_have_the_shape_of_the_result():
    out, arg = scatter(torch.tensor([1.0, 5, 3]), torch.tensor([0, 0, 2]), 3, "max", return_arg=True)
    assert (out.tolist(), arg.tolist()) == ([5, 0, 3], [1, -1, 2])
    with pytest.raises(ValueError, match=r"features must have shape \[N\], got \[\]"):
        scatter(torch.tensor(1.0), torch.tensor([0]), 1)


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "channels", "size"), [(0, 3, 2), (40, 0, 3), (90, 19, 60), (4500, 2, 2)])
def test_return_arg_gives_each_winners_row(device, reduce, dtype, rows, channels, size):
    features, index = torch.randint(-9, 9, (rows, channels)).to(dtype), torch.randint(-1, size, (rows,))
    features[7::31, :1] = math.nan
    expected = torch.full((size, channels), -1)
    for group in index[index >= 0].unique():
        [members] = (index == group).nonzero(as_tuple=True)
        expected[group] = members[getattr(features[members].double(), reduce)(0).indices]
    ours = features.to(device, copy=True).requires_grad_()
    out, arg = scatter(ours, index.to(device), size, reduce, return_arg=True)
    assert_equal(arg, expected)
    assert_equal(out.detach(), oracles.scatter(features, index, size, reduce))
    assert out.requires_grad and not arg.requires_grad


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_return_arg_needs_an_extreme(reduce):
    with pytest.raises(ValueError, match=f"scatter: return_arg .* got '{reduce}'"):
        scatter(torch.rand(2, 3), torch.tensor([0, 0]), 1, reduce, return_arg=True)


@REDUCTIONS
def test_crowded_groups_that_start_and_end_anywhere(device, reduce):
    sizes = torch.tensor([45, 1, 31, 0, 1024, 3, 2300, 32, 64, 1100])
    index = (torch.repeat_interleave(sizes) - 1)[torch.randperm(int(sizes.sum()))]
    features = torch.randint(-300, 300, (len(index), 3)).double()
    ours = features.to(device, copy=True).requires_grad_()
    out = scatter(ours, index.to(device), 9, reduce)
    expected = oracles.scatter(features.requires_grad_(), index, 9, reduce)
    assert_rounded(out, expected, torch.float64)
    out.sum().backward()
    expected.sum().backward()
    assert_rounded(ours.grad, features.grad, torch.float64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_values_are_added_in_float32(device, dtype):
    ones, index = (
        torch.ones(6400, 2, dtype=dtype, device=device),
        torch.zeros(6400, dtype=torch.int32, device=device),
    )
    assert scatter(ones, index, 1, "sum").tolist() == [[6400, 6400]]
    assert scatter(ones * 1024, index, 1).tolist() == [[1024, 1024]]


def test_a_long_sum_does_not_drift():
    mean = scatter(torch.full((2_000_000, 1), 0.1), torch.zeros(2_000_000, dtype=torch.int64), 1)
    torch.testing.assert_close(mean, torch.tensor([[0.1]]), rtol=1e-4, atol=0)


@REDUCTIONS
def test_nan_and_infinity_propagate(device, reduce):
    features = torch.tensor(
        [[1, -math.inf, math.inf], [math.nan, -math.inf, math.inf], [2, -math.inf, math.inf]]
    )
    out = scatter(features.to(device), torch.zeros(3, dtype=torch.int64, device=device), 1, reduce)
    assert_equal(out, features[1:2])


@pytest.mark.parametrize(
    ("index", "size", "reduce", "message"),
    [
        ([0, 2], 2, "sum", "index .* 2 rows, got 2"),
        ([0, -2], 2, "max", "index .* got -2"),
        ([0], 2, "sum", r"index must have shape \[2\], got \[1\]"),
        ([0, 0], -1, "sum", "size .* got -1"),
        ([0, 0], 1, "median", "reduce .* got 'median'"),
    ],
)
def test_bad_input(index, size, reduce, message):
    with pytest.raises(ValueError, match=f"scatter: {message}"):
        scatter(torch.rand(2, 3), torch.tensor(index), size, reduce)
