"""Sparse ops against plain statements of them, and the symmetries of convolution.

Values are small whole numbers wherever that makes every sum exact, so that results must be equal.
"""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from points_kernels import sparse
from points_kernels.sparse import SparseTensor, conv3d, conv_transpose3d
from support import oracles
from support.clouds import assert_equal, assert_rounded, voxel_coords
from support.strategies import floats, for_all, per_axis, sizes, st

pytestmark = pytest.mark.filterwarnings("ignore:.*duplicate coordinates")


def whole(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


def sites(case, most=129, *, repeats=False, shifts=(0, 2**31 - 30, 30 - 2**31)):
    """In clouds 0 and 2, maybe at an end of int32."""
    coords = voxel_coords(case.draw(sizes(0, most)), side=5).long() * torch.tensor([2, 1, 1, 1])
    coords[:, case.one_of(1, 2, 3)] += case.one_of(*shifts)
    if repeats and len(coords) and case.one_of(False, True):
        return coords[torch.randint(len(coords), (len(coords),))]
    return coords


def window(case):
    size = case.draw(per_axis(1, 3))
    stride = case.draw(st.one_of(st.just((1, 1, 1)), per_axis(1, 3)))
    return size, {
        "stride": stride,
        "padding": case.draw(per_axis(0, 2)),
        "dilation": case.draw(per_axis(1, 2)),
    }


def first_rows(coords):
    return {tuple(site): row for row, site in reversed(list(enumerate(coords.tolist())))}


def rows_read(coords, outputs, size, stride, padding, dilation):
    """`[outputs, taps]`: the input row that each tap reads, or -1."""
    if size == stride == (1, 1, 1) and not any(padding) and outputs is coords:
        return torch.arange(len(coords))[:, None]
    taps = torch.tensor(list(itertools.product([0], *map(range, size))))
    offsets = taps * torch.tensor([0, *dilation]) - torch.tensor([0, *padding])
    wanted, row_at = (outputs * torch.tensor([1, *stride]))[:, None] + offsets, first_rows(coords)
    rows = [row_at.get(tuple(site), -1) for site in wanted.view(-1, 4).tolist()]
    return torch.tensor(rows, dtype=torch.int64).view(len(outputs), len(taps))


def output_sites(coords, stride):
    return coords if stride == (1, 1, 1) else (coords // torch.tensor([1, *stride])).unique(dim=0)


def tensor(case, feats, coords, stride=1):
    return SparseTensor(case.put(feats), case.put(coords), stride)


@for_all(25)
def test_convolution(case):
    coords, (size, moves), dtype = sites(case, repeats=True), window(case), case.draw(floats)
    groups = case.one_of(1, 1, 2, 9)
    width, outputs = (case.draw(sizes(1, 65 // groups)) for _ in range(2))
    inputs = (
        whole(len(coords), groups * width),
        whole(*size, width, groups * outputs),
        whole(groups * outputs),
    )
    ours = [case.put(t.to(dtype)).requires_grad_() for t in inputs]
    out = conv3d(SparseTensor(ours[0], case.put(coords)), *ours[1:], groups=groups, **moves)

    feats, weight, bias = exact = [t.double().requires_grad_() for t in inputs]
    expected_sites = output_sites(coords, moves["stride"])
    seen = oracles.group(feats, rows_read(coords, expected_sites, size, **moves)).unflatten(
        2, (groups, width)
    )
    by_group = weight.flatten(0, 2).unflatten(2, (groups, outputs))
    expected = torch.einsum("ntgi,tigo->ngo", seen, by_group).flatten(1) + bias
    assert_equal(out.coords, expected_sites.int())
    assert_equal(out.feats, expected.to(dtype))
    grad = whole(*expected.shape)
    out.feats.backward(case.put(grad.to(dtype)))
    expected.backward(grad.double())
    for mine, theirs in zip(ours, exact, strict=True):
        assert_equal(mine.grad, theirs.grad.to(dtype))


def by_site(x):
    return dict(zip(map(tuple, x.coords.tolist()), x.feats.tolist(), strict=True))


@for_all(12)
def test_convolution_ignores_row_order_translation_and_batch_mates(case):
    coords, (size, moves) = sites(case, 65, shifts=[0]), window(case)
    feats, weight = whole(len(coords), 3), case.put(whole(*size, 3, 2))
    mode, stride = case.one_of("plain", "expand", "generative"), torch.tensor([0, *moves["stride"]])

    def convolved(feats, coords):
        x = tensor(case, feats, coords, moves["stride"])
        if mode == "generative":
            return conv_transpose3d(x, weight, generative=True, **moves)
        return conv3d(x, weight, expand=mode == "expand", **moves)

    expected, order, own = by_site(convolved(feats, coords)), torch.randperm(len(coords)), coords[:, 0] == 2
    assert by_site(convolved(feats[order], coords[order])) == expected
    assert by_site(convolved(feats[own], coords[own])) == {at: f for at, f in expected.items() if at[0] == 2}
    steps = torch.tensor([0, *case.draw(per_axis(-(2**29), 2**29))])
    before, after = (steps, steps * stride) if mode == "generative" else (steps * stride, steps)
    moved = convolved(feats, coords + before)
    assert by_site(SparseTensor(moved.feats.cpu(), moved.coords.cpu() - after)) == expected


@for_all(15)
def test_the_transpose_is_the_adjoint(case):
    coords, (size, moves) = sites(case), window(case)
    x, weight = tensor(case, whole(len(coords), 3), coords), case.put(whole(*size, 3, 5))
    forward = conv3d(x, weight, expand=case.one_of(False, True), **moves)
    y = forward.with_feats(case.put(whole(*forward.feats.shape)))
    back = conv_transpose3d(y, weight.mT, target=x, **moves)
    assert (forward.feats * y.feats).sum() == (x.feats * back.feats).sum()


@for_all(15)
def test_pooling(case):
    coords, (size, moves) = sites(case, 65, repeats=True), window(case)
    feats = torch.randn(len(coords), case.draw(sizes(1, 17))).to(case.draw(floats))
    x, expected_sites = tensor(case, feats, coords), output_sites(coords, moves["stride"])
    rows = rows_read(coords, expected_sites, size, moves["stride"], moves["padding"], (1, 1, 1))
    seen, present = oracles.group(feats.double(), rows), (rows >= 0)[..., None]
    for layer, expected in (
        (sparse.MaxPool3d, seen.where(present, -math.inf).amax(1).nan_to_num(neginf=0)),
        (sparse.AvgPool3d, seen.sum(1) / present.sum(1).clamp(min=1)),
    ):
        out = layer(size, moves["stride"], moves["padding"])(x)
        assert_equal(out.coords, expected_sites.int())
        assert_rounded(out.feats, expected, feats.dtype)
    reduce = case.one_of("sum", "mean", "max", "min")
    expected = oracles.scatter(feats.double(), coords[:, 0], 4, reduce)
    assert_rounded(sparse.global_pool(x, reduce, 4), expected, feats.dtype)


@for_all(15)
def test_union_prune_and_to_dense(case):
    dtype, shift, grids, tensors = case.draw(floats), case.one_of(0, 2**31 - 30), [], []
    origin = torch.tensor([0, -3, -2, -4]) + shift * torch.tensor([0, 1, 1, 1])
    for _ in range(2):
        cells = sites(case, repeats=True, shifts=[0]) + torch.tensor([0, 3, 2, 4])
        feats, keep = whole(len(cells), 3, dtype=dtype), torch.rand(len(cells)) < case.one_of(1, 0.5, 0)
        tensors.append(sparse.prune(tensor(case, feats, cells + origin), case.put(keep)))
        grids.append(torch.zeros(3, 5, 6, 7, 3).index_put(tuple(cells[keep].T), feats[keep].float(), True))
    total = sparse.union(*tensors)
    assert total.coords.tolist() == sorted(map(list, by_site(tensors[0]) | by_site(tensors[1])))
    assert_equal(sparse.to_dense(total, (5, 6, 7), origin[1:], 3), sum(grids).movedim(4, 1).to(dtype))


@for_all(15)
def test_devoxelize(case):
    coords, stride = sites(case, repeats=True, shifts=[0]), case.draw(per_axis(1, 2))
    feats = torch.randn(len(coords), 3).to(case.draw(floats))
    count = case.draw(sizes(0, 65))
    points = case.points(count)[0].double() * case.one_of(1, -2)
    points = points.masked_fill(points.abs() > 1e8, math.nan)
    batch, read = torch.randint(4, (count,)).sort().values, list(first_rows(coords).values())
    u = (points - 0.25) / (0.5 * torch.tensor(stride)) - 0.5
    hats = (1 - (u[:, None] - coords[read, 1:]).abs()).clamp(min=0).prod(2) * (
        batch[:, None] == coords[read, 0]
    )
    expected = (hats / hats.sum(1, keepdim=True)).nan_to_num() @ feats[read].double()
    x = tensor(case, feats, coords, stride)
    out = sparse.devoxelize(x, case.put(points), 0.5, case.put(batch), origin=0.25)
    assert_rounded(out, expected, feats.dtype, terms=4096)


@for_all(10)
def test_norms_per_cloud(case):
    coords, groups = sites(case), case.one_of(1, 2, 4)
    feats = torch.randn(len(coords), 4).double()
    x = tensor(case, feats, coords)
    for layer, count in ((sparse.GroupNorm(groups, 4).to(x.device), groups), (sparse.InstanceNorm(4), 4)):
        out = layer(x).feats.cpu()
        for rows in (coords[:, 0] == cloud for cloud in coords[:, 0].unique()):
            grouped = feats[rows].T.reshape(count, -1)
            expected = functional.layer_norm(grouped, grouped.shape[1:]).view(4, -1).T
            torch.testing.assert_close(out[rows], expected, rtol=1e-10, atol=1e-10)
