import numpy as np
import pytest
import torch

from points_kernels.io import read_points


def scattered(count):
    return np.random.default_rng(0).uniform(-20, 20, (count, 3))


def scan_line(count):
    """A sensor's order, over a wall that lies ahead of it, so that no coordinate is negative."""
    angle = np.linspace(0.1, 1.2, count)
    noise = np.random.default_rng(0).normal(0, 0.02, (count, 3))
    return np.column_stack([9 * np.cos(angle), 9 * np.sin(angle), np.full(count, 0.6)]) + noise


def with_features(xyz, count):
    return np.column_stack([xyz, np.random.default_rng(1).random((len(xyz), count))])


def save(folder, points, name="scan.bin"):
    points.astype("<f4").tofile(folder / name)
    return folder / name


@pytest.mark.parametrize("shape", [scattered, scan_line])
@pytest.mark.parametrize("width", [3, 5, 6, 7, 8, 9])
@pytest.mark.parametrize("count", [400, 401, 30_000])
def test_other_widths_are_refused_until_named(tmp_path, shape, width, count):
    points = with_features(shape(count), width - 3).astype(np.float32)
    path = save(tmp_path, points)
    with pytest.raises(ValueError, match="columns=") as caught:
        read_points(path)
    assert not any(word in str(caught.value).split(": ", 1)[1] for word in ("damaged", "truncated"))
    names = [f"f{index}" for index in range(width - 3)]
    xyz, fields = read_points(path, columns=["x", "y", "z", *names])
    assert list(fields) == names
    np.testing.assert_array_equal(torch.column_stack([xyz, *fields.values()]), points)


def test_colours_are_not_read_as_kitti(tmp_path):
    colours = np.random.default_rng(1).integers(0, 256, (400, 3))
    with pytest.raises(ValueError, match=r"6 columns.*columns="):
        read_points(save(tmp_path, np.column_stack([scattered(400), colours])))


@pytest.mark.parametrize("width", [3, 4, 6, 7])
def test_other_widths_are_not_read_as_nuscenes(tmp_path, width):
    with pytest.raises(ValueError, match="columns="):
        read_points(save(tmp_path, with_features(scattered(400), width - 3), "scan.pcd.bin"))


@pytest.mark.parametrize("shape", [scattered, scan_line])
@pytest.mark.parametrize("count", [1, 3, 30, 420, 8400])
@pytest.mark.parametrize("intensity", [lambda i: i, lambda i: 0 * i, lambda i: np.round(255 * i)])
def test_four_columns_read_at_any_size(tmp_path, shape, count, intensity):
    points = with_features(shape(count), 1)
    points[:, 3] = intensity(points[:, 3])
    xyz, fields = read_points(save(tmp_path, points))
    np.testing.assert_array_equal(torch.column_stack([xyz, fields["intensity"]]), points.astype(np.float32))


def test_beams_that_fire_in_turn_are_still_four_columns(tmp_path):
    angle = np.linspace(-3, 3, 840)
    reach, height = np.tile([6, 30], 420), np.tile([-1.7, 2], 420)
    points = with_features(np.column_stack([reach * np.cos(angle), reach * np.sin(angle), height]), 1)
    assert read_points(save(tmp_path, points)).xyz.shape == (840, 3)


def test_columns_set_the_order_and_leave_out(tmp_path):
    path = save(tmp_path, np.arange(12.0).reshape(2, 6), "scan.pcd.bin")
    xyz, fields = read_points(path, columns=("_", "Z", "Y", "X", "Ring", "_"))
    assert xyz.tolist() == [[3, 2, 1], [9, 8, 7]]
    assert {name: values.tolist() for name, values in fields.items()} == {"ring": [4, 10]}


@pytest.mark.parametrize(
    ("name", "columns", "error", "cause"),
    [
        ("scan.bin", "xyz", TypeError, "list of names"),
        ("scan.bin", ["x", "y", "z", 3], TypeError, "list of names"),
        ("scan.bin", [], ValueError, "must name x, y and z"),
        ("scan.bin", ["x", "y", "height"], ValueError, "must name x, y and z"),
        ("scan.bin", ["x", "y", "z", "z"], ValueError, "'z' more than once"),
        ("scan.bin", ["x", "y", "z", "a", "b"], ValueError, "48 bytes do not divide into points of 5"),
        ("scan.ply", ["x", "y", "z"], ValueError, r"only for \.bin and text"),
    ],
)
def test_columns_that_do_not_fit(tmp_path, name, columns, error, cause):
    with pytest.raises(error, match=cause):
        read_points(save(tmp_path, np.zeros(12), name), columns=columns)


def unit_sphere(count):
    return 0.5 + 0.5 * scattered(count) / np.linalg.norm(scattered(count), axis=1, keepdims=True)


@pytest.mark.parametrize("name", ["scan.bin", "scan.pcd.bin"])
@pytest.mark.parametrize(
    "points",
    [
        unit_sphere(2000),
        np.round(64 * unit_sphere(2000)),
        with_features(unit_sphere(2000), 3),
        np.random.default_rng(0).random((2048, 8)),
    ],
)
def test_columns_that_all_look_like_an_intensity_are_no_evidence(tmp_path, name, points):
    with pytest.raises(ValueError, match="columns="):
        read_points(save(tmp_path, points, name))
