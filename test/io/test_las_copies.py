"""A LAS or LAZ file is read and written back. laspy makes the sources, and LASzip decompresses the copies."""

import io
import multiprocessing
import os
import struct
import tracemalloc

import numpy as np
import pytest
import torch

from points_kernels.io import read_points, write_points
from support.toolkit import package

laspy, lazrs, laszip = package("laspy"), package("lazrs"), package("laszip")

WKT = 'PROJCS["RGF93 / Lambert-93"]'
OFFSET = (700_000.123456789, 6_260_000.987654321, -3.0)
FORMATS = {"1.1": range(2), "1.2": range(4), "1.3": range(6), "1.4": range(11), "1.5": range(6, 11)}


def survey(point_format=6, version="1.4", count=40, extras=()):
    """Every bit of every point is random, except that floats are finite and returns are possible."""
    rng = np.random.default_rng(0)
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = np.array([0.01, 0.025, 0.001]), np.array(OFFSET)
    header.global_encoding.gps_time_type, header.file_source_id = 1, 77
    header.add_extra_dims(list(extras))
    header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "WKT", WKT.encode() + bytes(3)))
    header.vlrs.append(laspy.VLR("LASF_Spec", 0, "classes", b"\2bare-earth\0\0\0\0\0"))
    dtype = header.point_format.dtype()
    array = np.frombuffer(bytearray(rng.bytes(count * dtype.itemsize)), dtype)
    for name in dtype.names:
        if dtype[name].kind == "f" or dtype[name].itemsize == 8:
            array[name] = rng.uniform(0, 3e8, count)
    las = laspy.LasData(header, laspy.PackedPointRecord(array, header.point_format))
    las.return_number = rng.integers(1, 6, count)
    if point_format > 8:  # see test_wave_packets_are_never_garbled
        las.scanner_channel = np.ones(count, np.uint8)
    if version >= "1.4":
        las.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("maker", 9, "after the points", rng.bytes(70_000))])
    return las


def save(las, path):
    las.write(path, laz_backend=laspy.LazBackend.Lazrs)
    return read_points(path)


def load(path):
    return laspy.read(path, laz_backend=laspy.LazBackend.Laszip)


def records(las):
    both = [*las.vlrs, *(las.evlrs or [])]
    return [(r.user_id, r.record_id, r.record_data_bytes()) for r in both if r.record_id != 22204]


@pytest.mark.parametrize(("version", "point_format"), [(v, f) for v in FORMATS for f in FORMATS[v]])
def test_a_copy_is_the_same_file(tmp_path, version, point_format):
    extras = [laspy.ExtraBytesParams("Gain", "2i2", scales=[0.5, 3], offsets=[1, 2], no_data=[-9, -9])]
    scan = save(survey(point_format, version, extras=extras), tmp_path / "a.las")
    write_points(tmp_path / "b.laz", *scan, like=scan)
    scan = read_points(tmp_path / "b.laz")
    write_points(tmp_path / "c.las", *scan, like=scan)
    assert (tmp_path / "c.las").read_bytes() == (tmp_path / "a.las").read_bytes()


def test_what_laspy_would_not_write_back(tmp_path):
    save(survey(1, "1.1"), tmp_path / "a.las")
    content = bytearray((tmp_path / "a.las").read_bytes())
    (start,) = struct.unpack_from("<I", content, 96)
    content[25], content[26:31], content[90:94] = 0, b"G\xe9om\xe8", b"\0\0\1\0"  # version, system, date
    struct.pack_into("<H16s4x32s", content, 227, 0xAABB, b"sixteen letters!", b"\xb0" * 32)
    struct.pack_into("<HH", content, 227 + 18, 5, len(WKT) + 1)
    content[start:start] = b"\xdd\xcc"
    struct.pack_into("<I", content, 96, start + 2)
    (tmp_path / "a.las").write_bytes(content)
    scan = read_points(tmp_path / "a.las")
    write_points(tmp_path / "b.las", *scan, like=scan)
    assert scan.header.version == "1.0" and (tmp_path / "b.las").read_bytes() == content


