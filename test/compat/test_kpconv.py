from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from points_kernels.compat import kpconv
from points_kernels.compat.kpconv import geotransformer

LENGTHS = [300, 0, 1, 200]


def stack(lengths=LENGTHS):
    """On a lattice, so that rounding decides which side of a wall or of a sphere many points are on."""
    return (torch.randint(-9, 9, (sum(lengths), 3)) * 0.05).numpy()


def cells_of(points, lengths, size):
    """Each cell's rows, by cloud and then position."""
    cells, size = defaultdict(list), np.float32(size)
    for cloud, rows in enumerate(np.split(np.arange(len(points)), np.cumsum(lengths)[:-1])):
        for row in rows:
            corner = np.floor(points[rows].min(0) * (1 / size)) * size
            cells[(cloud, *np.floor((points[row] - corner) / size))].append(row)
    return dict(sorted(cells.items()))


def commonest(labels):
    return max(reversed(Counter(labels).items()), key=lambda vote: vote[1])[0]


@pytest.mark.parametrize("label_shape", [(), (2,)])
def test_subsample_batch(label_shape):
    points, features = stack(), torch.rand(501, 2).numpy()
    labels = torch.randint(-1, 3, (501, *label_shape)).numpy()
    cells = cells_of(points, LENGTHS, 0.3)
    results = kpconv.subsample_batch(points, LENGTHS, features=features, classes=labels, sampleDl=0.3)
    assert [result.dtype for result in results] == [np.float32, np.int32, np.float32, np.int32]
    assert_allclose(results[0], [points[rows].mean(0) for rows in cells.values()], atol=1e-6)
    assert_array_equal(results[1], np.bincount([cell[0] for cell in cells]))
    assert_allclose(results[2], [features[rows].mean(0) for rows in cells.values()], atol=1e-6)
    columns = labels.reshape(501, -1).T
    assert results[3].tolist() == [[commonest(column[rows]) for column in columns] for rows in cells.values()]

    means, lengths = geotransformer.grid_subsampling(torch.from_numpy(points), torch.tensor(LENGTHS), 0.3)
    assert lengths.dtype == torch.int64 and lengths.tolist() == results[1].tolist()
    assert_array_equal(means, results[0])


@pytest.mark.parametrize("count", [15, 16, 100])
def test_a_lone_clouds_corner_comes_from_any_of_its_rows(count):
    for row in (0, count // 2, count - 1):
        points = stack([count])
        points[row] = -700.1  # so far off that measuring from it rounds many points into other cells
        expected = [points[rows].mean(0) for rows in cells_of(points, [count], 0.1).values()]
        assert_allclose(kpconv.compute(points, sampleDl=0.1), expected, atol=1e-6)


def test_a_crowded_cell_has_the_originals_rounding():
    points = torch.rand(5000, 3).numpy()
    means, features = kpconv.subsample(points, features=points, sampleDl=1)
    assert_array_equal(means, points.cumsum(0)[-1:] * np.float32(1 / 5000))
    assert_array_equal(features, points.cumsum(0)[-1:] / np.float32(5000))
    assert kpconv.subsample(points, sampleDl=0.5).flags.c_contiguous


def test_subsample_takes_any_array_and_returns_what_it_was_given():
    points = stack([50])
    expected = kpconv.subsample_batch(points, [50], sampleDl=0.3)[0]
    read_only = np.frombuffer(points.tobytes(), np.float32).reshape(-1, 3)
    for given in (torch.from_numpy(points), points.tolist(), np.asfortranarray(points), read_only):
        assert_array_equal(kpconv.subsample(given, sampleDl=0.3, verbose=0), expected)
    means, labels = kpconv.subsample(points, classes=np.full(50, 7), sampleDl=0.3)
    assert_array_equal(means, expected)
    assert labels.tolist() == [[7]] * len(expected)


def test_non_finite_points_and_empty_clouds_give_no_cell():
    points = np.array([[np.nan, 0, 0], [1, 1, 1], [-np.inf, 0, 0]])
    assert [part.tolist() for part in kpconv.subsample(points, classes=[5, 6, 5])] == [[[1, 1, 1]], [[6]]]
    assert [part.shape for part in kpconv.subsample(points[:0], classes=[])] == [(0, 3), (0, 1)]
    assert kpconv.batch_query(points[:0], points, [0], [3]).shape == (0, 0)


def test_max_p_thins_each_cloud_evenly():
    line = np.arange(100)[:, None] * np.array([1.0, 0, 0])
    means, lengths = kpconv.subsample_batch(np.concatenate([line, line[:3]]), [100, 3], sampleDl=1, max_p=4)
    assert lengths.tolist() == [4, 3] and means[:, 0].tolist() == [0, 25, 50, 75, 0, 1, 2]


@pytest.mark.parametrize("radius", [0, 0.15, 0.45, 9])
def test_batch_query(radius):
    query_lengths = [20, 3, 0, 10]
    supports, queries = stack(), stack(query_lengths)
    ids = np.repeat(range(4), LENGTHS)
    lists = []
    for query, cloud in zip(queries, np.repeat(range(4), query_lengths), strict=True):
        dist2 = np.square(supports - query).sum(1)
        order = dist2.argsort(kind="stable")
        lists.append(order[((dist2 < np.float32(radius) ** 2) & (ids == cloud))[order]].tolist())
    expected = [rows + [501] * (max(map(len, lists)) - len(rows)) for rows in lists]
    table = kpconv.batch_query(queries, supports, query_lengths, LENGTHS, radius=radius)
    assert table.dtype == np.int32 and table.tolist() == expected
    table = geotransformer.radius_neighbors(
        *map(torch.tensor, (queries, supports, query_lengths, LENGTHS)), radius
    )
    assert table.dtype == torch.int64 and table.tolist() == expected


def test_bad_lengths_are_named():
    with pytest.raises(
        ValueError, match="the lengths of points must add up to the number of rows, got 4 for 5"
    ):
        kpconv.subsample_batch(stack([5]), [4])
    with pytest.raises(ValueError, match="there are 1 clouds of queries, but 2 of supports"):
        kpconv.batch_query(stack([5]), stack([5]), [5], [2, 3])
