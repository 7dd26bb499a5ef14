"""PDAL, Open3D and PCL read what `write_points` writes, and `read_points` reads what they write."""

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import open3d
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from points_kernels.io import Scan, read_points, write_points

COUNT = 500
RANDOM = np.random.default_rng(0)
XYZ = (RANDOM.integers(-4000, 4000, (COUNT, 3)) / 64).astype(np.float32)
MAP_XYZ = RANDOM.integers(0, 50_000, (COUNT, 3)) / 100 + [700_000, 6_260_000, 100]
RGB = RANDOM.integers(0, 256, (COUNT, 3))
NORMALS = np.eye(3)[RANDOM.integers(0, 3, COUNT)]
INTENSITY = RANDOM.integers(0, 2000, COUNT)
GRID = "WIDTH 25\nHEIGHT 20\nVIEWPOINT 5 -6 7.5 0 1 0 0\n"
COLOURS = ["red", "green", "blue"]


def named(names: list[str], values: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(names, values.T, strict=True))


def stacked(columns: Any, names: Any) -> np.ndarray:
    return np.column_stack([columns[name] for name in names])


def run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def by_pdal(path: Path) -> np.ndarray:
    table = path.with_name("pdal.csv")
    run("pdal", "translate", path, table, "--writers.text.precision=6", "--writers.text.quote_header=false")
    return np.genfromtxt(table, delimiter=",", names=True)


def pdal_header(path: Path) -> dict[str, Any]:
    return json.loads(run("pdal", "info", "--metadata", path))["metadata"]


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_pdal_reads_a_new_survey(tmp_path: Path, suffix: str) -> None:
    angles, times, path = RGB[:, 0] // 4 - 30, np.arange(COUNT) / 8 + 3e8, tmp_path / f"a{suffix}"
    fields = named(COLOURS, RGB)
    fields.update(classification=RGB[:, 1], scan_angle_rank=angles, gps_time=times, score=XYZ[:, :1])
    write_points(path, MAP_XYZ, fields)
    found = by_pdal(path)
    assert_allclose(stacked(found, "XYZ"), MAP_XYZ, rtol=0, atol=1e-6)
    assert_array_equal(stacked(found, ["Red", "Green", "Blue"]), RGB * 257)
    assert_array_equal(
        stacked(found, ["Classification", "GpsTime", "score"]).T, [RGB[:, 1], times, XYZ[:, 0]]
    )
    assert_allclose(found["ScanAngleRank"], angles, rtol=0, atol=0.003)
    assert pdal_header(path)["global_encoding"] & 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.las", ["las.minor_version=2", "las.dataformat_id=3", "las.a_srs=EPSG:2154"]),
        (
            "a.laz",
            ["las.minor_version=4", "las.dataformat_id=7", "las.a_srs=EPSG:2154", "las.extra_dims=all"],
        ),
        ("a.copc.laz", ["copc.a_srs=EPSG:2154", "copc.extra_dims=all"]),
    ],
)
def test_pdal_finds_only_the_classes_changed(tmp_path: Path, name: str, options: list[str]) -> None:
    source, copy = tmp_path / name, tmp_path / "b.laz"
    write_points(tmp_path / "a.csv", MAP_XYZ, {"Intensity": INTENSITY, "gain": XYZ[:, 0]})
    run("pdal", "translate", tmp_path / "a.csv", source, *(f"--writers.{option}" for option in options))
    scan = read_points(source)
    write_points(copy, scan.xyz, scan.fields | {"classification": np.full(COUNT, 6)}, like=scan)

    before, after = (np.sort(by_pdal(path), order=["X", "Y", "Z"]) for path in (source, copy))
    assert (after["Classification"] == 6).all() and after["Intensity"].sum() == INTENSITY.sum()
    before["Classification"] = 6
    assert_array_equal(after, before)
    old, new = pdal_header(source), pdal_header(copy)
    assert "Lambert-93" in new["srs"]["wkt"]
    for key in ("srs", "scale_x", "offset_y", "dataformat_id", "minor_version", "global_encoding", "count"):
        assert new[key] == old[key]


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".pts", ".csv", ".txt"])
def test_pdal_reads_the_other_formats(tmp_path: Path, suffix: str) -> None:
    write_points(tmp_path / f"a{suffix}", XYZ, named(COLOURS, RGB) | {"intensity": INTENSITY})
    found = by_pdal(tmp_path / f"a{suffix}")
    assert_array_equal(stacked(found, "XYZ"), XYZ)
    assert_array_equal(found["Intensity"], INTENSITY + (2048 if suffix == ".pts" else 0))  # as PDAL shifts it
    if suffix != ".pcd":  # PDAL does not unpack PCL's colours
        assert_array_equal(stacked(found, ["Red", "Green", "Blue"]), RGB)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".pts", ".xyzrgb"])