def test_waveforms_in_las_1_3(tmp_path):
    save(survey(4, "1.3"), tmp_path / "a.las")
    content = bytearray((tmp_path / "a.las").read_bytes())
    struct.pack_into("<Q", content, 227, len(content))
    waveforms = struct.pack("<2x16sHQ32x", b"LASF_Spec", 65535, 5) + b"waves"
    (tmp_path / "a.las").write_bytes(content + waveforms)
    scan = read_points(tmp_path / "a.las")
    write_points(tmp_path / "b.las", scan.xyz[:3], like=scan)
    copy = (tmp_path / "b.las").read_bytes()
    assert copy[struct.unpack_from("<Q", copy, 227)[0] :] == waveforms


def test_wave_packets_are_never_garbled(tmp_path):
    source = survey(9)
    source.scanner_channel = np.arange(40) % 2
    scan = save(source, tmp_path / "a.las")
    try:
        write_points(tmp_path / "b.laz", *scan, like=scan)
    except ValueError as error:  # as with lazrs 0.8
        assert "wave packets" in str(error) and os.listdir(tmp_path) == ["a.las"]
    else:
        assert load(tmp_path / "b.laz").points.array.tobytes() == source.points.array.tobytes()


@pytest.mark.parametrize("point_format", [3, 8])
@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_relabelled_subset_of_several_chunks(tmp_path, point_format, suffix):
    source, rows = survey(point_format, count=60_000), np.arange(60_000) % 9 > 0
    scan = save(source, tmp_path / f"a{suffix}")
    fields = {name: values[rows] for name, values in scan.fields.items()}
    classes = torch.arange(rows.sum()) % (32 if point_format < 6 else 256)
    write_points(tmp_path / f"b{suffix}", scan.xyz[rows], fields | {"classification": classes}, like=scan)
    copy = load(tmp_path / f"b{suffix}")
    source.points = source.points[rows]
    source.classification = classes.numpy()
    assert copy.points.array.tobytes() == source.points.array.tobytes()
    assert records(copy) == records(load(tmp_path / f"a{suffix}"))
    for name in ("scales", "offsets", "mins", "maxs", "point_count", "number_of_points_by_return"):
        np.testing.assert_array_equal(getattr(copy.header, name), getattr(source.header, name))


def test_the_header_can_be_read(tmp_path):
    header = save(survey(7), tmp_path / "a.laz").header
    assert (header.version, header.point_format, header.standard_time, header.wkt) == ("1.4", 7, True, WKT)
    assert (header.scale, header.offset) == ((0.01, 0.025, 0.001), OFFSET)
    assert [(r.user_id, r.record_id, len(r.data)) for r in header.evlrs] == [(b"maker", 9, 70_000)]


@pytest.mark.parametrize(("point_format", "count"), [(3, 100_001), (7, 100_000), (10, 40)])
def test_several_threads_give_the_same_file(tmp_path, two_threads, point_format, count):
    source = survey(point_format, count=40)
    source.points = source.points[np.arange(count) % 39]
    source.write(tmp_path / "a.laz", laz_backend=laspy.LazBackend.Lazrs)
    scan = read_points(tmp_path / "a.laz", parallel=True)
    for name, parallel in ("one.laz", False), ("two.laz", True):
        write_points(tmp_path / name, *scan, like=scan, parallel=parallel)
    assert (tmp_path / "two.laz").read_bytes() == (tmp_path / "one.laz").read_bytes()
    assert load(tmp_path / "two.laz").points.array.tobytes() == source.points.array.tobytes()


@pytest.mark.parametrize("point_format", [3, 7])
def test_several_threads_notice_an_overstated_count(tmp_path, two_threads, point_format):
    save(survey(point_format), tmp_path / "a.laz")
    content = bytearray((tmp_path / "a.laz").read_bytes())
    struct.pack_into("<Q", content, 247, 4000)
    (tmp_path / "a.laz").write_bytes(content)
    with pytest.raises(ValueError, match="truncated: the compressed data ends"):
        read_points(tmp_path / "a.laz", parallel=True)


def test_lazrs_starts_no_threads_unless_asked(tmp_path, two_threads, monkeypatch):
    """They would hang laspy in forked workers."""
    compress, asked = lazrs.compress_points, []
    monkeypatch.setattr(lazrs, "compress_points", lambda *given: asked.append(given[2]) or compress(*given))
    monkeypatch.delattr(lazrs, "decompress_points_with_chunk_table")
    write_points(tmp_path / "a.laz", np.eye(3))
    read_points(tmp_path / "a.laz")
    torch.set_num_threads(1)
    write_points(tmp_path / "b.laz", *read_points(tmp_path / "a.laz", parallel=True), parallel=True)
    assert asked == [False, False]


