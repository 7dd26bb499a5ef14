import math
from collections import defaultdict

import pytest
import torch

from points_kernels.nn import DynamicScatter, SyncBatchNorm, Voxelization
from support.clouds import FLOATS, assert_equal, assert_rounded

SIZE, RANGE = [0.5, 0.25, 1.0], [-1, 0, -2, 1, 1, 1]


def scan(dtype=torch.float32):
    edges = [[-1, 0, -2, 0], [1, 0.5, 0, 0], [0, math.nan, 0, 0], [0, 0, math.inf, 0], [1e30, 0, 0, 0]]
    return torch.cat([torch.tensor(edges), torch.randn(300, 4)]).to(dtype)


def cell_of(point):
    axes = list(zip(point[:3], RANGE[:3], RANGE[3:], SIZE, strict=True))
    if all(low <= p < high for p, low, high, _ in axes):
        return tuple(math.floor((p - low) / size) for p, low, _, size in reversed(axes))
    return (-1, -1, -1)


def members(cells):
    """The rows in each cell, in the order that the cells appear."""
    rows = defaultdict(list)
    for row, cell in enumerate(cells):
        if min(cell) >= 0:
            rows[tuple(cell)].append(row)
    return rows


@pytest.mark.parametrize("dtype", FLOATS)
def test_dynamic_voxelization(device, dtype):
    points = scan(dtype)
    expected = torch.tensor([cell_of(point) for point in points.tolist()]).int()
    assert_equal(Voxelization(SIZE, RANGE, -1)(points.to(device)), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("training", "limit"), [(True, 10), (False, 1000)])
def test_fixed_size_voxelization(device, dtype, training, limit):
    points = scan(dtype)
    kept = list(members(map(cell_of, points.tolist())).items())[:limit]
    voxels, coors, counts = Voxelization(SIZE, RANGE, 2, (10, 1000)).train(training)(points.to(device))
    assert_equal(coors, torch.tensor([cell for cell, _ in kept]).int())
    assert_equal(counts, torch.tensor([len(rows[:2]) for _, rows in kept]).int())
    assert_equal(voxels, torch.nn.utils.rnn.pad_sequence([points[rows[:2]] for _, rows in kept], True))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [3, 4])
@pytest.mark.parametrize("average", [False, True])
def test_dynamic_scatter(device, dtype, columns, average):
    feats = torch.randint(4, (200, 3)).to(dtype).requires_grad_()  # with many ties
    coors, exact = torch.randint(-1, 3, (200, columns)).int(), feats.detach().double().requires_grad_()
    cells = sorted(members(coors.tolist()).items())
    expected = torch.stack([exact[rows].mean(0) if average else exact[rows].max(0)[0] for _, rows in cells])
    out, out_coors = DynamicScatter(SIZE, RANGE, average)(feats.to(device), coors.to(device))
    assert_equal(out_coors, torch.tensor([cell for cell, _ in cells]).int())
    assert_rounded(out, expected, dtype)
    out.sum().backward(), expected.sum().backward()
    assert_rounded(feats.grad, exact.grad, dtype)


@pytest.mark.parametrize("rows", [0, 3])
def test_no_point_inside(device, rows):
    points = torch.full((rows, 4), 9.0).to(device)
    assert [t.shape for t in Voxelization(SIZE, RANGE, 5)(points)] == [(0, 5, 4), (0, 3), (0,)]
    coors = Voxelization(SIZE, RANGE, -1)(points)
    assert [t.shape for t in DynamicScatter(SIZE, RANGE, True)(points, coors)] == [(0, 4), (0, 3)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_voxel_encoder_trains_under_autocast(device, dtype):
    points = torch.randn(200, 4).to(device)
    encoder = torch.nn.Sequential(torch.nn.Linear(4, 8), SyncBatchNorm(8), torch.nn.ReLU()).to(device)
    with torch.autocast(device.type, dtype):
        out, _ = DynamicScatter(SIZE, RANGE, False)(encoder(points), Voxelization(SIZE, RANGE, -1)(points))
    out.sum().backward()
    assert out.dtype == dtype
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in encoder.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Voxelization(SIZE, RANGE[:3], 5), "point_cloud_range must be six numbers, got 3"),
        (lambda: Voxelization(SIZE, [0, 0, 0, 1, -1, 1], 5), r"must span 1 to \d+ voxels, got \[2, -4, 1\]"),
        (lambda: Voxelization(0, RANGE, 5), "voxel_size must be above 0"),
        (lambda: Voxelization(SIZE, RANGE, 5)(torch.rand(4, 2)), "at least 3 columns, got 2"),
        (lambda: DynamicScatter(SIZE, RANGE, True)(scan(), torch.ones(2, 3).int()), "coors must have shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_dynamic_scatter_refuses_coordinates_beyond_int32():
    with pytest.raises(ValueError, match="DynamicScatter: coors must fit int32"):
        DynamicScatter(1, [0, 0, 0, 4, 4, 4], True)(torch.ones(1, 1), torch.tensor([[0, 0, 2**31]]))