@pytest.mark.parametrize("others", [{}, {"intensity": INTENSITY / 2000}])
def test_open3d_shows_a_surveys_colours(tmp_path: Path, suffix: str, others: Any) -> None:
    write_points(tmp_path / f"a{suffix}", XYZ, others | named(COLOURS, RGB * 257))
    cloud = open3d.io.read_point_cloud(tmp_path / f"a{suffix}")
    assert_array_equal(cloud.points, XYZ)
    assert_allclose(cloud.colors, RGB / 255, rtol=0, atol=1e-7)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".pts", ".xyz"])
def test_open3d_keeps_map_coordinates(tmp_path: Path, suffix: str) -> None:
    write_points(tmp_path / f"a{suffix}", MAP_XYZ)
    if suffix == ".pcd":  # its older reader takes any float64 in a PCD for 0
        points = open3d.t.io.read_point_cloud(tmp_path / "a.pcd").point.positions.numpy()
    else:
        points = open3d.io.read_point_cloud(tmp_path / f"a{suffix}").points
    assert_array_equal(points, MAP_XYZ)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".xyzn"])
def test_open3d_finds_normals(tmp_path: Path, suffix: str) -> None:
    fields = {"label": INTENSITY} | named(["NormalX", "NormalY", "NormalZ"], NORMALS)
    write_points(tmp_path / f"a{suffix}", XYZ, fields)
    assert_array_equal(open3d.io.read_point_cloud(tmp_path / f"a{suffix}").normals, NORMALS)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".pts", ".xyzrgb"])
def test_colours_from_open3d(tmp_path: Path, suffix: str) -> None:
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(XYZ.astype(np.float64)))
    cloud.colors = open3d.utility.Vector3dVector(RGB / 255)
    open3d.io.write_point_cloud(tmp_path / f"a{suffix}", cloud)
    write_points(tmp_path / "b.ply", *read_points(tmp_path / f"a{suffix}"))
    assert_array_equal(open3d.io.read_point_cloud(tmp_path / "b.ply").colors, RGB / 255)


@pytest.mark.parametrize("suffix", [".ply", ".pcd"])
def test_pcl_moves_points_with_their_colours_and_normals(tmp_path: Path, suffix: str) -> None:
    fields = named(["nx", "ny", "nz"], NORMALS) | named(COLOURS, RGB * 257)
    write_points(tmp_path / f"a{suffix}", XYZ, fields)
    if suffix == ".ply":
        run("pcl_ply2pcd", tmp_path / "a.ply", tmp_path / "a.pcd")
    run("pcl_transform_point_cloud", tmp_path / "a.pcd", tmp_path / "b.pcd", "-trans", "1,0,0")
    xyz, found = read_points(tmp_path / "b.pcd")
    assert_array_equal(xyz, XYZ + np.array([1, 0, 0]))
    assert_array_equal(stacked(found, COLOURS), RGB)
    assert_array_equal(stacked(found, ["normal_x", "normal_y", "normal_z"]), NORMALS)


def image(folder: Path) -> Scan:
    header = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\n" + GRID + "DATA ascii\n"
    (folder / "image.pcd").write_text(header + "0 0 0\n" * COUNT)
    return read_points(folder / "image.pcd")


@pytest.mark.parametrize("field", ["rgb", "normal", "intensity", "label"])
def test_pcl_fills_its_point_types(tmp_path: Path, field: str) -> None:
    """This tool loads a typed cloud, and warns of each member that no field matches in name and dtype."""
    fields = named(["nx", "ny", "nz"], NORMALS) | named(COLOURS, RGB)
    fields |= dict.fromkeys(["intensity", "label", "curvature"], INTENSITY)
    write_points(tmp_path / "a.pcd", XYZ, fields, like=image(tmp_path))
    log = run("pcl_pcd2png", "--field", field, tmp_path / "a.pcd", tmp_path / "a.png")
    assert "Failed" not in log and (tmp_path / "a.png").exists()


def test_pcl_keeps_the_grid_and_the_pose(tmp_path: Path) -> None:
    write_points(tmp_path / "a.pcd", XYZ, like=image(tmp_path))
    run("pcl_convert_pcd_ascii_binary", tmp_path / "a.pcd", tmp_path / "b.pcd", "0")
    assert GRID in (tmp_path / "b.pcd").read_text()
