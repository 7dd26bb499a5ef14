"""Colours, normals and headers through a copy or a change of format, as the formats' libraries read them."""

import copy
import pickle

import numpy as np
import pytest
import torch

from points_kernels.io import Scan, read_points, write_points
from support.toolkit import package

laspy, plyfile, pypcd4 = package("laspy"), package("plyfile"), package("pypcd4")

XYZ = np.array([[1.5, -2.25, 0.5], [3, 4.5, -1], [0, 1, 2]], "f4")
RGB = np.array([[255, 0, 10], [1, 128, 20], [2, 3, 250]])
NORMALS = np.array([[0, 0.6, 0.8], [1, 0, 0], [0, -1, 0]], "f4")
COLOURS = ["red", "green", "blue"]


def named(names, values):
    return dict(zip(names, values.T, strict=True))


def stacked(records, names):
    return np.column_stack([records[name] for name in names])


def vertices(path):
    return plyfile.PlyData.read(path, mmap=False)["vertex"].data


def pcd_points(path):
    return pypcd4.PointCloud.from_path(path).pc_data


SHOWN = {
    ".ply": (lambda path: stacked(vertices(path), COLOURS), RGB.astype("u1")),
    ".pcd": (
        lambda path: pcd_points(path)["rgb"].copy().view("u1").reshape(3, 4)[:, 2::-1],
        RGB.astype("u1"),
    ),
    ".las": (lambda path: stacked(laspy.read(path), COLOURS), RGB.astype("u2") * 257),
    ".pts": (lambda path: np.loadtxt(path, int, skiprows=1, usecols=(4, 5, 6)), RGB),
    ".xyzrgb": (lambda path: np.loadtxt(path, "f4", skiprows=1)[:, 3:], (RGB / 255).astype("f4")),
}


@pytest.mark.parametrize("suffix", SHOWN)
@pytest.mark.parametrize("names", [COLOURS, "RGB", ["diffuse_red", "diffuse_green", "diffuse_blue"]])
@pytest.mark.parametrize("values", [RGB.astype("u1"), RGB, RGB * 1.0, RGB / 255, (RGB * 257).astype("i4")])
def test_colours_take_the_range_of_the_format(tmp_path, suffix, names, values):
    write_points(tmp_path / f"a{suffix}", XYZ, named(names, values))
    read, expected = SHOWN[suffix]
    np.testing.assert_array_equal(read(tmp_path / f"a{suffix}"), expected, strict=True)


@pytest.mark.parametrize("values", [RGB.astype("i4"), (RGB * 256).astype("i4")])
def test_colours_from_las_that_are_8_bits_or_shifted(tmp_path, values):
    write_points(tmp_path / "a.las", XYZ, named(COLOURS, values))
    np.testing.assert_array_equal(stacked(laspy.read(tmp_path / "a.las"), COLOURS), values)
    write_points(tmp_path / "b.ply", *read_points(tmp_path / "a.las"))
    np.testing.assert_array_equal(stacked(vertices(tmp_path / "b.ply"), COLOURS), RGB)


FINE_COLOURS = [RGB * 256 + RGB[::-1], (RGB + 0.3) / 256, ((RGB + 0.3) / 256).astype("f4")]


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".las", ".xyzrgb"])
@pytest.mark.parametrize("values", FINE_COLOURS)
def test_no_bit_of_a_fine_colour_is_lost(tmp_path, suffix, values):
    write_points(tmp_path / f"a{suffix}", XYZ, named(COLOURS, values))
    fields = read_points(tmp_path / f"a{suffix}").fields
    shown = stacked(fields, COLOURS) / {".las": 257, ".xyzrgb": 1 / 255}.get(suffix, 1)
    np.testing.assert_allclose(shown, RGB, atol=1)
    kept = stacked(fields, [f"exact_{name}" for name in COLOURS] if "exact_red" in fields else COLOURS)
    if suffix == ".xyzrgb" and values.max() > 1:
        kept = np.rint(kept * 65535)
    np.testing.assert_array_equal(kept, values)


@pytest.mark.parametrize("values", FINE_COLOURS)
def test_pts_refuses_colours_that_it_would_round(tmp_path, values):
    with pytest.raises(ValueError, match=r"a\.pts: \.pts holds 8 bits of a colour"):
        write_points(tmp_path / "a.pts", XYZ, named(COLOURS, values))


