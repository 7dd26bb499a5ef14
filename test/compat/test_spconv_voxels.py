"""spconv's voxel generators, against a loop over the points. `interop/` compares them with spconv itself."""

import numpy as np
import pytest
import torch

from points_kernels.compat.spconv import tensorview
from points_kernels.compat.spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id
from points_kernels.compat.spconv.utils import Point2VoxelCPU3d

SIZE, LOWS, HIGHS = np.float32([0.1, 0.3, 0.2]), np.float32([-0.3, 0, -0.2]), np.float32([0.6, 0.9, 0.4])
GRID = 9, 3, 3


def random_points(rows):
    """Many lie within rounding of a cell's face, where float32 and float64 disagree."""
    points = torch.randint(-8, 20, (rows, 4)) * 0.05
    return points.index_fill(0, torch.arange(rows)[5::50], torch.nan)


def point_by_point(points, ndim, max_voxels, max_points):
    members, ids = {}, []
    for point in points.numpy():
        cell = np.floor((point[:ndim] - LOWS[:ndim]) / SIZE[:ndim])
        key = tuple(cell[::-1].tolist())
        if ((cell >= 0) & (cell < GRID[:ndim])).all() and (key in members or len(members) < max_voxels):
            members.setdefault(key, []).append(point)
        ids.append(list(members).index(key) if key in members else -1)
    return {cell: np.stack(rows[:max_points]) for cell, rows in members.items()}, ids


@pytest.mark.parametrize(("ndim", "max_voxels", "rows"), [(1, 5, 20), (2, 99, 300), (3, 20, 900), (3, 20, 0)])
@pytest.mark.parametrize("empty_mean", [False, True])
def test_point_to_voxel(device, ndim, max_voxels, rows, empty_mean):
    points = random_points(rows)
    generator = PointToVoxel(SIZE[:ndim], [*LOWS[:ndim], *HIGHS[:ndim]], 4, max_voxels, 3, device)
    voxels, coords, counts, ids = generator.generate_voxel_with_id(points.to(device), empty_mean=empty_mean)
    members, expected_ids = point_by_point(points, ndim, max_voxels, 3)
    assert generator.grid_size == list(GRID[:ndim][::-1])
    assert list(map(tuple, coords.tolist())) == list(members) and ids.tolist() == expected_ids
    assert counts.tolist() == [len(own) for own in members.values()]
    assert [part.dtype for part in (voxels, coords, counts)] == [torch.float32, torch.int32, torch.int32]
    for voxel, own in zip(voxels.cpu().numpy(), members.values(), strict=True):
        np.testing.assert_array_equal(voxel[: len(own)], own)
        np.testing.assert_allclose(voxel[len(own) :] - own.mean(0) * empty_mean, 0, atol=1e-6 * empty_mean)


def test_the_array_generator_agrees():
    points, arguments = random_points(300), (SIZE, [*LOWS, *HIGHS], 4, 20, 3)
    generator, view = Point2VoxelCPU3d(*arguments), tensorview.from_numpy(points.numpy())
    for generate, empty_mean in (
        (generator.point_to_voxel, False),
        (generator.point_to_voxel_empty_mean, True),
    ):
        results = [torch.from_numpy(part.numpy()) for part in generate(view)]
        torch.testing.assert_close(
            results, PointToVoxel(*arguments)(points, True, empty_mean), rtol=0, atol=0
        )
    assert np.shares_memory(view.numpy_view(), points.numpy()) and not np.shares_memory(
        view.numpy(), points.numpy()
    )


def test_results_go_back_to_the_points():
    ids = torch.tensor([1, -1, 0, 1])
    assert gather_features_by_pc_voxel_id(torch.tensor([7, 8]), ids, 255).tolist() == [8, 255, 7, 8]
    assert gather_features_by_pc_voxel_id(torch.ones(2, 3, 2), ids).sum((1, 2)).tolist() == [6, 0, 6, 6]


def test_bad_input():
    bounds = [0, 0, 0, 1, 1, 1]
    for error, message, call in [
        (NotImplementedError, "at most 3 spatial axes", lambda: PointToVoxel([1] * 4, [0] * 8, 4, 9, 9)),
        (ValueError, "positive numbers", lambda: PointToVoxel([1, 0, 1], bounds, 4, 9, 9)),
        (ValueError, "must be 6 finite numbers", lambda: PointToVoxel(SIZE, bounds[1:], 4, 9, 9)),
        (ValueError, "must span a voxel", lambda: PointToVoxel(SIZE, bounds[::-1], 4, 9, 9)),
        (ValueError, r"shape \[N, 4\]", lambda: PointToVoxel(SIZE, bounds, 4, 9, 9)(torch.ones(2, 5))),
        (TypeError, "from_numpy", lambda: Point2VoxelCPU3d(SIZE, bounds, 3, 9, 9).point_to_voxel(np.eye(3))),
        (ValueError, "got 2", lambda: gather_features_by_pc_voxel_id(torch.ones(2), torch.tensor([2]))),
    ]:
        with pytest.raises(error, match=message):
            call()
