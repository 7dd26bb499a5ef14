"""A LAS file's header and records, kept as their bytes.

laspy would not give them back as they were. It rewrites the records that it knows, cuts texts short, fails on
some that are not ASCII, and writes neither LAS 1.0 nor what it read from COPC.
"""

import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ._decode import decode_header

# The header of the latest version. Each earlier one is a prefix of it.
BLOCK = np.dtype(
    [
        ("signature_and_source", "V6"),
        ("encoding", "<u2"),
        ("project", "V16"),
        ("version", "u1", 2),
        ("system_software_and_date", "V68"),
        ("header_size", "<u2"),
        ("points_start", "<u4"),
        ("vlr_count", "<u4"),
        ("point_format", "u1"),
        ("point_size", "<u2"),
        ("legacy_counts", "<u4", 6),  # of all points, and then of each return
        ("scale", "<f8", 3),
        ("offset", "<f8", 3),
        ("bounds", "<f8", (3, 2)),  # largest, then smallest
        ("waveform_start", "<u8"),
        ("evlr_start", "<u8"),
        ("evlr_count", "<u4"),
        ("counts", "<u8", 16),
        ("time_bounds", "<f8", 2),
    ]
)
MINOR_VERSION_AT = 25
BLOCK_SIZES = (227, 227, 227, 235, 375, BLOCK.itemsize)  # by minor version
STANDARD_TIME = 0x01  # a bit of "encoding"
COMPRESSED = 0x80  # a bit of "point_format"

VLR = struct.Struct("<H16sHH32s")
EVLR = struct.Struct("<H16sHQ32s")
WKT_RECORD = (b"LASF_Projection", 2112)
WAVEFORM_RECORD = (b"LASF_Spec", 65535)


class Record(NamedTuple):
    """A variable-length record."""

    user_id: bytes
    record_id: int
    description: bytes
    data: bytes
    reserved: int = 0

    @property
    def key(self) -> tuple[bytes, int]:
        return self.user_id.partition(b"\0")[0], self.record_id

    def pack(self, layout: struct.Struct) -> bytes:
        start = layout.pack(self.reserved, self.user_id, self.record_id, len(self.data), self.description)
        return start + self.data


@dataclass(frozen=True, repr=False)
class LasHeader:
    """All of a LAS or LAZ file but its points."""

    block: bytes
    vlrs: tuple[Record, ...] = ()
    padding: bytes = b""  # between the records and the points
    evlrs: tuple[Record, ...] = ()

    @property
    def version(self) -> str:
        return "{}.{}".format(*unpack(self.block)["version"])

    @property
    def point_format(self) -> int:
        return int(unpack(self.block)["point_format"]) & 0x3F

    @property
    def scale(self) -> tuple[float, ...]:
        return tuple(unpack(self.block)["scale"].tolist())

    @property
    def offset(self) -> tuple[float, ...]:
        return tuple(unpack(self.block)["offset"].tolist())

    @property
    def standard_time(self) -> bool:
        return bool(unpack(self.block)["encoding"] & STANDARD_TIME)

    @property
    def wkt(self) -> str | None:
        texts = [record.data for record in self.vlrs + self.evlrs if record.key == WKT_RECORD]
        return decode_header(texts[0].partition(b"\0")[0]) if texts else None

    def __repr__(self) -> str:
        shown = ("version", "point_format", "scale", "offset", "standard_time")
        return f"LasHeader({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def block_size(block: bytes) -> int:
    return BLOCK_SIZES[min(block[MINOR_VERSION_AT], len(BLOCK_SIZES) - 1)]


def unpack(block: bytes) -> Any:
    """A copy of the entries, to read or change. Those of later versions are 0."""
    return np.frombuffer(bytearray(block[: block_size(block)].ljust(BLOCK.itemsize, b"\0")), BLOCK)[0]


def repack(block: bytes, entries: Any) -> bytes:
    return entries.tobytes()[: block_size(block)] + block[block_size(block) :]


def read_header(file: BinaryIO) -> LasHeader:
    size = os.fstat(file.fileno()).st_size
    start = file.read(BLOCK.itemsize)
    if not start.startswith(b"LASF"):
        raise ValueError("not a LAS or LAZ file: it does not start with 'LASF'")
    if size < BLOCK_SIZES[0] or size < unpack(start)["points_start"]:
        raise ValueError("truncated: the file ends inside its header")
    entries = unpack(start)
    header_size, points_start = int(entries["header_size"]), int(entries["points_start"])
    if not block_size(start) <= header_size <= points_start:
        raise ValueError(f"the header gives its own size as {header_size} bytes, which is impossible")
    if int(entries["vlr_count"]) * VLR.size > size:
        raise ValueError("the header declares more records than the file holds")

    file.seek(0)
    block = file.read(header_size)
    vlrs = read_records(file, VLR, entries["vlr_count"], points_start)  # some writers count too many
    padding = file.read(points_start - file.tell())
    evlrs: tuple[Record, ...] = ()
    if entries["evlr_count"] and entries["evlr_start"] >= points_start:
        file.seek(min(size, int(entries["evlr_start"])))
        evlrs = read_records(file, EVLR, entries["evlr_count"], size)
        if len(evlrs) < entries["evlr_count"]:
            raise ValueError("truncated: the file ends before the last of the records that follow its points")
    elif points_start <= entries["waveform_start"] < size:  # LAS 1.3 has this one alone
        file.seek(int(entries["waveform_start"]))
        evlrs = tuple(record for record in read_records(file, EVLR, 1, size) if record.key == WAVEFORM_RECORD)
    return LasHeader(block, vlrs, padding, evlrs)


def read_records(file: BinaryIO, layout: struct.Struct, count: int, end: int) -> tuple[Record, ...]:
    """Up to `count` records. The file is left after the last one that is whole before `end`."""
    records: list[Record] = []
    while len(records) < count and file.tell() + layout.size <= end:
        reserved, user_id, record_id, size, description = layout.unpack(file.read(layout.size))
        if file.tell() + size > end:
            file.seek(-layout.size, os.SEEK_CUR)
            break
        data = file.read(size)
        records.append(Record(user_id.rstrip(b"\0"), record_id, description.rstrip(b"\0"), data, reserved))
    return tuple(records)
