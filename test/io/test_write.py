"""Round trips, checked by `read_points` and by plain readers that share no code with the writers."""

import csv
import errno
import os
import stat
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from points_kernels.io import read_points, write_points
from support.toolkit import package

TEXT = [".txt", ".csv", ".tsv", ".xyz"]
LAS = [".las", ".laz"]
SUFFIXES = [".ply", ".pcd", *LAS, ".npy", *TEXT]
XYZ = np.array([[1.5, -2.25, 0.5], [3, 4.5, -1]])
ONES = np.ones(2, np.float32)


@pytest.fixture(autouse=True, scope="module")
def extras():
    for name in ("plyfile", "pypcd4", "laspy", "lazrs"):
        package(name)


def by_name(records):
    return {name: records[name] for name in records.dtype.names}


def plain_ply(path):
    header, body = path.read_bytes().split(b"\nend_header\n", 1)
    magic, encoding, element, *properties = (line.split() for line in header.decode("ascii").split("\n"))
    assert (magic, encoding[1], element[1]) == (["ply"], "binary_little_endian", "vertex")
    types = dict(
        zip(["char", "uchar", "short", "ushort", "int", "uint", "float", "double"], "bBhHiIfd", strict=True)
    )
    records = np.frombuffer(body, [(name, "<" + types[kind]) for _, kind, name in properties])
    assert len(records) == int(element[2])
    return by_name(records)


def plain_pcd(path):
    header, body = path.read_bytes().split(b"\nDATA binary\n", 1)
    entries = {key: words for key, *words in map(str.split, header.decode("ascii").split("\n"))}
    layout = zip(*(entries[key] for key in ("FIELDS", "TYPE", "SIZE", "COUNT")), strict=True)
    dtype = [
        (name, f"<{kind.lower()}{size}", () if n == "1" else (int(n),)) for name, kind, size, n in layout
    ]
    records = np.frombuffer(body, dtype)
    assert entries["POINTS"] == entries["WIDTH"] == [str(len(records))]
    return by_name(records)


def plain_las(path):
    """Point format 6 of LAS 1.4, with LASzip for the decompression."""
    content = path.read_bytes()
    header_size, start, _, point_format, size = struct.unpack_from("<HIIBH", content, 94)
    assert (content[24:26], point_format & 63, point_format > 63) == (b"\1\4", 6, path.suffix == ".laz")
    (count,) = struct.unpack_from("<Q", content, 247)
    body = bytearray(content[start:])
    if path.suffix == ".laz":
        body = bytearray(count * size)
        with path.open("rb") as file:
            package("laszip").LasUnZipper(file).decompress_into(body)
    dtype = [
        ("steps", "<3i4"),
        ("intensity", "<u2"),
        ("_flags", "<u2"),
        ("classification", "u1"),
        ("_", "V13"),
    ]
    if size > 30:
        (record_size,) = struct.unpack_from("<H", content, header_size + 20)
        for kind, name in struct.iter_unpack("<2xBx32s156x", content[header_size + 54 :][:record_size]):
            shape = () if kind <= 10 else ((kind - 1) // 10 + 1,)
            dtype.append((name.rstrip(b"\0").decode(), "<" + "BbHhIiQqfd"[(kind - 1) % 10], shape))
    records = np.frombuffer(body, dtype, count)
    scales, offsets, *bounds = np.split(np.frombuffer(content, "<f8", 12, 131), 4)
    xyz = records["steps"] * scales + offsets
    np.testing.assert_array_equal(np.concatenate(bounds), np.stack([xyz.max(0), xyz.min(0)], 1).ravel())
    assert (scales <= 1e-2).all()
    return by_name(records) | dict(zip("xyz", xyz.T, strict=True))


def plain_npy(path):
    array = np.load(path)
    return by_name(array) if array.dtype.names else dict(zip("xyz", array.T, strict=True))


def plain_text(path):
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file, delimiter={".csv": ",", ".tsv": "\t"}.get(path.suffix, " ")))
    names = rows.pop(0) if rows[0][0] == "x" else "xyz"
    numbers = [[int(cell) if cell.lstrip("-").isdigit() else float(cell) for cell in row] for row in rows]
    return dict(zip(names, map(np.array, zip(*numbers, strict=True)), strict=True))


