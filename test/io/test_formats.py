import logging
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

from points_kernels.io import read_points

XYZ = (np.random.default_rng(0).integers(-4000, 4000, (40, 3)) / 64).astype(np.float32)
INTENSITY = np.arange(40, dtype=np.uint16) * 1600
RECORDS = np.rec.fromarrays([INTENSITY, *XYZ.T[::-1]], names="Intensity,Z,Y,X")


def write_kitti(path):
    np.column_stack([XYZ, INTENSITY]).tofile(path)


def write_nuscenes(path):
    np.column_stack([XYZ, INTENSITY, np.arange(40, dtype=np.uint8) % 32]).tofile(path)


def write_npy(path):
    with path.open("wb") as file:
        np.save(file, RECORDS)


def write_ply(path, face=(0, 1, 2), faces_first=False, **options):
    plyfile = pytest.importorskip("plyfile")
    faces = np.array([(list(face),)], dtype=[("vertex_indices", "i4", (len(face),))])
    elements = [plyfile.PlyElement.describe(RECORDS, "vertex"), plyfile.PlyElement.describe(faces, "face")]
    plyfile.PlyData(elements[::-1] if faces_first else elements, **options).write(str(path))


def write_pcd(path, encoding):
    pypcd4 = pytest.importorskip("pypcd4")
    names = RECORDS.dtype.names
    cloud = pypcd4.PointCloud.from_points(
        [RECORDS[n] for n in names], names, [RECORDS[n].dtype for n in names]
    )
    cloud.save(path, pypcd4.Encoding(encoding))


def write_las(path, xyz=XYZ, scale=1 / 64, offsets=(0, 0, 0), point_format=3):
    laspy = pytest.importorskip("laspy")
    las = laspy.create(point_format=point_format)
    las.header.scales, las.header.offsets = np.full(3, scale), np.array(offsets, float)
    las.x, las.y, las.z = xyz.T
    las.intensity, las.classification = INTENSITY, np.arange(40) % 7
    las.write(path)


WRITERS = {
    "kitti.bin": write_kitti,
    "nuscenes.pcd.bin": write_nuscenes,
    "records.npy": write_npy,
    "ascii.ply": lambda path: write_ply(path, text=True, faces_first=True),
    "little.ply": lambda path: write_ply(path, byte_order="<"),
    "big.ply": lambda path: write_ply(path, byte_order=">", faces_first=True),
    "quads.ply": lambda path: write_ply(path, face=(0, 1, 2, 3)),
    "ascii.pcd": lambda path: write_pcd(path, "ascii"),
    "binary.pcd": lambda path: write_pcd(path, "binary"),
    "compressed.pcd": lambda path: write_pcd(path, "binary_compressed"),
    "old.las": write_las,
    "old.laz": write_las,
    "layered.laz": lambda path: write_las(path, point_format=6),
}


def sample(folder, name):
    WRITERS[name](folder / name)
    return folder / name


def assert_refused(path, cause=None):
    with pytest.raises(ValueError, match=cause) as caught:
        read_points(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", WRITERS)
def test_values_survive(tmp_path, name):
    path = sample(tmp_path, name).rename(tmp_path / name.upper())
    xyz, fields = read_points(str(path))
    path.write_bytes(b"")  # the tensors must not be views of the file
    assert xyz.dtype == (torch.float64 if ".la" in name else torch.float32)
    assert xyz.is_contiguous()
    assert xyz.tolist() == XYZ.tolist()
    assert (fields["intensity"] + 1).tolist() == (INTENSITY + 1).tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WRITERS)
def test_truncation_is_refused_quietly(tmp_path, name, capfd, caplog):
    path = sample(tmp_path, name)
    content = path.read_bytes()
    caplog.set_level(logging.DEBUG)
    # A sweep cut between points, or text cut inside its last number, is still a valid file.
    for size in range(1, len(content) - (16 if "ascii" in name else 0), 14):
        path.write_bytes(content[:size])
        assert_refused(path)
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


@pytest.mark.parametrize("claim", [41, 4_000_000_000])
@pytest.mark.parametrize("name", sorted(set(WRITERS) - {"kitti.bin", "nuscenes.pcd.bin", "quads.ply"}))
def test_overstated_counts_are_refused(tmp_path, name, claim):
    path = sample(tmp_path, name)
    content = bytearray(path.read_bytes())
    if ".la" in name:
        struct.pack_into("<I", content, 247 if name == "layered.laz" else 107, claim)
    for pattern in (b"vertex %d", b"POINTS %d", b"WIDTH %d"):
        content = content.replace(pattern % 40, pattern % claim)
    path.write_bytes(content.replace(b"(40,), }" + b" " * 10, (b"(%d,), }" % claim).ljust(18)))
    assert_refused(path, "truncated")


