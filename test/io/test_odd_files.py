"""Sound PLY, PCD, LAS and NumPy files, as real writers leave them."""

import io
import logging
import random
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from points_kernels.io import read_points, write_points
from support.toolkit import package

XYZ = [[1.5, -2.25, 0.5], [3, 4.5, -1], [-7.25, 0.125, 2], [8.5, 6, 0.75]]
ROWS = "".join(f"{x} {y} {z}\n" for x, y, z in XYZ)
BLOCKS = np.array(XYZ, "<f4").T.tobytes()


@pytest.fixture
def read(tmp_path):
    def read(suffix, content, xyz=XYZ):
        (tmp_path / f"scan{suffix}").write_bytes(content)
        scan = read_points(tmp_path / f"scan{suffix}")
        assert scan.xyz.tolist() == xyz
        return {name: values.tolist() for name, values in scan.fields.items()}

    return read


def ply(encoding, *properties):
    package("plyfile")
    lines = [f"property {line}" for line in ("float x", "float y", "float z", *properties)]
    return "\n".join(["ply", f"format {encoding} 1.0", "element vertex 4", *lines, "end_header\n"]).encode()


def pcd(encoding, *fields):
    package("pypcd4")
    columns = zip(*(field.split() for field in ("x 4 F 1", "y 4 F 1", "z 4 F 1", *fields)), strict=True)
    keys = ("FIELDS", "SIZE", "TYPE", "COUNT")
    lines = [" ".join([key, *words]) for key, words in zip(keys, columns, strict=True)]
    return "\n".join([*lines, "WIDTH 4", "HEIGHT 1", "POINTS 4", f"DATA {encoding}\n"]).encode()


def lzf(data):
    """Literal runs alone are valid LZF."""
    runs = [data[start : start + 32] for start in range(0, len(data), 32)]
    packed = b"".join(bytes([len(run) - 1]) + run for run in runs)
    return struct.pack("<II", len(packed), len(data)) + packed


def las(point_format=6, extra=None, compress=False):
    laspy = package("laspy")
    data = laspy.create(point_format=point_format, file_version="1.4")
    data.header.scales = np.full(3, 0.125)
    if extra:
        data.add_extra_dim(laspy.ExtraBytesParams(extra, "f4", "degrees"))
    data.x, data.y, data.z = np.array(XYZ).T
    data.intensity = [9] * 4
    if extra:
        data[extra] = [1, 2, 3, 4]
    stream = io.BytesIO()
    data.write(stream, do_compress=compress, laz_backend=laspy.LazBackend.Lazrs)
    return bytearray(stream.getvalue())


@pytest.mark.parametrize("padding", [[], ["_ 1 U 4"]])
def test_compressed_pcd_keeps_a_points_vector_together(read, padding):
    body = lzf(BLOCKS + np.arange(12, dtype="<f4").tobytes() + bytes([5, 6, 7, 8]))
    fields = read(".pcd", pcd("binary_compressed", *padding, "fpfh 4 F 3", "ring 1 U 1") + body)
    assert fields == {"fpfh": [[3 * i, 3 * i + 1, 3 * i + 2] for i in range(4)], "ring": [5, 6, 7, 8]}