@pytest.mark.parametrize("values", [(RGB / 255).round(6), RGB.astype("f4") * np.float32(1 / 255), RGB * 256])
def test_colours_of_8_bits_in_any_range_are_written_once(tmp_path, values):
    write_points(tmp_path / "a.ply", XYZ, named(COLOURS, values))
    assert vertices(tmp_path / "a.ply").dtype.names == (*"xyz", *COLOURS)


def test_exact_values_take_no_other_field_s_place(tmp_path):
    normals = np.array([[0, 0.6, 0.8], [1, 0, 0], [0, -1, 0]])
    write_points(tmp_path / "a.pcd", XYZ, named(["nx", "ny", "nz"], normals) | {"exact_normal_y": RGB[0]})
    points = pcd_points(tmp_path / "a.pcd")
    np.testing.assert_array_equal(points["normal_y"], NORMALS[:, 1], strict=True)
    np.testing.assert_array_equal(points["exact_normal_y"], RGB[0])
    np.testing.assert_array_equal(
        stacked(points, ["exact_normal_x", "exact_normal_y_2", "exact_normal_z"]), normals
    )


@pytest.mark.parametrize("values", [NORMALS, RGB / 7, RGB * 1000, RGB * np.nan])
def test_numbers_that_are_no_colours_stay(tmp_path, values):
    write_points(tmp_path / "a.ply", XYZ, named("rgb", values))
    np.testing.assert_array_equal(stacked(vertices(tmp_path / "a.ply"), "rgb"), values)


@pytest.mark.parametrize("names", ["nx ny nz", "normal_x normal_y normal_z", "NormalX NormalY NormalZ"])
def test_normals_take_the_names_of_the_format(tmp_path, names):
    fields = {"label": np.arange(3)} | named(names.split(), NORMALS.astype("f8"))
    for suffix in (".ply", ".pcd", ".xyzn"):
        write_points(tmp_path / f"a{suffix}", XYZ, fields)
    np.testing.assert_array_equal(stacked(vertices(tmp_path / "a.ply"), ["nx", "ny", "nz"]), NORMALS)
    in_pcd = stacked(pcd_points(tmp_path / "a.pcd"), ["normal_x", "normal_y", "normal_z"])
    np.testing.assert_array_equal(in_pcd, NORMALS, strict=True)
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "a.xyzn", "f4", skiprows=1)[:, 3:6], NORMALS)


def test_pcd_has_the_dtypes_of_pcl_where_they_fit(tmp_path):
    for values, dtypes in [(RGB[0], ["f4", "u4"]), (RGB[0] + 0.1, ["f8", "f8"])]:
        write_points(tmp_path / "a.pcd", XYZ, dict.fromkeys(["intensity", "label"], values))
        points = pcd_points(tmp_path / "a.pcd")
        assert [points["intensity"].dtype, points["label"].dtype] == dtypes
        assert points["intensity"].tolist() == points["label"].tolist() == values.tolist()


def test_a_new_name_never_costs_a_field(tmp_path):
    write_points(
        tmp_path / "a.ply", XYZ, named(["normal_x", "normal_y", "normal_z"], NORMALS) | {"nx": RGB[0]}
    )
    assert vertices(tmp_path / "a.ply").dtype.names[3:] == ("normal_x", "normal_y", "normal_z", "nx")


@pytest.mark.parametrize(
    ("fields", "row"),
    [
        ({}, []),
        ({"intensity": RGB[0]}, [255]),
        (named(COLOURS, RGB), [0, 255, 0, 10]),
        (named(COLOURS, RGB) | {"intensity": -RGB[1]}, [-1, 255, 0, 10]),
    ],
)
def test_pts_is_a_count_and_numbers(tmp_path, fields, row):
    write_points(tmp_path / "a.pts", XYZ, fields)
    count, first, _, _ = (tmp_path / "a.pts").read_text().splitlines()
    assert (count, list(map(float, first.split()))) == ("3", [*XYZ[0], *row])
    scan = read_points(tmp_path / "a.pts")
    np.testing.assert_array_equal(scan.xyz, XYZ)
    assert all(scan.fields[name].tolist() == values.tolist() for name, values in fields.items())


