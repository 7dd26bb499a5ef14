"""Reading LAS and LAZ files, through laspy."""

import io
import struct
from pathlib import Path
from typing import Any

import numpy as np

from ._decode import decode_header
from ._laz import read_compressed
from ._names import AXES, number_repeats
from ._scan import Columns, check_count

# Places in the header of every LAS version.
CREATION_DATE = slice(90, 94)
SIZES_AT = 94
LEGACY_COUNT_AT = 107
SHORTEST_HEADER = 227

RECORD_HEADER = struct.Struct("<2x16sHH32x")  # a variable-length record's owner, id and size
EXTRA_BYTES_RECORD = (b"LASF_Spec", 4)
EXTRA_FIELD_SIZE = 192
UNDESCRIBED = "ExtraBytes"  # laspy's name for the bytes that follow a point's standard fields


def read_las(path: Path) -> Columns:
    import laspy

    content = bytearray(path.read_bytes())
    if not content.startswith(b"LASF"):
        raise ValueError("not a LAS or LAZ file: it does not start with 'LASF'")
    check_header(content)
    content[CREATION_DATE] = bytes(4)  # laspy fails on an impossible one
    descriptions = take_extra_fields(content)
    stream = io.BytesIO(content)
    # The parallel decoder's thread pool would hang in a forked DataLoader worker.
    with laspy.open(stream, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as reader:
        header = reader.header
        if header.point_count == 0:  # some writers of LAS 1.4 fill in only the older count
            (header.point_count,) = struct.unpack_from("<I", content, LEGACY_COUNT_AT)
        if header.point_count == 0:
            raise ValueError("the header declares no points")
        if header.are_points_compressed:
            points = read_compressed(reader, stream, content)
        else:
            check_count(header.point_count, room_for_points(header, len(content)))
            points = reader.read_points(-1)

    # X, Y and Z are the stored integers; x, y and z have the scale and offset applied, in float64.
    standard = [name for name in header.point_format.standard_dimension_names if name not in ("X", "Y", "Z")]
    columns = [(name, np.asarray(points[name])) for name in (*AXES, *standard)]
    if header.point_format.num_extra_bytes:
        columns += split_extra_bytes(points.array[UNDESCRIBED].reshape(len(points), -1), descriptions)
    names = number_repeats([name for name, _ in columns])  # an extra field named x is no coordinate
    return [(name, values) for name, (_, values) in zip(names, columns, strict=True)]


def room_for_points(header: Any, size: int) -> int:
    if header.number_of_evlrs and header.start_of_first_evlr >= header.offset_to_point_data:
        size = min(size, header.start_of_first_evlr)
    return (size - header.offset_to_point_data) // header.point_format.size


def check_header(content: bytearray) -> None:
    if len(content) < SHORTEST_HEADER:
        raise ValueError("truncated: the file ends inside its header")
    _, points_start, record_count = struct.unpack_from("<HII", content, SIZES_AT)
    if len(content) < points_start:
        raise ValueError("truncated: the file ends inside its header")
    if record_count * RECORD_HEADER.size > len(content):  # laspy would build every one
        raise ValueError("the header declares more records than the file holds")


def take_extra_fields(content: bytearray) -> list[bytes]:
    """The descriptions of the extra fields. Their record is then hidden from laspy.

    laspy fails on a name that it already uses, on text that is not UTF-8, and on eight untyped bytes.
    """
    position, points_start, record_count = struct.unpack_from("<HII", content, SIZES_AT)
    records = []
    for _ in range(record_count):
        start = position + RECORD_HEADER.size
        if start > points_start:
            break
        owner, record_id, size = RECORD_HEADER.unpack_from(content, position)
        describes_extras = (owner.partition(b"\0")[0], record_id) == EXTRA_BYTES_RECORD
        if describes_extras and size % EXTRA_FIELD_SIZE == 0 and start + size <= points_start:
            records.append(bytes(content[start : start + size]))
        if describes_extras or not owner.partition(b"\0")[0].isascii():
            content[position + 2] = 0  # a record without an owner is passed over
        position = start + size
    record = records[0] if records else b""  # the standard allows one
    return [record[start : start + EXTRA_FIELD_SIZE] for start in range(0, len(record), EXTRA_FIELD_SIZE)]


def split_extra_bytes(extra: np.ndarray, descriptions: list[bytes]) -> Columns:
    from laspy.vlrs.known import ExtraBytesStruct

    columns = []
    for field in map(ExtraBytesStruct.from_buffer_copy, descriptions):
        name, dtype = decode_header(field.name) or UNDESCRIBED, field.dtype()
        if dtype.itemsize > extra.shape[1]:
            raise ValueError(
                f"the header describes the extra field {name!r}, but the points have no room for it"
            )
        stored, extra = extra[:, : dtype.itemsize], extra[:, dtype.itemsize :]
        values = stored.copy().view(dtype.base).reshape(len(extra), *dtype.shape)
        # Untyped bytes, of type 0, store their size in the bits that would announce a scale or an offset.
        if field.data_type and (field.scale or field.offset):
            values = values * np.array(field.scale or [1.0]) + np.array(field.offset or [0.0])
        columns.append((name, values))
    if extra.shape[1]:
        columns.append((UNDESCRIBED, extra if extra.shape[1] > 1 else extra[:, 0]))
    return columns