PLAIN_READERS = {".ply": plain_ply, ".pcd": plain_pcd, ".npy": plain_npy}
PLAIN_READERS |= dict.fromkeys(LAS, plain_las) | dict.fromkeys(TEXT, plain_text)


@st.composite
def clouds(draw, suffix):
    count = draw(st.integers(1, 12))
    dtype = np.dtype(draw(st.sampled_from(["f4", "f8"])))
    if suffix in LAS or draw(st.booleans()):
        local = draw(arrays("f8", (count, 3), elements=st.floats(-5000, 5000)))
        origin = draw(st.sampled_from([(0, 0, 0), (7e5, 6.26e6, 100)]))
        xyz = (local.round(draw(st.sampled_from([0, 2, 12]))) + origin).astype(dtype)
    else:
        xyz = draw(arrays(dtype, (count, 3)))
    shapes = {".pcd": [(), (2,), (33,)], ".npy": [(), (1,), (5,)]} | dict.fromkeys(LAS, ((), (2,), (3,)))
    fields = {}
    for name in draw(st.sets(st.from_regex(r"f[a-z0-9_.]{0,9}", fullmatch=True), max_size=4).map(sorted)):
        kind = draw(st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "f2", "f4", "f8"]))
        elements = st.integers(-(2**31), 2**31 - 1) if (kind, suffix) == ("i8", ".ply") else None
        shape = draw(st.sampled_from(shapes.get(suffix, [()])))
        fields[name] = draw(arrays(kind, (count, *shape), elements=elements))
    return xyz, fields


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_round_trip(suffix, data):
    xyz, fields = data.draw(clouds(suffix))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"scan{suffix}")
        write_points(path, xyz, fields)
        scan, plain = read_points(path), PLAIN_READERS[suffix](path)
        assert os.listdir(folder) == [path.name]

    # Text holds the digits that identify a float32, so a plain reader must round them to one.
    plain_xyz = np.stack([plain[axis] for axis in "xyz"], 1).astype(xyz.dtype if suffix in TEXT else "f8")
    for found in (scan.xyz.numpy(), plain_xyz):
        if suffix in LAS:  # 10 km fit in steps of 0.01 mm
            np.testing.assert_allclose(found, xyz.astype("f8"), rtol=0, atol=5.01e-6)
        else:
            np.testing.assert_array_equal(found, xyz)
    assert list(scan.fields)[len(scan.fields) - len(fields) :] == list(fields)
    assert suffix in LAS or len(scan.fields) == len(fields)
    for name, values in fields.items():
        assert scan.fields[name].shape == values.shape
        assert scan.fields[name].is_floating_point() == (values.dtype.kind == "f")
        np.testing.assert_array_equal(scan.fields[name].numpy(), values)
        np.testing.assert_array_equal(
            plain[name].astype(values.dtype) if suffix in TEXT else plain[name], values
        )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_tensors_as_a_model_leaves_them(tmp_path, suffix):
    xyz = torch.tensor(XYZ.T.copy(), dtype=torch.bfloat16, requires_grad=True).T
    logits = torch.tensor([[0.5, 2], [3, 1]], requires_grad=True)
    path = tmp_path / f"SCAN{suffix.upper()}"
    write_points(str(path), xyz, {"label": logits.argmax(1), "Score": logits[:, 0], "kept": logits[:, 0] > 1})
    scan = read_points(path)
    assert scan.xyz.tolist() == XYZ.tolist()
    assert [scan.fields[name].tolist() for name in ("label", "score", "kept")] == [[1, 0], [0.5, 3], [0, 1]]


@pytest.mark.parametrize("suffix", sorted(set(SUFFIXES) - {".npy"}))
def test_a_column_is_one_value_a_point(tmp_path, suffix):
    write_points(tmp_path / f"scan{suffix}", XYZ, {"score": torch.tensor([[0.5], [2]])})
    assert PLAIN_READERS[suffix](tmp_path / f"scan{suffix}")["score"].tolist() == [0.5, 2]


