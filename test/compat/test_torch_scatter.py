"""The torch_scatter layer, against a loop over each group."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from compat.point_oracles import either_path  # noqa: F401
from points_kernels.compat import torch_scatter as ts
from support.clouds import assert_equal

REDUCTIONS = ["sum", "mean", "min", "max", "mul"]
EXACT_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64]


def by_loop(function, src, index, dim, size):
    """`function(members, their positions)` for each group. `index` has the shape of `src`."""
    src, index = src.movedim(dim, -1), index.movedim(dim, -1)
    results = []
    for lane in np.ndindex(src.shape[:-1]):
        places = [(index[lane] == group).nonzero()[:, 0] for group in range(size)]
        results += [function(src[lane][at], at) for at in places]
    return torch.stack(results).view(*src.shape[:-1], size).movedim(-1, dim)


def reducer(reduce, rounding="floor"):
    def function(members, _):
        if reduce == "mul":
            return members.prod().to(members.dtype)
        if reduce == "sum" or not len(members):
            return members.sum().to(members.dtype)
        if reduce == "mean":
            mode = None if members.is_floating_point() else rounding
            return members.sum().div(len(members), rounding_mode=mode).to(members.dtype)
        return getattr(members, reduce)(0).values

    return function


def winner(reduce, length):
    return lambda members, at: at[getattr(members, f"arg{reduce}")()] if len(at) else torch.tensor(length)


def whole_numbers(*shape, dtype=torch.float64):
    return torch.randint(-3, 4, shape).to(dtype)


# The shape of src, dim, the shape of index, and that shape once it is lined up with src.
LAYOUTS = [
    ((9,), -1, (9,), (9,)),
    ((9, 3), 0, (9,), (9, 1)),
    ((9, 3), 0, (9, 1), (9, 1)),
    ((9, 3), 0, (9, 3), (9, 3)),
    ((2, 9), -1, (9,), (1, 9)),
    ((2, 9, 3), 1, (2, 9), (2, 9, 1)),
    ((2, 3, 7, 2), -2, (2, 1, 7, 2), (2, 1, 7, 2)),
]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_in_any_layout(device, reduce):
    for shape, dim, index_shape, lined_up in LAYOUTS:
        src, index = whole_numbers(*shape).requires_grad_(), torch.randint(4, index_shape)
        full = index.view(lined_up).expand(shape)
        expected = by_loop(reducer(reduce), src, full, dim, 5)
        actual = ts.scatter(src.to(device), index.to(device), dim, dim_size=5, reduce=reduce)
        assert actual.is_contiguous()
        assert_close(actual.cpu(), expected)
        weights = torch.randn_like(expected)
        gradients = [torch.autograd.grad(out.mul_(2).cpu(), src, weights) for out in (actual, expected)]
        assert_close(*gradients)
        if reduce in ("min", "max"):
            _, arg = getattr(ts, f"scatter_{reduce}")(src.to(device), index.to(device), dim, None, 5)
            assert_equal(arg, by_loop(winner(reduce, shape[dim]), src, full, dim, 5))


@pytest.mark.parametrize("dtype", EXACT_DTYPES, ids=str)
def test_every_form_in_every_dtype(device, dtype):
    indptr = torch.tensor([[0, 2, 2, 6, 8], [0, 4, 6, 7, 8]])
    index = torch.stack([torch.repeat_interleave(row.diff()) for row in indptr])
    src = whole_numbers(2, 8, 3, dtype=dtype)
    full = index[..., None].expand_as(src)
    values, ids, pointers = (tensor.to(device) for tensor in (src, index, indptr))
    for reduce in REDUCTIONS:
        expected = by_loop(reducer(reduce), src, full, 1, 4)
        assert_equal(ts.scatter(values, ids, 1, reduce=reduce), expected)
        if reduce == "mul":
            continue
        expected = by_loop(reducer(reduce, "trunc"), src, full, 1, 4)
        for form, groups in (("coo", ids), ("csr", pointers)):
            assert_equal(getattr(ts, f"segment_{form}")(values, groups, reduce=reduce), expected)
            named = getattr(ts, f"segment_{reduce}_{form}")(values, groups)
            if reduce in ("min", "max"):
                named, arg = named
                assert_equal(arg, by_loop(winner(reduce, 8), src, full, 1, 4))
            assert_equal(named, expected)
    assert_equal(ts.gather_coo(values[:, :4], ids), src.gather(1, full))
    assert_equal(ts.gather_csr(values[:, :4], pointers), src.gather(1, full))


def test_large_integers_and_booleans_stay_exact():
    src, index = torch.tensor([2**60 + 1, 2**60 + 2, 5]), torch.tensor([0, 0, 1])
    assert ts.scatter_add(src, index).tolist() == [2**61 + 3, 5]
    assert [part.tolist() for part in ts.scatter_max(src, index)] == [[2**60 + 2, 5], [1, 2]]
    assert ts.scatter_sum(src > 5, index).tolist() == [True, False]
    assert ts.gather_coo(torch.tensor([True, False]), index).tolist() == [True, True, False]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(("name", "sign"), [("scatter_max", 1), ("scatter_min", -1)])
def test_nan_and_the_far_infinity_never_win(device, name, sign):
    src = torch.tensor([math.nan, 2, 2, math.nan, -math.inf, math.inf, 1], requires_grad=True)
    index = torch.tensor([0, 0, 0, 1, 2, 3, 3], device=device)
    values, arg = getattr(ts, name)(sign * src.to(device), index, dim_size=5)
    assert (sign * values).tolist() == [2, 0, 0, math.inf, 0] and arg.tolist() == [1, 7, 7, 5, 7]
    assert torch.autograd.grad(sign * values.sum(), src)[0].tolist() == [0, 1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("reduce", "folded", "overwritten"),
    [
        ("sum", [9, 3, 4], [6, 0, 1]),
        ("mean", [4.5, 3, 4], [3, 0, 1]),
        ("min", [2, 3, 1], [2, 0, 1]),
        ("max", [4, 3, 3], [4, 0, 1]),
        ("mul", [24, 3, 3], None),
    ],
)
def test_out(reduce, folded, overwritten):
    src, index, indptr = torch.tensor([2.0, 4, 1]), torch.tensor([0, 0, 2]), torch.tensor([0, 2, 2, 3])
    calls = [
        (ts.scatter, index, folded),
        (ts.segment_coo, index, folded),
        (ts.segment_csr, indptr, overwritten),
    ]
    for function, groups, expected in calls[: 1 if reduce == "mul" else 3]:
        out = torch.full((3,), 3.0)
        assert function(src, groups, out=out, reduce=reduce) is out and out.tolist() == expected
        assert torch.autograd.gradcheck(
            lambda x, f=function, g=groups: f(x, g, out=torch.full_like(x, 3), reduce=reduce),
            src.double().requires_grad_(),
        )


def test_the_old_content_of_out_has_no_position():
    _, arg = ts.scatter_max(torch.tensor([2.0, 4, 3]), torch.tensor([0, 0, 2]), out=torch.full((3,), 3.0))
    assert arg.tolist() == [1, 3, 3]


def test_pointers_need_not_span_every_row(device):
    src, indptr = (
        torch.arange(12.0, device=device).view(2, 6),
        torch.tensor([[1, 3, 5], [2, 2, 4]], device=device),
    )
    assert ts.segment_csr(src, indptr).tolist() == [[3, 7], [0, 17]]
    assert ts.segment_csr(src.long(), indptr[:1], reduce="min").tolist() == [[1, 3], [7, 9]]
    out = ts.gather_csr(src[:, :2], indptr, torch.full_like(src, -1))
    assert out.tolist() == [[-1, 0, 0, 1, 1, -1], [-1, -1, 7, 7, -1, -1]]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(
    ("shape", "dim"), [((8,), 0), ((8, 3), 0), ((8, 2, 3), 0), ((2, 8), 1), ((2, 8, 3), 1)]
)
def test_one_row_of_pointers_in_any_layout(device, shape, dim):
    src, index = whole_numbers(*shape).requires_grad_(), torch.tensor([-1, 0, 0, 2, 2, 2, 3, -1])
    indptr = torch.tensor([1, 3, 3, 6, 7], dtype=torch.int32, device=device).view(*[1] * dim, -1)
    full = ts.utils.broadcast(index, src, dim)
    for reduce in REDUCTIONS[:4]:
        actual = ts.segment_csr(src.to(device), indptr, reduce=reduce)
        expected = by_loop(reducer(reduce), src, full, dim, 4)
        assert actual.is_contiguous()
        assert_close(actual.cpu(), expected)
        weights = torch.randn_like(expected)
        assert_close(*(torch.autograd.grad(out.mul_(2).cpu(), src, weights) for out in (actual, expected)))
    assert_equal(ts.segment_max_csr(src.to(device), indptr)[1], by_loop(winner("max", 8), src, full, dim, 4))
    values, full = src.detach().narrow(dim, 0, 4), full.narrow(dim, 0, 7)
    assert_equal(
        ts.gather_csr(values.to(device), indptr), values.gather(dim, full.clamp(min=0)) * (full >= 0)
    )


@pytest.mark.parametrize("reduce", REDUCTIONS[:4])
def test_pooling_by_pointers_is_one_op_each_way(reduce):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.name())
            return op(*args, **(kwargs or {}))

    src, indptr, grad, names = (
        torch.rand(6, 2, requires_grad=True),
        torch.tensor([0, 2, 6]),
        torch.rand(2, 2),
        [],
    )
    with Record():
        torch.autograd.grad(ts.segment_csr(src, indptr, reduce=reduce), src, grad)
    assert [name for name in names if name != "aten::detach"] == [
        "points_kernels::segment_csr",
        "points_kernels::gather_csr",
    ]


def test_composites(device):
    src, index = (50 * torch.randn(12, 2, dtype=torch.float64)).requires_grad_(), torch.arange(12) % 3 * 2
    arguments, full = (src.to(device), index.to(device), 0), index[:, None].expand_as(src)
    logs = src.view(4, 3, 2).log_softmax(0).view(12, 2)
    pairs = [
        (ts.scatter_softmax(*arguments), logs.exp()),
        (ts.scatter_log_softmax(*arguments), logs),
        (
            ts.scatter_logsumexp(*arguments),
            by_loop(lambda m, _: m.logsumexp(0) if len(m) else m.sum(), src, full, 0, 5),
        ),
    ]
    for unbiased in (True, False):
        count = 4 - unbiased
        spread = src.view(4, 3, 2).std(0, unbiased=unbiased) * math.sqrt(count / (count + 1e-6))
        pairs.append((ts.scatter_std(*arguments, unbiased=unbiased)[::2], spread))
    for actual, expected in pairs:
        assert_close(actual.cpu(), expected)
        weights = torch.randn_like(expected)
        assert_close(*(torch.autograd.grad(out.cpu(), src, weights, True) for out in (actual, expected)))


def test_logsumexp_accumulates_in_chunks():
    src, index = torch.tensor([-4.0, -5, -math.inf, -6, -7]), torch.tensor([0, 0, 1, 1, 0])
    out = torch.full((3,), -math.inf)
    for chunk in (slice(3), slice(3, None)):
        ts.scatter_logsumexp(src[chunk], index[chunk], out=out)
    assert_close(out, torch.stack([src[index == group].logsumexp(0) for group in range(3)]))


def test_composites_at_their_edges():
    src, index = torch.tensor([1.0, -math.inf, -math.inf], requires_grad=True), torch.tensor([0, 0, 1])
    assert ts.scatter_logsumexp(src, index).tolist() == [1, 0]
    assert_close(ts.scatter_logsumexp(src, index, out=torch.ones(2)), torch.tensor([1 + math.log(2), 1]))
    alone = ts.scatter_std(src[:1], index[:1])
    assert alone.tolist() == [0] and not torch.autograd.grad(alone, src)[0].any()
    many = ts.scatter_softmax(torch.zeros(4096, dtype=torch.bfloat16), torch.zeros(4096, dtype=torch.int64))
    assert_equal(many, torch.full((4096,), 2.0**-12, dtype=torch.bfloat16))


@pytest.mark.parametrize("reduce", REDUCTIONS[:4])
def test_nothing_to_reduce(device, reduce):
    src, none = torch.zeros(0, 3, device=device), torch.zeros(0, dtype=torch.int64, device=device)
    assert (
        ts.scatter(src, none, 0, reduce=reduce).shape
        == ts.segment_csr(src, none, reduce=reduce).shape
        == (0, 3)
    )
    assert_equal(ts.segment_coo(src, none, dim_size=2, reduce=reduce), torch.zeros(2, 3))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, i: ts.scatter(x, i, 0, reduce="median"), "reduce must be one of"),
        (lambda x, i: ts.segment_coo(x, i, reduce="mul"), "reduce must be one of"),
        (lambda x, i: ts.scatter(x, i - 1, 0), "index must be at least 0"),
        (lambda x, i: ts.scatter(x.T, i.repeat(2, 1), dim_size=2), "below 2, got 0 to 2"),
        (lambda x, i: ts.scatter(x, i), r"index must broadcast to \[3, 2\]"),
        (lambda x, i: ts.scatter(x, i, 2), "dim must be one of the 2 axes"),
        (lambda x, i: ts.scatter(x, i, 0, out=torch.zeros(3, 1)), r"out must have shape \[3, 2\]"),
        (lambda x, i: ts.segment_csr(x, i.flip(0)), "indptr must ascend"),
        (lambda x, i: ts.segment_csr(x, 2 * i), "indptr must ascend within 0 to 3"),
        (lambda x, i: ts.gather_csr(x, i), "indptr must bound the 3 entries"),
        (lambda x, i: ts.scatter_softmax(x.long(), i, 0), "floating point"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(torch.ones(3, 2), torch.arange(3))