@pytest.mark.parametrize("suffix", [".bin", ".npy", ".ply", ".pcd", ".las", ".laz", ".csv"])
def test_empty_and_foreign_files(tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    path.touch()
    assert_refused(path, "empty")
    path.write_bytes(np.random.default_rng(0).bytes(1600))
    assert_refused(path)


def test_missing_and_unknown_files(tmp_path):
    with pytest.raises(FileNotFoundError):
        read_points(tmp_path / "scan.label")
    (tmp_path / "scan.label").write_bytes(bytes(16))
    assert_refused(tmp_path / "scan.label", "unknown extension")


@pytest.mark.parametrize(
    ("name", "module"),
    [("big.ply", "plyfile"), ("binary.pcd", "pypcd4"), ("old.las", "laspy"), ("old.laz", "lazrs")],
)
def test_missing_extra(tmp_path, monkeypatch, name, module):
    path = sample(tmp_path, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"{name}: .*`io` extra: pip install \S*{module}\S*$"):
        read_points(path)


def test_extras_are_imported_lazily():
    code = "import sys, points_kernels.io; assert not {'plyfile', 'laspy', 'pypcd4'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nuscenes_sweep_is_not_read_as_kitti(tmp_path):
    path = sample(tmp_path, "nuscenes.pcd.bin")
    assert read_points(path).fields["ring"][30:34].tolist() == [30, 31, 0, 1]
    assert_refused(path.rename(tmp_path / "sweep.bin"), r"\.pcd\.bin")


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [("f2", torch.float32), (">f4", torch.float32), ("f8", torch.float64), ("i4", torch.float64)],
)
def test_npy_matrix(tmp_path, stored, dtype):
    np.save(tmp_path / "scan.npy", np.array([[1, 2, 3, 4], [5, 6, 7, 8]], stored, order="F"))
    xyz, fields = read_points(tmp_path / "scan.npy")
    assert (xyz.dtype, xyz.is_contiguous(), xyz.tolist()) == (dtype, True, [[1, 2, 3], [5, 6, 7]])
    assert fields["column_3"].tolist() == [4, 8]


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((9, 1), np.int32), r"\[9, 1\]"),
        (np.zeros((3, 100)), "transposed"),
        (np.zeros((0, 3)), "no points"),
        (np.array([{}]), "array of numbers"),
    ],
)
def test_npy_that_is_not_points(tmp_path, array, cause):
    np.save(tmp_path / "scan.npy", array)
    assert_refused(tmp_path / "scan.npy", cause)


def test_las_applies_scale_and_offset(tmp_path):
    offsets = (600_000, 5_400_000, 0)
    points = np.arange(120).reshape(40, 3) * 0.01 + offsets
    write_las(tmp_path / "scan.laz", points, 0.01, offsets)
    xyz, fields = read_points(tmp_path / "scan.laz")
    np.testing.assert_allclose(xyz.numpy(), points, rtol=0, atol=1e-9)
    assert fields["classification"].tolist() == [index % 7 for index in range(40)]


@pytest.mark.parametrize("count", ["records", "chunks"])
def test_laz_with_a_damaged_count(tmp_path, count):
    path = sample(tmp_path, "old.laz")
    content = bytearray(path.read_bytes())
    (points_start,) = struct.unpack_from("<I", content, 96)
    (table_start,) = struct.unpack_from("<q", content, points_start)
    struct.pack_into("<I", content, 100 if count == "records" else table_start + 4, 2**32 - 1)
    path.write_bytes(content)
    assert_refused(path, count)


def test_ply_with_accented_comment(tmp_path):
    path = sample(tmp_path, "little.ply")
    path.write_bytes(path.read_bytes().replace(b"element vertex", "comment Zürich\nelement vertex".encode()))
    assert read_points(path).xyz.tolist() == XYZ.tolist()


def test_ascii_coordinates_outgrow_a_declared_float(tmp_path):
    pytest.importorskip("plyfile")
    header = "ply\nformat ascii 1.0\nelement vertex 1\n" + "".join(f"property float {a}\n" for a in "xyz")
    (tmp_path / "scan.ply").write_text(header + "end_header\n612345.12 5432109.87 0.1\n", newline="\r\n")
    assert read_points(tmp_path / "scan.ply").xyz.tolist() == [[612345.12, 5432109.87, 0.1]]


def test_pcd_colour_vectors_padding_and_nan(tmp_path):
    pytest.importorskip("pypcd4")
    header = b"FIELDS x y z _ rgb hist\nSIZE 4 4 4 1 4 4\nTYPE F F F U F U\nCOUNT 1 1 1 4 1 2\n"
    point = struct.pack("<3f4x3I", 1, float("nan"), 3, 0xFF8A4020, 7, 2**32 - 1)
    (tmp_path / "scan.pcd").write_bytes(header + b"WIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA binary\n" + point)
    xyz, fields = read_points(tmp_path / "scan.pcd")
    np.testing.assert_array_equal(xyz.numpy(), [[1, np.nan, 3]])
    expected = {"red": [0x8A], "green": [0x40], "blue": [0x20], "hist": [[7, 2**32 - 1]]}
    assert {name: values.tolist() for name, values in fields.items()} == expected


def test_old_loosely_spaced_pcd(tmp_path):
    pytest.importorskip("pypcd4")
    header = "# .PCD v.5\nVERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 1\nHEIGHT 1\nPOINTS 1\n"
    (tmp_path / "scan.pcd").write_text(header + "DATA ascii\n1  2\t3 \n\n", newline="\r\n")
    assert read_points(tmp_path / "scan.pcd").xyz.tolist() == [[1, 2, 3]]