def test_compressed_pcd_with_more_points_than_it_declares(read):
    with pytest.raises(ValueError, match="miscounted"):  # every block but the first would be misplaced
        read(".pcd", pcd("binary_compressed") + lzf(BLOCKS + bytes(12)))


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_padding_of_no_bytes(read, encoding):
    bodies = {
        "ascii": "".join(f"{x} {y} {z} {ring}\n" for ring, (x, y, z) in enumerate(XYZ)).encode(),
        "binary": b"".join(struct.pack("<3fH", *point, ring) for ring, point in enumerate(XYZ)),
        "binary_compressed": lzf(BLOCKS + struct.pack("<4H", *range(4))),
    }
    header = pcd(encoding, "_ 1 U 0", "ring 2 U 1", "_ 1 U 0")
    assert read(".pcd", header + bodies[encoding]) == {"ring": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Range", "range"], ["Range", "range"]),
        (["Range", "Ring"], ["range", "ring"]),
        (["range", "range", "range_2"], ["range", "range_3", "range_2"]),
        (["X", "normal[0]"], ["X", "normal[0]"]),
        (["höhe", "a__0001"], ["höhe", "a__0001"]),
    ],
)
@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".txt"])
def test_no_name_costs_a_column(read, suffix, names, expected):
    if suffix == ".txt":  # where brackets hold a unit
        header, expected = " ".join(["x y z", *names, "\n"]).encode(), [n.split("[")[0] for n in expected]
    elif suffix == ".ply":
        header = ply("ascii", *(f"int {name}" for name in names))
    else:
        header = pcd("ascii", *(f"{name} 4 I 1" for name in names))
    body = ROWS.replace("\n", "".join(f" {index + 5}" for index in range(len(names))) + "\n")
    assert read(suffix, header + body.encode()) == {name: [i + 5] * 4 for i, name in enumerate(expected)}


def test_record_names_that_differ_in_case(read):
    stream = io.BytesIO()
    np.save(stream, np.rec.fromarrays([[7] * 4, *np.array(XYZ).T], names="x,X,Y,Z"))
    assert read(".npy", stream.getvalue()) == {"x": [7] * 4}


def test_packed_colour_beside_a_field_of_its_name(read):
    body = b"".join(struct.pack("<3fBI", *point, 9, 0x010203) for point in XYZ)
    fields = read(".pcd", pcd("binary", "red 1 U 1", "rgb 4 U 1") + body)
    assert fields == {"red": [9] * 4, "red_2": [1] * 4, "green": [2] * 4, "blue": [3] * 4}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (b"Intensity", "Intensity"),
        (b"intensity", "intensity_2"),
        (b"x", "x_2"),
        (b"X", "X"),
        (b"return_num", "return_num"),
        (b"angle \xb0", "angle \\xb0"),
    ],
)
def test_las_extra_field_with_an_awkward_name(read, name, expected):
    content = las(extra="placeholder").replace(b"placeholder", name.ljust(11, b"\0"))
    fields = read(".las", content.replace(b"degrees", b"\xb0\0\0\0\0\0\0"))
    assert (fields["intensity"], fields[expected]) == ([9] * 4, [1, 2, 3, 4])


@pytest.mark.parametrize("size", [4, 8, 16, 24])
def test_las_extra_bytes_without_a_type(read, size):
    laspy = package("laspy")
    data = laspy.read(io.BytesIO(las()))
    data.add_extra_dim(laspy.ExtraBytesParams("raw", f"{size}u1"))
    data.points.array["raw"] = np.arange(4 * size).reshape(4, size)
    stream = io.BytesIO()
    data.write(stream)
    assert read(".las", stream.getvalue())["raw"] == np.arange(4 * size).reshape(4, size).tolist()


def test_las_extra_fields_with_a_scale(read):
    laspy = package("laspy")
    data = laspy.read(io.BytesIO(las()))
    data.add_extra_dim(laspy.ExtraBytesParams("gain", "u1", scales=[0.5], offsets=[10]))
    data.add_extra_dim(laspy.ExtraBytesParams("span", "2i2", scales=[0.25, 2], offsets=[0, 1]))
    data.points.array["gain"], data.points.array["span"] = [0, 1, 2, 255], [-1, 3]
    stream = io.BytesIO()
    data.write(stream)
    fields = read(".las", stream.getvalue())
    assert (fields["gain"], fields["span"]) == ([10, 10.5, 11, 137.5], [[-0.25, 7]] * 4)


@pytest.mark.parametrize("compress", [False, True])
def test_las_with_only_the_legacy_count(read, compress):
    content = las(1, compress=compress)
    struct.pack_into("<I", content, 107, 4)
    struct.pack_into("<Q", content, 247, 0)
    assert read(".las", content)["intensity"] == [9] * 4


def test_las_with_an_impossible_date(read):
    content = las()
    struct.pack_into("<HH", content, 90, 0, 1)
    assert read(".las", content)["intensity"] == [9] * 4