def test_text_keeps_float32_of_every_size_and_round_float64(tmp_path):
    rng = np.random.default_rng(0)
    fields = {f"e{power}": rng.uniform(1, 10, 2000) * 10.0**power for power in range(-44, 38)}
    fields = {name: values.astype("f4") for name, values in fields.items()} | {"time": np.arange(2000) / 10}
    xyz = rng.uniform(-99, 99, (2000, 3)).round(3)
    write_points(tmp_path / "scan.csv", xyz, fields)
    scan = read_points(tmp_path / "scan.csv")
    np.testing.assert_array_equal(scan.xyz.numpy(), xyz, strict=True)
    for name, values in fields.items():
        np.testing.assert_array_equal(scan.fields[name].numpy(), values, strict=True)


@pytest.mark.parametrize("suffix", LAS)
def test_las_puts_standard_fields_where_viewers_look(tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    write_points(path, XYZ, {"classification": np.array([2, 200]), "intensity": np.array([0.0, 65535.0])})
    plain = plain_las(path)
    assert (plain["classification"].tolist(), plain["intensity"].tolist()) == ([2, 200], [0, 65535])


@pytest.mark.parametrize("point_format", range(11))
def test_a_las_file_can_be_written_back(tmp_path, point_format):
    laspy, rng = package("laspy"), np.random.default_rng(0)
    data = laspy.create(point_format=point_format)
    data.header.offsets = np.array([7e5, 6.26e6, 0])
    data.x, data.y, data.z = (rng.uniform(0, 900, (50, 3)) + data.header.offsets).T
    for name in list(data.point_format.dimension_names)[3:]:
        data[name] = rng.integers(0, 2, 50)
    data.write(tmp_path / "first.las")
    first = read_points(tmp_path / "first.las")
    write_points(tmp_path / "second.laz", *first)
    second = read_points(tmp_path / "second.laz")
    torch.testing.assert_close(second.xyz, first.xyz, rtol=0, atol=2e-9)
    torch.testing.assert_close({name: second.fields[name] for name in first.fields}, first.fields)


def test_las_keeps_degrees_to_a_fraction_of_a_millimetre(tmp_path):
    xyz = np.array([[11.57549312345, 48.13715401234, 519.1], [11.6, 48.2, 520]])
    write_points(tmp_path / "scan.las", xyz)
    np.testing.assert_allclose(read_points(tmp_path / "scan.las").xyz, xyz, rtol=0, atol=1e-9)


@pytest.mark.parametrize("channels", [3, 4])
def test_pcd_packs_colour(tmp_path, channels):
    names = ["red", "green", "blue", "alpha"][:channels]
    fields = {name: torch.tensor([index + 1, 255], dtype=torch.uint8) for index, name in enumerate(names)}
    write_points(tmp_path / "scan.pcd", XYZ, fields)
    packed = plain_pcd(tmp_path / "scan.pcd")["rgba"[:channels]]
    assert packed.tolist() == ([0x010203, 0xFFFFFF] if channels == 3 else [0x04010203, 0xFFFFFFFF])
    torch.testing.assert_close(read_points(tmp_path / "scan.pcd").fields, fields)


ODD_NAMES = ["=1+1", "+a", "-a", "@sum(a1)", "a,b", "a;b", "a|b", "a b", "a\tb", "a\nb", "a\rb", "a\u2028b"]
ODD_NAMES += [
    'a"b',
    "#a",
    "a //b",
    "a (m)",
    "höhe",
    "高度",
    "7",
    "nan",
    "_",
    "",
    " a",
    "x",
    "Z",
    "a\0",
    "a" * 40,
]
ODD_NAMES += ["elevation", "rgb", "end_header", "DATA", "bit_fields", "return_num", "h__0000", "extra_1"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_odd_names_come_back_or_are_refused(tmp_path, suffix):
    path, kept = tmp_path / f"scan{suffix}", []
    for name in ODD_NAMES:
        try:
            write_points(path, XYZ, {name: ONES, "last": 2 * ONES})
        except ValueError as error:
            assert f"field {name!r}" in str(error) and len(str(error).splitlines()) == 1
            continue
        kept.append(name)
        xyz, fields = read_points(path)
        assert (xyz.tolist(), fields[name.lower()].tolist()) == (XYZ.tolist(), [1, 1])
        assert fields["last"].tolist() == [2, 2]
        assert suffix in LAS or name in PLAIN_READERS[suffix](path)
    assert "elevation" in kept
    assert suffix not in TEXT or not any(name.startswith(("=", "+", "-", "@")) for name in kept)


@pytest.mark.parametrize(
    ("suffix", "xyz", "fields", "cause"),
    [
        (".ply", XYZ, {"time": np.array([0, 2**40])}, "field 'time'.*32 bits"),
        (".ply", XYZ, {"normal": XYZ}, "field 'normal'"),
        (".csv", XYZ, {"normal": XYZ}, "field 'normal'"),
        (".pts", XYZ, {"label": ONES}, "field 'label'.*only intensity"),
        (".pts", XYZ, {"red": ONES}, "field 'red'"),
        (".las", XYZ, {"logits": np.ones((2, 4))}, "field 'logits'"),
        (".las", XYZ, {"intensity": ONES / 2}, "field 'intensity'.*0 to 65535"),
        (".las", XYZ, {"red": ONES * np.nan}, "field 'red'"),
        (".laz", XYZ, {"classification": np.array([-1, 2])}, "field 'classification'.*0 to 255"),
        (".las", XYZ, {"return_number": np.array([1, 16])}, "field 'return_number'.*0 to 15"),
        (".las", XYZ, {"gps_time": np.array([1, 2**60 + 1])}, "field 'gps_time'"),
        (".las", XYZ, {f"f{index}": ONES for index in range(342)}, "field 'f341'"),
        (".las", XYZ * np.nan, {}, "xyz is not finite"),
        (".las", XYZ * 1e7, {}, "xyz spans"),
        (".npy", XYZ, {f"f{index}": ONES for index in range(700)}, "stack fields such as 'f699'"),
        (".npy", XYZ, {"id": np.array([0, 2**63], "u8")}, "field 'id'"),
        (".npy", XYZ, {"id": np.ma.array([1, 2], mask=[0, 1])}, "field 'id' has masked"),
        (".npy", XYZ, {"label": np.ones(3)}, r"field 'label'.*N = 2, got \[3\]"),
        (".npy", XYZ.T, {}, r"xyz must be \[N,3\]"),
        (".npy", XYZ[:0], {}, "at least one point"),
        (".npy", np.full((1, 3), 2**53 + 1), {}, "float64 would round"),
        (".bin", XYZ, {}, "cannot write this extension"),
    ],
)
def test_what_a_format_cannot_hold(tmp_path, suffix, xyz, fields, cause):
    path = tmp_path / f"scan{suffix}"
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match=rf"scan\{suffix}: .*{cause}"):
        write_points(path, xyz, fields)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"earlier", [path.name])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"name": np.array(["a", "b"])}, "'name'"),
        ({"z2": ONES * 1j}, "'z2'"),
        ({3: ONES}, "3"),
        ([ONES], "list"),
    ],
)
def test_fields_of_the_wrong_type(tmp_path, fields, cause):
    with pytest.raises(TypeError, match=cause):
        write_points(tmp_path / "scan.npy", XYZ, fields)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_write_that_runs_out_of_room_leaves_the_earlier_file(tmp_path, suffix):
    resource, path = package("resource"), tmp_path / f"scan{suffix}"
    write_points(path, XYZ)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=path.name):
            write_points(path, torch.rand(5000, 3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (read_points(path).xyz.tolist(), os.listdir(tmp_path)) == (XYZ.tolist(), [path.name])


@pytest.mark.linux
def test_replacing_keeps_a_link_and_the_permissions(tmp_path):
    target, link = tmp_path / "target.npy", tmp_path / "link.npy"
    target.touch(0o600)
    link.symlink_to(target)
    write_points(link, XYZ)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert np.load(target).tolist() == XYZ.tolist()


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent[/\\]+scan\.ply") as caught:
        write_points(tmp_path / "absent/scan.ply", XYZ)
    assert caught.value.errno == errno.ENOENT


@pytest.mark.parametrize(
    ("suffix", "module"), [(".ply", "plyfile"), (".pcd", "pypcd4"), (".las", "laspy"), (".laz", "lazrs")]
)
def test_missing_extra(tmp_path, monkeypatch, suffix, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"`io` extra: pip install \S*{module}"):
        write_points(tmp_path / f"scan{suffix}", XYZ)
    assert not os.listdir(tmp_path)
