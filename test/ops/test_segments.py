"""segment_csr and gather_csr, against a loop over the segments."""

import math
from itertools import pairwise

import pytest
import torch

from emulator import ORDERS, emulated
from points_kernels import scatter
from points_kernels.ops.segments import gather_csr, segment_csr
from support import oracles
from support.clouds import FLOATS, assert_equal, assert_rounded

REDUCTIONS = pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])

# Rows, channels and pointers.
SHAPES = {
    "no rows": (0, 3, [0, 0, 0]),
    "no channels": (9, 0, [0, 4, 9]),
    "rows of no segment": (90, 5, [3, 3, 4, 9, 9, 41, 88]),
    "wide": (40, 300, [0, 1, 7, 7, 33]),
    "mostly empty": (20, 2, [0] * 300 + [7] * 300 + [20]),
    "crowded": (4600, 2, [1, 46, 47, 78, 78, 1102, 3500, 3532, 4599]),
}


def index_of(indptr, rows):
    index = torch.full((rows,), -1)
    for segment, (begin, end) in enumerate(pairwise(indptr)):
        index[begin:end] = segment
    return index


@REDUCTIONS
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_reductions_match_the_oracle_with_ties(device, reduce, dtype, shape):
    rows, channels, indptr = SHAPES[shape]
    features = (torch.randint(-9, 9, (rows, channels)) / 4).double()
    ours = features.to(device, dtype, copy=True).requires_grad_()
    out, _ = segment_csr(ours, torch.tensor(indptr, device=device), reduce)
    expected = oracles.scatter(features.requires_grad_(), index_of(indptr, rows), len(indptr) - 1, reduce)
    assert_rounded(out, expected, dtype)
    grad = torch.randn(out.shape).to(dtype)
    out.backward(grad.to(device))
    expected.backward(grad.double())
    assert_rounded(ours.grad, features.grad, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_gathering_matches_indexing(device, dtype, shape):
    rows, channels, indptr = SHAPES[shape]
    values = torch.randn(len(indptr) - 1, channels).to(dtype)
    out = gather_csr(values.to(device), torch.tensor(indptr, device=device), rows)
    assert_equal(out, oracles.group(values, index_of(indptr, rows)))


@REDUCTIONS
def test_a_segment_that_several_tasks_share_has_one_gradient(reduce):
    indptr, features = (
        [700, 900, 2500, 2500, 2600],
        torch.randn(4000, 64, dtype=torch.float64).requires_grad_(),
    )
    out = segment_csr(features, torch.tensor(indptr), reduce)[0]
    expected = oracles.scatter(features, index_of(indptr, 4000), 4, reduce)
    grad = torch.randn_like(out)
    assert_equal(*(torch.autograd.grad(result, features, grad)[0] for result in (out, expected)))


@pytest.mark.parametrize("indptr", [[], [2]])
def test_no_segments(device, indptr):
    features = torch.ones(4, 3, device=device, requires_grad=True)
    out, _ = segment_csr(features, torch.tensor(indptr, dtype=torch.int64, device=device), "max")
    assert out.shape == (0, 3)
    assert_equal(torch.autograd.grad(out.sum(), features)[0], torch.zeros(4, 3))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
@pytest.mark.parametrize("length", [3, 100])
def test_an_extreme_must_beat_the_finite_limit(device, dtype, reduce, sign, length):
    features = torch.tensor([math.nan, -math.inf, torch.finfo(dtype).min, math.nan, 1], dtype=dtype)
    features = features.repeat_interleave(length)
    features[4 * length - 2], features[-1] = -5, math.inf
    indptr = torch.arange(6, device=device) * length
    out, winners = segment_csr(sign * features[:, None].to(device), indptr, reduce)
    assert (sign * out).flatten().tolist() == [0, 0, 0, -5, math.inf]
    assert winners.flatten().tolist() == [-1, -1, -1, 4 * length - 2, 5 * length - 1]


def test_sums_have_the_bits_of_scatter(device):
    indptr, features = [0, 3, 70, 4400, 4500], torch.randn(4500, 2).to(device)
    out, _ = segment_csr(features, torch.tensor(indptr, device=device), "sum")
    assert torch.equal(out, scatter(features, index_of(indptr, 4500).to(device), 4, "sum"))


def test_sums_do_not_depend_on_the_order_of_threads():
    features, results = torch.randn(4500, 2), []
    for order in ORDERS:
        with emulated(order):
            results.append(segment_csr(features, torch.tensor([5, 4400, 4500]), "sum")[0])
    assert all(torch.equal(results[0], other) for other in results)


def test_a_huge_segment_takes_four_launches_and_a_short_walk():
    rows = 140_000
    features = torch.ones(rows, 1)
    with emulated() as gpu:
        out, _ = segment_csr(features, torch.tensor([1, rows]), "sum")
    assert out.item() == rows - 1 and len(gpu.launches) == 4 and gpu.syncs == 0
    assert gpu.launches[-1].bytes_read < 8 * 200


BAD_POINTERS = pytest.mark.parametrize("indptr", [[-1, 5], [0, 301], [0, 290, 7, 300], [301]], ids=str)
BAD_CALLS = pytest.mark.parametrize(
    "call",
    [
        lambda indptr: segment_csr(torch.ones(300, 2), indptr, "sum"),
        lambda indptr: segment_csr(torch.ones(6, 2), indptr, "max"),
        lambda indptr: gather_csr(torch.ones(len(indptr) - 1, 2), indptr, 300),
    ],
    ids=["with runs", "without runs", "gather_csr"],
)


@BAD_CALLS
@BAD_POINTERS
def test_bad_pointers_are_refused_on_the_cpu(call, indptr):
    with pytest.raises(ValueError, match=r"_csr: indptr must ascend within 0 to \d+, got"):
        call(torch.tensor(indptr))


@BAD_CALLS
@BAD_POINTERS
def test_bad_pointers_are_device_asserts(call, indptr):
    with (
        emulated(),
        pytest.raises(RuntimeError, match=r"device assert: .*(indptr must ascend|past the last row)"),
    ):
        call(torch.tensor(indptr))