def count_on_two_threads(path):
    torch.set_num_threads(2)
    write_points(path, *read_points(path, parallel=True), parallel=True)
    return len(read_points(path, parallel=True).xyz)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_lazrs_threads(tmp_path, two_threads):
    path = tmp_path / "a.laz"
    write_points(path, np.arange(180_000).reshape(-1, 3), parallel=True)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count_on_two_threads, [path]).get(60) == 60_000


@pytest.mark.parametrize("parallel", [False, True])
def test_copc_becomes_plain_laz(tmp_path, two_threads, parallel):
    """Its chunks differ in length, and its two records say where they are."""
    source, stream = survey(), io.BytesIO()
    source.evlrs = None
    settings = lazrs.LazVlr.new_for_compression(6, 0, True)
    source.vlrs.insert(0, laspy.VLR("copc", 1, "", bytes(160)))
    source.vlrs.append(laspy.VLR("laszip encoded", 22204, "", settings.record_data()))
    source.header.point_count, source.header.are_points_compressed = 40, True
    source.header.write_to(stream)
    coder = lazrs.LasZipCompressor(stream, settings)
    coder.compress_chunks([part.tobytes() for part in np.split(source.points.array, [1, 30])])
    coder.done()
    content = bytearray(stream.getvalue())
    struct.pack_into("<QI", content, 235, len(content), 1)
    (tmp_path / "a.copc.laz").write_bytes(content + struct.pack("<2x16sHQ32x32x", b"copc", 1000, 32))
    scan = read_points(tmp_path / "a.copc.laz", parallel=parallel)
    write_points(tmp_path / "b.laz", *scan, like=scan)
    copy = load(tmp_path / "b.laz")
    assert copy.points.array.tobytes() == source.points.array.tobytes()
    assert [owner for owner, _, _ in records(copy)] == ["LASF_Projection", "LASF_Spec"]


@pytest.mark.parametrize("point_format", [3, 10])
def test_each_field_alone(tmp_path, point_format):
    source = survey(point_format, extras=[laspy.ExtraBytesParams("gain", "f4")])
    names = save(source, tmp_path / "a.laz").fields
    assert list(names) == list(source.point_format.dimension_names)[3:]
    for name in names:
        xyz, fields = read_points(tmp_path / "a.laz", fields=[name])
        assert list(fields) == [name]
        np.testing.assert_array_equal(fields[name], source[name])
        np.testing.assert_array_equal(xyz, source.xyz)


def test_extra_fields_come_and_go(tmp_path):
    extras = [laspy.ExtraBytesParams(name, "u2", "in dB") for name in ("Gain", "Width", "tail")]
    source = survey(extras=extras)
    del source.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[2]  # its bytes stay, undescribed
    scan = save(source, tmp_path / "a.las")
    del scan.fields["gain"]
    write_points(tmp_path / "b.laz", scan.xyz, scan.fields | {"score": torch.arange(40) / 4}, like=scan)
    copy = load(tmp_path / "b.laz")
    assert list(copy.point_format.extra_dimension_names) == ["Width", "score", "ExtraBytes"]
    assert (copy.Width.dtype, copy.point_format.dimension_by_name("Width").description) == ("u2", "in dB")
    assert (copy.Width == source.Width).all() and (copy.score == np.arange(40) / 4).all()
    assert copy.ExtraBytes.tobytes() == source.tail.tobytes()


@pytest.mark.parametrize(
    ("kind", "scale", "expected"),
    [("i2", [0.5], [1, np.nan]), ("f4", None, [2, np.nan]), ("i2", None, [2, -9999])],
)
def test_no_data(tmp_path, kind, scale, expected):
    extra = laspy.ExtraBytesParams("height", kind, scales=scale, offsets=scale and [0], no_data=[-9999])
    source = survey(count=2, extras=[extra])
    source.points.array["height"] = [2, -9999]
    scan = save(source, tmp_path / "a.las")
    np.testing.assert_array_equal(scan.fields["height"], expected)
    write_points(tmp_path / "b.las", *scan, like=scan)
    assert (tmp_path / "b.las").read_bytes() == (tmp_path / "a.las").read_bytes()


