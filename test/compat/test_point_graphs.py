"""The torch_cluster and pyg_lib layers, against brute force."""

import math

import numpy as np
import pytest
import torch

from compat.point_oracles import cells, inside, nearest, per_cloud, sample
from points_kernels.compat import pyg_lib, torch_cluster, torch_scatter
from support.clouds import assert_equal, batch_of

SIZES_X, SIZES_Y = [20, 0, 2, 9], [4, 2, 3]


def pointers(sizes, device):
    return torch.tensor([0, *sizes], device=device).cumsum(0)


def edges(lists):
    pairs = [(centre, row) for centre, rows in enumerate(lists) for row in rows]
    return torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T


def others(lists):
    return [[row for row in rows if row != centre] for centre, rows in enumerate(lists)]


@pytest.mark.parametrize("dims", [1, 3, 7])
def test_fps(device, dims):
    x, sizes = cells(62, dims), [50, 0, 12]
    points, batch = x.to(device).requires_grad_(), batch_of(sizes).to(device)

    def expected(*counts):
        return sample(x[:50].detach(), counts[0]) + [50 + pick for pick in sample(x[50:].detach(), counts[1])]

    assert np.float32(50) * np.float32(0.3) > 15  # so the original takes 16, where float64 gives 15
    assert torch_cluster.fps(points, batch, 0.3, random_start=False).tolist() == expected(16, 4)
    assert torch.ops.pyg.fps(points, pointers(sizes, device), 0.3, False).tolist() == expected(16, 4)
    ratios = torch.tensor([0.1, 1, 1.5])
    assert torch_cluster.fps(points, batch, ratios, False, 3).tolist() == expected(5, 18)
    assert torch_cluster.fps(points, ptr=[50, 62], random_start=False).tolist() == expected(0, 6)


def test_fps_starts_at_random_by_default():
    x = torch.rand(40)
    runs = [torch_cluster.fps(x).tolist() for _ in range(4)]
    assert len({picks[0] for picks in runs}) > 1
    assert all(picks == sample(x[:, None], 20, picks[0]) for picks in runs)


@pytest.mark.parametrize("dims", [1, 3, 7])
def test_searches_between_two_sets(device, dims):
    x, y = cells(sum(SIZES_X), dims, side=3), cells(sum(SIZES_Y), dims, side=3)
    points = [tensor.to(device).squeeze(1).clone().requires_grad_() for tensor in (x, y)]
    batches = [batch_of(sizes).to(device) for sizes in (SIZES_X, SIZES_Y)]
    ptrs = [pointers(sizes, device) for sizes in (SIZES_X, SIZES_Y)]

    expected = edges(per_cloud(lambda x, y: nearest(x, y, 4), x, y, SIZES_X, [*SIZES_Y, 0]))
    assert_equal(torch_cluster.knn(*points, 4, *batches), expected)
    assert_equal(torch.ops.pyg.knn(*points, *ptrs, 4), expected)
    balls = per_cloud(lambda x, y: inside(x, y, 0.5), x, y, SIZES_X, [*SIZES_Y, 0])
    expected = edges([rows[:3] for rows in balls])
    assert_equal(torch_cluster.radius(*points, 0.5, *batches, 3), expected)
    assert_equal(torch.ops.pyg.radius(*points, *ptrs, 0.5, 3), expected)


def test_one_batch_vector_never_drops_a_cloud():
    x, y, batch, ptr = cells(6, 3), cells(6, 3), batch_of([2, 4]), pointers([2, 4], "cpu")
    near, balls = edges(nearest(x, y, 2)), edges(inside(x, y, 0.5))
    assert_equal(pyg_lib.ops.knn(x, y, 2, ptr_y=ptr), near)
    assert_equal(pyg_lib.ops.knn(x, y, 2, ptr_x=ptr[::2]), near)
    assert_equal(pyg_lib.ops.radius(x, y, 0.5, ptr_y=ptr), balls)
    assert_equal(pyg_lib.ops.nearest(y, x, ptr_y=ptr), near[1, ::2])
    assert_equal(torch_cluster.knn(x, y, 2, batch_y=batch * 0), near)
    for call in (
        lambda: pyg_lib.ops.knn(x, y, 2, ptr_x=ptr),
        lambda: torch_cluster.knn(x, y, 2, batch_x=batch),
        lambda: torch_cluster.radius(x, y, 0.5, batch_y=batch),
        lambda: torch_cluster.nearest(x, y, batch_y=batch),
    ):
        with pytest.raises(ValueError, match="several clouds need both batch_x and batch_y"):
            call()


def test_graphs(device):
    x = cells(sum(SIZES_X), 2, side=3)
    points, batch, ptr = x.to(device), batch_of(SIZES_X).to(device), pointers(SIZES_X, device)
    near = per_cloud(lambda x, y: nearest(x, y, 3), x, x, SIZES_X, SIZES_X)
    assert_equal(torch_cluster.knn_graph(points, 2, batch), edges(others(near)).flip(0))
    assert_equal(torch_cluster.knn_graph(points, 3, batch, True, "target_to_source"), edges(near))
    balls = per_cloud(lambda x, y: inside(x, y, 0.5), x, x, SIZES_X, SIZES_X)
    expected = edges([rows[:4] for rows in others(balls)])
    assert_equal(torch_cluster.radius_graph(points, 0.5, batch, max_num_neighbors=4), expected.flip(0))
    assert_equal(torch.ops.pyg.radius(points, points, ptr, ptr, 0.5, 4, 1, True), expected)
    assert_equal(torch_cluster.radius_graph(points, 0.5, batch, loop=True), edges(balls).flip(0))