@pytest.mark.parametrize(
    ("suffix", "row", "names"),
    [
        (".xyzn", "0 0 1", "nx ny nz"),
        (".XYZRGB", "0.5 0 1", "red green blue"),
        (".xyzi", "7", "intensity"),
        (".pts", "7 8 9", "red green blue"),
        (".pts", "0 -1 0", "column_3 column_4 column_5"),
        (".xyzn", "7", "column_3"),
    ],
)
def test_an_extension_names_its_columns(tmp_path, suffix, row, names):
    (tmp_path / f"a{suffix}").write_text(f"1 2 3 {row}\n")
    assert list(read_points(tmp_path / f"a{suffix}").fields) == names.split()


def test_like_keeps_a_ply_header(tmp_path):
    layout = [(name, "f4") for name in "xyz"] + [(name, "u2") for name in [*COLOURS, "scalar_Ring"]]
    rows = np.array([(*point, *colour, 7) for point, colour in zip(XYZ, RGB * 200, strict=True)], layout)
    element = plyfile.PlyElement.describe(rows, "vertex")
    plyfile.PlyData([element], comments=["EPSG 2154,  metres"], obj_info=["rig 3"]).write(tmp_path / "a.ply")
    scan = read_points(tmp_path / "a.ply")
    write_points(tmp_path / "b.ply", *scan, like=scan)
    assert (tmp_path / "b.ply").read_bytes() == (tmp_path / "a.ply").read_bytes()
    write_points(tmp_path / "b.ply", XYZ, {"scalar_ring": np.array([-1, 0, 1])}, like=scan)
    assert vertices(tmp_path / "b.ply")["scalar_ring"].tolist() == [-1, 0, 1]


@pytest.mark.parametrize("style", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}])
@pytest.mark.parametrize("faces_first", [False, True])
def test_like_keeps_faces_only_for_the_points_that_they_join(tmp_path, style, faces_first):
    corners = [[0, 1, 2], [2, 1, 0, 1]]
    faces = np.array([(np.array(row, "i4"), 7) for row in corners], [("vertex_indices", "O"), ("part", "u1")])
    rows = np.array([tuple(point) for point in XYZ], [(name, "f4") for name in "xyz"])
    elements = [plyfile.PlyElement.describe(rows, "vertex"), plyfile.PlyElement.describe(faces, "face")]
    plyfile.PlyData(elements[::-1] if faces_first else elements, **style).write(tmp_path / "a.ply")
    scan = read_points(tmp_path / "a.ply")

    write_points(tmp_path / "b.ply", scan.xyz.double(), {"label": RGB[0]}, like=scan)
    mesh = plyfile.PlyData.read(tmp_path / "b.ply", mmap=False)
    assert [(row.tolist(), part) for row, part in mesh["face"].data] == [(row, 7) for row in corners]
    np.testing.assert_array_equal(stacked(mesh["vertex"], [*"xyz", "label"]), np.c_[XYZ, RGB[0]])

    for other in scan.xyz.flip(0), scan.xyz[:2]:
        write_points(tmp_path / "b.ply", other, like=scan._replace(xyz=other))
        assert "face" not in plyfile.PlyData.read(tmp_path / "b.ply", mmap=False)


@pytest.mark.parametrize(("stored", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
@pytest.mark.parametrize("given", [np.eye(3), np.eye(3) * [1, 0.2, 1], np.eye(3, dtype="u1") * 255])
def test_new_colours_show_under_an_old_ply_header(tmp_path, stored, white, given):
    layout = [(name, "f4") for name in "xyz"] + [(name, stored) for name in COLOURS]
    rows = np.full(3, white, layout)
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "vertex")]).write(tmp_path / "a.ply")
    write_points(tmp_path / "b.ply", XYZ, named(COLOURS, given), like=read_points(tmp_path / "a.ply"))
    expected = np.rint(given / given.max() * 255).astype("u1")
    np.testing.assert_array_equal(stacked(vertices(tmp_path / "b.ply"), COLOURS), expected, strict=True)


def test_pure_colours_show_under_an_old_pcd_header(tmp_path):
    write_points(tmp_path / "a.pcd", XYZ, named(COLOURS, RGB))
    write_points(tmp_path / "b.pcd", XYZ, named(COLOURS, np.eye(3)), like=read_points(tmp_path / "a.pcd"))
    assert pcd_points(tmp_path / "b.pcd")["rgb"].tolist() == [0xFF0000, 0x00FF00, 0x0000FF]


