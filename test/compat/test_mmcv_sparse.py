"""`mmcv._ext`'s voxels and sparse convolution, against plain loops, called as mmcv's wrappers call them."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from points_kernels.compat import mmcv as ext
from support import spconv_oracle as oracle
from support.clouds import assert_equal
from support.out_calls import called, ints
from support.spconv_oracle import SHAPE, random_indices

SIZE, RANGE = torch.tensor([0.1, 0.3, 0.2]), torch.tensor([-0.3, 0, -0.2, 0.6, 0.9, 0.4])


def cell_of(point):
    """(z, y, x) in float32, or None outside the grid."""
    cell = np.floor((point[:3].float().numpy() - RANGE[:3].numpy()) / SIZE.numpy())
    return tuple(map(int, cell[::-1])) if ((cell >= 0) & (cell < (9, 3, 3))).all() else None


@pytest.mark.parametrize(("rows", "kind"), [(600, torch.float32), (600, torch.float16), (0, torch.float32)])
def test_voxelisation(device, rows, kind):
    points = (torch.randint(-8, 20, (rows, 4)) * 0.05).to(kind)  # many within rounding of a cell's face
    points[::50, 1] = torch.nan
    cells, members = list(map(cell_of, points)), {}
    for cell, point in zip(cells, points, strict=True):
        if cell and (cell in members or len(members) < 20):
            members.setdefault(cell, []).append(point)
    coors = called(device, ext.dynamic_voxelize_forward, points, SIZE, RANGE, ints(rows, 3), NDim=3)[3]
    assert list(map(tuple, coors.tolist())) == [cell or (-1, -1, -1) for cell in cells]

    blank = points.new_zeros(20, 2, 4), ints(20, 3), ints(20), torch.tensor(-1)
    options = {"max_points": 2, "max_voxels": 20, "NDim": 3, "deterministic": False}
    voxels, coors, counts, found = called(
        device, ext.hard_voxelize_forward, points, SIZE, RANGE, *blank, **options
    )[3:]
    assert list(map(tuple, coors[:found].tolist())) == list(members)
    for voxel, count, own in zip(voxels, counts, members.values(), strict=False):
        assert_equal(voxel[:count], torch.stack(own[:2]))
        assert not voxel[count:].any()


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("width", [3, 4])
def test_dynamic_scatter(device, reduce, width):
    coors = torch.randint(-1, 2, (200, width), dtype=torch.int32)
    feats = torch.randint(-5, 0, (200, 2)).double().requires_grad_()  # with ties
    cells = sorted({tuple(row) for row in coors.tolist() if min(row) >= 0})
    index = torch.tensor([cells.index(row) if row in cells else -1 for row in map(tuple, coors.tolist())])
    groups = [feats[index == voxel] for voxel in range(len(cells))]
    expected = torch.stack(
        [rows.max(0).values if reduce == "max" else getattr(rows, reduce)(0) for rows in groups]
    )
    results = ext.dynamic_point_to_voxel_forward(feats.to(device), coors.to(device), reduce)
    reduced, *numbers = (result.cpu() for result in results)
    assert_close(reduced, expected)
    assert_close(numbers, [torch.tensor(cells).int(), index.int(), index[index >= 0].bincount().int()])
    grad = torch.randn_like(expected)
    arguments = torch.ones_like(feats), grad, feats, reduced, *numbers[1:], reduce
    actual = called(device, ext.dynamic_point_to_voxel_backward, *arguments)[0]
    assert_close(actual, torch.autograd.grad(expected, feats, grad)[0])


@pytest.mark.parametrize("rows", [0, 3])
def test_dynamic_scatter_with_no_voxels(rows):
    feats = torch.rand(rows, 2)
    reduced, coors, index, counts = ext.dynamic_point_to_voxel_forward(feats, ints(rows, 3, fill=-1), "max")
    assert (reduced.shape, coors.shape, index.tolist()) == ((0, 2), (0, 3), [-1] * rows)
    arguments = torch.ones(rows, 2), reduced, feats, reduced, index, counts, "max"
    assert not called("cpu", ext.dynamic_point_to_voxel_backward, *arguments)[0].any()


def pairs_of(device, indices, window, subm=False, transposed=False):
    """Our table and counts, which it checks; the oracle's pairs; and the number of outputs."""
    ndim = indices.shape[1] - 1
    sites, shape, pairs = oracle.find_pairs(indices, *window, subm=subm, transposed=transposed)
    arguments = (
        2,
        shape,
        SHAPE[:ndim],
        *([value] * ndim for value in (*window, 0)),
        int(subm),
        int(transposed),
    )
    found, table, counts = getattr(ext, f"get_indice_pairs_{ndim}d_forward")(indices.to(device), *arguments)
    assert_equal(found, sites)
    oracle.assert_table_lists(table.transpose(0, 1), counts, pairs)
    with_grid = getattr(ext, f"get_indice_pairs_{ndim}d_backward")(indices.to(device), ints(1), *arguments)
    assert_close(with_grid, [found, table, counts])
    return (table, counts), pairs, len(sites)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("kind", "ndim", "window"),
    [
        ("regular", 3, (3, 2, 1, 1)),
        ("inverse", 3, (3, 2, 1, 1)),
        ("transposed", 2, (2, 2, 0, 1)),
        ("subm", 3, (2, 1, 0, 1)),
        ("subm", 2, (3, 1, 0, 2)),
    ],
    ids=str,
)
def test_convolution(device, kind, ndim, window, shuffled):
    indices = random_indices(ndim, shuffled=shuffled)
    table, pairs, outputs = pairs_of(device, indices, window, kind == "subm", kind == "transposed")
    inputs, flags = len(indices), (int(kind == "inverse"), int(kind == "subm"))
    if kind == "inverse":
        pairs, inputs, outputs = oracle.swapped(pairs), outputs, inputs
    if kind == "subm":
        pairs = oracle.with_own_tap(pairs, pairs.index(max(pairs, key=len)), inputs)
    features = torch.randn(inputs, 3, dtype=torch.float64, requires_grad=True)
    # With taps to spare, as when Cylinder3D shares a key.
    weight = torch.randn(*[3] * ndim, 3, 4, dtype=torch.float64, requires_grad=True)
    expected = oracle.convolve(features, weight, pairs, outputs)
    operands, grad = (features.to(device), weight.to(device)), torch.randn_like(expected)
    assert_close(ext.indice_conv_forward(*operands, *table, outputs, *flags).cpu(), expected)
    grads = ext.indice_conv_backward(*operands, grad.to(device), *table, *flags)
    assert_close([part.cpu() for part in grads], torch.autograd.grad(expected, [features, weight], grad))