@pytest.mark.parametrize("limit", [0, 128, 600, 2**40])
def test_a_large_cap_on_neighbours(limit):
    x = torch.rand(700, 2)
    actual = torch_cluster.radius(x, x[:20], 0.9, max_num_neighbors=limit, ignore_same_index=True)
    assert_equal(actual, edges([rows[:limit] for rows in others(inside(x, x[:20], 0.9))]))


def test_a_large_cap_takes_no_table_of_all_pairs():
    x = torch.arange(200_000.0)
    assert torch_cluster.radius_graph(x, 1.5, max_num_neighbors=len(x)).shape == (2, 2 * len(x) - 2)


def test_cosine_neighbours(device):
    x, y = torch.randn(20, 5) * torch.rand(20, 1), torch.randn(6, 5)
    expected = torch.cosine_similarity(y[:, None], x, dim=2).topk(3).indices
    assert_equal(torch_cluster.knn(x.to(device), y.to(device), 3, cosine=True), edges(expected.tolist()))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_cosine_neighbours_leave_out_rows_of_zeros(device, scale):
    x = torch.tensor([[0.0, 0], [-1, 0], [0.2, 1], [1, 0.1], [0.4, 1]], device=device) * scale
    y = torch.tensor([[0.0, 0], [1, 0]], device=device)
    assert_equal(torch_cluster.knn(x, y, 5, cosine=True), edges([[], [3, 4, 2, 1]]))


def test_nearest(device):
    x, y, sizes_x, sizes_y = cells(12, 2), cells(8, 2), [7, 0, 5, 0], [3, 2, 2, 1]
    expected = torch.tensor(per_cloud(lambda y, x: nearest(y, x, 1), y, x, sizes_y, sizes_x))[:, 0]
    x, y, batch_x, batch_y = (tensor.to(device) for tensor in (x, y, batch_of(sizes_x), batch_of(sizes_y)))
    assert_equal(torch_cluster.nearest(x, y, batch_x, batch_y), expected)
    assert_equal(torch.ops.pyg.nearest(x, y, pointers(sizes_x, device), pointers(sizes_y, device)), expected)
    with pytest.raises(ValueError, match=r"every cloud that x has, got none in \[1, 3\]"):
        torch_cluster.nearest(y, x, batch_y, batch_x)
    with pytest.raises(ValueError, match="batch_y must ascend"):
        torch_cluster.nearest(x, y, batch_x, batch_y.flip(0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("bounds", [(), ([-30, -20, -20], [25, 20, 20])])
def test_grid_cluster(dtype, bounds):
    pos, size = torch.randint(-20, 20, (30, 3)), [4, 8, 16]
    start, end = bounds or (pos.amin(0).tolist(), pos.amax(0).tolist())
    extents = [(high - low) // step + 1 for low, high, step in zip(start, end, size, strict=True)]
    expected = np.ravel_multi_index(((pos.numpy() - start) // size).T, extents, order="F")
    arguments = [torch.as_tensor(values).to(dtype) for values in (pos, size, *bounds)]
    for function in (torch_cluster.grid_cluster, torch.ops.pyg.grid_cluster):
        assert_equal(function(*arguments), torch.from_numpy(expected))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_integer_positions_in_fractional_cells(dtype):
    values = range(-100, 100, 7)
    pos, size = torch.tensor(values, dtype=dtype), torch.tensor([2.5])
    assert torch_cluster.grid_cluster(pos, size).tolist() == [(at + 100) // 2.5 for at in values]
    shifted = pyg_lib.ops.grid_cluster(pos, size, torch.tensor([-100.75]))
    assert shifted.tolist() == [(at + 100.75) // 2.5 for at in values]


def test_a_tensor_of_one_element_is_a_number():
    x, index = cells(9, 3), batch_of([4, 5])
    assert_equal(torch_cluster.knn(x, x, index[-1:] + 1), edges(nearest(x, x, 2)))
    assert_equal(torch_cluster.radius(x, x, torch.tensor([0.5])), edges(inside(x, x, 0.5)))
    sums = torch_scatter.scatter_add(x, index, 0, dim_size=index[-1:] + 1)
    assert_equal(sums, torch.stack([x[:4].sum(0), x[4:].sum(0)]))
    with pytest.raises(TypeError, match="k must be an int"):
        torch_cluster.knn(x, x, index[-2:])


def test_no_points(device):
    x, none = torch.rand(4, 3, device=device), torch.zeros(0, device=device)
    for pair in ((x, none), (none, x), (none, none)):
        assert torch_cluster.knn(*pair, 2).shape == torch_cluster.radius(*pair, 1.0).shape == (2, 0)
    assert torch_cluster.fps(x[:0]).shape == torch_cluster.grid_cluster(x[:0], x[0]).shape == (0,)


def test_bad_input_and_graph_ops_are_named():
    x = torch.rand(4, 3)
    with pytest.raises(ValueError, match="ratio must be finite"):
        torch_cluster.fps(x, ratio=math.nan)
    with pytest.raises(ValueError, match="size must be above 0"):
        torch_cluster.grid_cluster(x, torch.zeros(3))
    with pytest.raises(AssertionError, match="flow must be"):
        torch_cluster.knn_graph(x, 2, flow="up")
    for function in (
        torch_cluster.random_walk,
        torch.ops.pyg.neighbor_sample,
        pyg_lib.sampler.neighbor_sample,
    ):
        with pytest.raises(NotImplementedError, match="is left out"):
            function(x)