@pytest.mark.parametrize(("count", "grid"), [(6, "WIDTH 3\nHEIGHT 2"), (5, "WIDTH 5\nHEIGHT 1")])
def test_like_keeps_a_pcd_header(tmp_path, count, grid):
    pose = "VIEWPOINT 612345.125 -6.0 1e-05 0.0 1.0 0.0 0.0"
    layout = "FIELDS x y z intensity\nSIZE 4 4 4 2\nTYPE F F F U\nCOUNT 1 1 1 1"
    (tmp_path / "a.pcd").write_text(f"{layout}\nWIDTH 3\nHEIGHT 2\n{pose}\nDATA ascii\n" + "1 2 3 4\n" * 6)
    xyz, fields = scan = read_points(tmp_path / "a.pcd")
    write_points(tmp_path / "b.pcd", xyz[:count], {"intensity": fields["intensity"][:count]}, like=scan)
    assert f"{layout}\n{grid}\n{pose}\nPOINTS {count}\n".encode() in (tmp_path / "b.pcd").read_bytes()


@pytest.mark.parametrize("source", [".ply", ".pcd", ".laz", ".csv", ".npy"])
def test_fields_to_keep_and_like_of_any_format(tmp_path, source):
    path = tmp_path / f"a{source}"
    write_points(path, XYZ, named("abc", RGB))
    scan = read_points(path, fields=("c", "a"))
    assert [(name, values.tolist()) for name, values in scan.fields.items()] == [
        ("c", [10, 20, 250]),
        ("a", [255, 1, 2]),
    ]
    assert read_points(path, fields=[]).fields == {}
    with pytest.raises(ValueError, match=r"no field 'd'; its fields are .*a, b, c$"):
        read_points(path, fields=["a", "d"])
    with pytest.raises(TypeError, match="list of names"):
        read_points(path, fields="a")
    for target in (".ply", ".pcd", ".las", ".csv", ".npy"):
        write_points(tmp_path / f"b{target}", *scan, like=scan)
        again = read_points(tmp_path / f"b{target}")
        assert (again.xyz.tolist(), again.fields["c"].tolist()) == (XYZ.tolist(), [10, 20, 250])
    with pytest.raises(TypeError, match="like= must be a Scan"):
        write_points(path, XYZ, like=path)


def test_a_scan_is_a_pair_that_carries_its_header(tmp_path):
    write_points(tmp_path / "a.las", XYZ)
    scan = read_points(tmp_path / "a.las")
    assert (len(scan), list(scan._asdict())) == (2, ["xyz", "fields"])
    for other in (pickle.loads(pickle.dumps(scan)), copy.deepcopy(scan), scan._replace(fields={})):
        assert type(other) is Scan and other.header == scan.header and torch.equal(other.xyz, scan.xyz)
    assert torch.utils.data.default_collate([scan, scan]).xyz.shape == (2, 3, 3)


def test_like_refuses_a_scan_that_lost_its_header(tmp_path):
    write_points(tmp_path / "a.las", XYZ)
    scan = read_points(tmp_path / "a.las")
    (loaded,) = torch.utils.data.DataLoader([scan], batch_size=None)
    moved = Scan(scan.xyz.clone(), scan.fields)
    for lost in torch.utils.data.default_collate([scan]), moved, moved._replace(fields={}), loaded:
        with pytest.raises(ValueError, match=r"b\.las: like= has no header"):
            write_points(tmp_path / "b.las", *scan, like=lost)
    write_points(tmp_path / "b.las", *scan, like=Scan(*moved, scan.header))
    assert (tmp_path / "b.las").read_bytes() == (tmp_path / "a.las").read_bytes()


@pytest.mark.parametrize(
    "stored",
    [
        b"\x80\x02cpoints_kernels.io._scan\nScan\nK\x01}\x86\x81.",
        b"ccopy_reg\n_reconstructor\n(cpoints_kernels.io._scan\nScan\nc__builtin__\ntuple\n(I1\n(dttR.",
    ],
)
def test_a_scan_pickled_before_it_had_a_header(stored):
    scan = pickle.loads(stored)
    assert (scan.xyz, scan.fields, scan.header) == (1, {}, None)