@pytest.mark.parametrize("shuffled", [False, True])
def test_convolution_under_autocast(shuffled):
    indices = random_indices(shuffled=shuffled)
    table, pairs, rows = pairs_of("cpu", indices, (3, 1, 1, 1), subm=True)
    shapes = (rows, 2), (3, 3, 3, 2, 2), (rows, 2)
    features, weight, grad = (torch.randint(-1, 2, shape).float().requires_grad_() for shape in shapes)
    expected = oracle.convolve(features, weight, pairs, rows)  # small integers, which bfloat16 holds
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(ext.indice_conv_forward(features, weight, *table, rows, 0, 1), expected.bfloat16())
    grads = ext.indice_conv_backward(features, weight, grad.bfloat16(), *table, 0, 1)
    assert_close(grads, torch.autograd.grad(expected, [features, weight], grad))


def test_convolution_of_nothing(device):
    window = [3] * 3, [2] * 3, [1] * 3, [1] * 3, [0] * 3
    sites, *table = ext.get_indice_pairs_3d_forward(ints(0, 4).to(device), 1, [4, 3, 3], SHAPE, *window, 0, 0)
    features, weight = torch.rand(0, 2).to(device), torch.rand(3, 3, 3, 2, 5).to(device)
    out = ext.indice_conv_forward(features, weight, *table, len(sites), 0, 0)
    assert out.shape == (0, 5) and not ext.indice_conv_backward(features, weight, out, *table, 0, 0)[1].any()


def test_max_pooling_starts_from_zero_and_gives_each_tie_the_gradient(device):
    indices = random_indices()
    table, pairs, outputs = pairs_of(device, indices, (3, 2, 1, 1))
    features, grad = torch.randint(-6, 3, (len(indices), 2)).double(), torch.randn(outputs, 2).double()
    expected, expected_grad = oracle.max_pool(features, pairs, outputs), torch.zeros_like(features)
    for source, target in (pair for tap in pairs for pair in tap):
        expected_grad[source] += grad[target] * (features[source] == expected[target])
    out = ext.indice_maxpool_forward(features.to(device), *table, outputs)
    assert_equal(out, expected)
    assert_close(
        ext.indice_maxpool_backward(features.to(device), out, grad.to(device), *table).cpu(), expected_grad
    )