@pytest.mark.parametrize(
    ("version", "before", "names", "after"),
    [
        ("1.1", 0, "red green blue gps_time", 3),
        ("1.4", 6, "red green blue", 7),
        ("1.4", 6, "nir red", 8),
        ("1.4", 9, "nir", 10),
    ],
)
def test_the_point_format_grows_for_colour_and_time(tmp_path, version, before, names, after):
    scan = save(survey(before, version), tmp_path / "a.las")
    fields = dict.fromkeys(names.split(), torch.arange(40) * 1000)
    write_points(tmp_path / "b.las", scan.xyz, scan.fields | fields, like=scan)
    copy = load(tmp_path / "b.las")
    assert (copy.point_format.id, copy.point_format.num_extra_bytes) == (after, 0)
    assert copy.header.version == max(version, "1.2")
    assert all((copy[name] == values.numpy()).all() for name, values in (scan.fields | fields).items())


@pytest.mark.parametrize(
    ("shift", "fields", "cause"),
    [
        (0, {"classification": 32}, "'classification'.*point format 3 of like=.*0 to 31"),
        (0, {"return_number": 8}, "'return_number'.*0 to 7"),
        (0, {"gain": 256}, "'gain' does not fit.*uint8"),
        (0, {"gain": 0.5}, "'gain' does not fit.*uint8"),
        (0, {"height": 1e3}, "'height' does not fit.*scaled int16"),
        (0, {"height": np.nan}, "'height' does not fit.*scaled int16"),
        (1e8, {}, "in x, which is too far from the offset 700000.1235 of like=.*0.01"),
        (np.nan, {}, "not finite"),
    ],
)
def test_what_like_cannot_hold(tmp_path, shift, fields, cause):
    height = laspy.ExtraBytesParams("height", "i2", scales=[0.01], offsets=[0])
    path = tmp_path / "a.laz"
    scan = save(survey(3, extras=[laspy.ExtraBytesParams("gain", "u1"), height]), path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=rf"\A\S*a\.laz: .*{cause}.*\Z"):
        write_points(path, scan.xyz + shift, {n: np.full(40, v) for n, v in fields.items()}, like=scan)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, [path.name])


def test_an_interrupt_leaves_the_earlier_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = tmp_path / "a.laz"
    scan, before = save(survey(), path), path.read_bytes()
    monkeypatch.setattr(lazrs, "write_chunk_table", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_points(path, *scan, like=scan)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, [path.name])


def test_a_file_cut_inside_its_last_record(tmp_path):
    save(survey(), tmp_path / "a.las")
    os.truncate(tmp_path / "a.las", (tmp_path / "a.las").stat().st_size - 1)
    with pytest.raises(ValueError, match="truncated"):
        read_points(tmp_path / "a.las")


@pytest.mark.parametrize(("time", "kind"), [(245_379.4, 0), (3.07e8, 1), (-8e7, 1)])
def test_without_like_times_and_angles_keep_their_meaning(tmp_path, time, kind):
    fields = {"gps_time": np.full(3, time), "scan_angle_rank": np.array([-90, 1, 17], "i1")}
    write_points(tmp_path / "a.las", np.eye(3), fields)
    copy = load(tmp_path / "a.las")
    assert (copy.header.global_encoding.gps_time_type, list(copy.scan_angle)) == (kind, [-15000, 167, 2833])


def test_angles_go_into_an_older_format(tmp_path):
    like = save(survey(1), tmp_path / "a.las")
    write_points(tmp_path / "b.las", like.xyz[:2], {"scan_angle": np.array([-15000, 2833])}, like=like)
    assert list(load(tmp_path / "b.las").scan_angle_rank) == [-90, 17]


@pytest.mark.parametrize("scale", [0.01, 0.001, 0.00025])
def test_without_like_the_steps_of_a_survey_are_found(tmp_path, scale):
    xyz = np.random.default_rng(0).integers(0, 100_000, (500, 3)) * scale + OFFSET
    write_points(tmp_path / "a.laz", xyz)
    copy = load(tmp_path / "a.laz")
    assert list(copy.header.scales) == [scale] * 3
    np.testing.assert_allclose(copy.xyz, xyz, rtol=0, atol=2e-9)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_memory_is_little_more_than_the_result(tmp_path, suffix):
    xyz, path = np.arange(3e6).reshape(-1, 3) / 100, tmp_path / f"a{suffix}"
    tracemalloc.start()
    try:
        write_points(path, xyz)
        writing = tracemalloc.get_traced_memory()[1]
        read_points(path, fields=[])
        reading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert writing < 8e6 and reading < 8e6  # the result is in torch's memory, which is not traced