def test_unchunked_laz_is_refused_as_such(read):
    content = las(3, compress=True)
    (points_start,) = struct.unpack_from("<I", content, 96)
    (table_start,) = struct.unpack_from("<q", content, points_start)
    struct.pack_into("<H", content, content.index(b"laszip encoded") + 52, 1)
    with pytest.raises(ValueError, match=r"laz: unchunked LAZ.*not supported"):
        read(".laz", content[:points_start] + content[points_start + 8 : table_start])


def test_laz_layer_that_claims_gigabytes(read):
    content = las(compress=True)
    (points_start,) = struct.unpack_from("<I", content, 96)
    struct.pack_into("<I", content, points_start + 8 + 30 + 4, 2**32 - 1)
    with pytest.raises(ValueError, match="chunk declares more bytes"):
        read(".laz", content)


def test_ascii_ply_with_lists_keeps_map_coordinates(read):
    xyz = [[500001.51 + index, 5399997.76, 0.5] for index in range(4)]
    body = "".join(f"{x} {y} {z} {i} {'7 ' * i} {i}\n" for i, (x, y, z) in enumerate(xyz))
    fields = read(".ply", ply("ascii", "list uchar int views", "uchar ring") + body.encode(), xyz)
    assert fields == {"ring": [0, 1, 2, 3]}


@pytest.mark.parametrize("lengths", [[4, 4, 4, 4], [0, 3, 1, 2], [9, 0, 0, 0]])
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_with_padding_lists_and_int64(read, encoding, lengths):
    labels, body = [-1, 2**62 + 1, 0x7FF0_0000_0000_0001, 3], b""  # as a double, one is a signalling NaN
    for point, length, label in zip(XYZ, lengths, labels, strict=True):
        values = [*point, length, *[0] * length, label, 1, 0]
        if encoding == "ascii":
            body += " ".join(map(str, values)).encode() + b"\n"
        else:
            body += struct.pack(f"{'>' if 'big' in encoding else '<'}3fI{length}BqIB", *values)
    header = ply(encoding, "list uint uchar _", "int64 class", "list uint uchar _")
    assert read(".ply", header + body) == {"class": labels}


@pytest.mark.parametrize(
    "change",
    [
        lambda header: b"\xef\xbb\xbf" + header,
        lambda header: header.replace(b"end_header", b"end_header "),
        lambda header: header.replace(b"\n", b" \r\n"),
        lambda header: header.replace(b"\n", b"\r"),
        lambda header: header.replace(b"\n", b"\r\n", 2),
        lambda header: header.replace(b"element", b"comment Z\xfcrich end_header\n\nelement"),
    ],
)
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_ply_headers_as_editors_leave_them(read, change, encoding):
    body = ROWS.encode() if encoding == "ascii" else np.array(XYZ, "<f4").tobytes()
    assert read(".ply", change(ply(encoding)) + body) == {}


@pytest.mark.parametrize(
    "change",
    [
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: content.replace(b"\n", b"\r"),
        lambda content: content.replace(b"POINTS 4\n", b""),
        lambda content: content.replace(b"ascii", b"ASCII "),
    ],
)
def test_pcd_headers_as_editors_leave_them(read, change):
    assert read(".pcd", change(pcd("ascii") + ROWS.encode())) == {}


@pytest.mark.parametrize("suffix", [".csv", ".ply", ".pcd", ".laz", ".npy"])
def test_threads_leave_the_process_as_it_was(tmp_path, monkeypatch, suffix):
    package("plyfile"), package("pypcd4"), package("laspy")
    path = tmp_path / f"scan{suffix}"
    write_points(path, np.array(XYZ * 500))
    read_points(path)  # a library may add filters of its own when it is imported

    def state():
        return list(warnings.filters), logging.getLogger("laspy").level, random.getstate()

    before = state()
    monkeypatch.setattr(warnings, "catch_warnings", None)  # makes the race a certain failure
    with ThreadPoolExecutor(4) as pool:
        assert all(scan.xyz.tolist() == XYZ * 500 for scan in pool.map(read_points, [path] * 16))
    monkeypatch.undo()
    assert state() == before
