"""LAZ compression, through lazrs.

lazrs gets one chunk a thread at a time, in memory: given the file, it would turn Ctrl-C or a full disk into
an error of its own. It aborts the process when it cannot allocate a declared size, so sizes are checked.

Its parallel coders share one pool of threads with all else in the process that uses lazrs, such as laspy.
Once that pool has started, they hang in every forked child. So they are used only where the caller asks.
"""

import io
import os
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import torch

from ._las_header import LasHeader, Record, unpack
from ._scan import check_count

LASZIP_RECORD = (b"laszip encoded", 22204)
CHUNK_POINTS = 50_000  # as lazrs declares in the record that it makes
BATCH_BYTES = 1 << 21
LARGEST_PARALLEL_CHUNK = 1 << 25  # bytes, since each thread decodes a chunk whole
FIRST_PROCESS = os.getpid()
TABLE_START = struct.Struct("<q")  # precedes the chunks, and locates the table of their sizes
UNCHUNKED = 1  # a compressor id
ITEM_COUNT_AT = 32  # in the LASzip record; the items' types, sizes and versions follow
LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}  # by item type: point, RGB, RGB and NIR, wave packet
EXTRA_BYTES_ITEM = 14  # one layer a byte
# From point format 6 on, these layers are costly, and can be skipped.
OPTIONAL_LAYERS = {
    "INTENSITY": {"intensity"},
    "SCAN_ANGLE": {"scan_angle"},
    "USER_DATA": {"user_data"},
    "GPS_TIME": {"gps_time"},
    "RGB": {"red", "green", "blue"},
    "NIR": {"nir"},
}


def thread_count(parallel: bool) -> int:
    return torch.get_num_threads() if parallel and os.getpid() == FIRST_PROCESS else 1


def read_compressed(
    file: BinaryIO,
    header: LasHeader,
    count: int,
    names: Collection[str],
    extras: Collection[str],
    threads: int,
) -> Iterator[bytearray]:
    """Batches of points in which the fields `names` are valid. `count` is checked before this returns."""
    import laspy
    import lazrs

    entries = unpack(header.block)
    record = next((record.data for record in header.vlrs if record.key == LASZIP_RECORD), None)
    if record is None:
        raise ValueError("the points are compressed, but the header has no LASzip record")
    if int.from_bytes(record[:2], "little") == UNCHUNKED:  # no table to check by, and lazrs panics on some
        raise ValueError("unchunked LAZ, from LASzip 1, is not supported; convert it with laszip or PDAL")
    with named_failures():
        settings = lazrs.LazVlr(record)
        if settings.item_size() != entries["point_size"]:
            raise ValueError("the header and the LASzip record differ on the size of a point")
        table = read_table(file, int(entries["points_start"]), settings)
    check_count(count, sum(point_count for point_count, _ in table))

    selection = laspy.DecompressionSelection.all()
    for layer, fields in (OPTIONAL_LAYERS | {"ALL_EXTRA_BYTES": set(extras)}).items():
        if fields.isdisjoint(names):
            selection &= ~laspy.DecompressionSelection[layer]
    chunks = read_chunks(file, table, count, settings)
    if threads > 1 and max(table)[0] * settings.item_size() <= LARGEST_PARALLEL_CHUNK:
        return decompress_in_parallel(chunks, settings, selection.to_lazrs(), threads)
    return decompress(chunks, settings, selection.to_lazrs())


@contextmanager
def named_failures() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A Rust panic is no Exception, and its type cannot be imported.
        if type(error).__name__ not in ("PanicException", "LazrsError"):
            raise
        if "fill whole buffer" in str(error):
            raise ValueError("truncated: the compressed data ends before the last point") from error
        raise ValueError(f"lazrs cannot decompress the points ({error})") from error


def read_table(file: BinaryIO, points_start: int, settings: Any) -> list[tuple[int, int]]:
    """The number of points and of bytes in each chunk. The file is left at the first chunk."""
    import lazrs

    size, first_chunk = os.fstat(file.fileno()).st_size, points_start + TABLE_START.size
    file.seek(points_start)
    start = int.from_bytes(file.read(TABLE_START.size), "little", signed=True)
    if start == -1:  # a writer that could not seek puts it last
        file.seek(size - TABLE_START.size)
        (start,) = TABLE_START.unpack(file.read())
    if not first_chunk <= start <= size - 8:
        raise ValueError("truncated or unfinished: the table of compressed chunks is missing")
    file.seek(start + 4)
    if int.from_bytes(file.read(4), "little") * settings.item_size() > size:
        raise ValueError("the table declares more compressed chunks than the file holds")
    file.seek(points_start)
    table = lazrs.read_chunk_table(file, settings)
    if sum(byte_count for _, byte_count in table) > start - first_chunk:
        raise ValueError("truncated: the table declares more compressed bytes than the file holds")
    file.seek(first_chunk)
    return table


def read_chunks(
    file: BinaryIO, table: list[tuple[int, int]], count: int, settings: Any
) -> Iterator[tuple[int, bytes]]:
    """Each chunk that holds some of the first `count` points, and how many."""
    for point_count, byte_count in table:
        chunk, point_count = file.read(byte_count), min(point_count, count)
        if point_count:
            check_layers(chunk, settings.record_data(), settings.item_size())
            yield point_count, chunk
        count -= point_count


def decompress(chunks: Iterator[tuple[int, bytes]], settings: Any, selection: Any) -> Iterator[bytearray]:
    import lazrs

    record, size = settings.record_data(), settings.item_size()
    for point_count, chunk in chunks:
        end = TABLE_START.size + len(chunk)
        stream = io.BytesIO(TABLE_START.pack(end) + chunk + pack_table([(point_count, len(chunk))], settings))
        with named_failures():
            decoder = lazrs.LasZipDecompressor(stream, record, selection)
            stream.truncate(end)  # or the table would decode as points, if the count is overstated
            for done in range(0, point_count, BATCH_BYTES // size):
                batch = bytearray(min(BATCH_BYTES // size, point_count - done) * size)
                decoder.decompress_many(batch)
                yield batch


def decompress_in_parallel(
    chunks: Iterator[tuple[int, bytes]], settings: Any, selection: Any, threads: int
) -> Iterator[bytearray]:
    import lazrs

    while group := list(islice(chunks, threads)):
        table = [(point_count, len(chunk)) for point_count, chunk in group]
        packed = b"".join(chunk for _, chunk in group)
        batch = bytearray(sum(point_count for point_count, _ in group) * settings.item_size())
        with named_failures():
            lazrs.decompress_points_with_chunk_table(packed, settings.record_data(), batch, table, selection)
        yield batch


def check_layers(chunk: bytes, record: bytes, point_size: int) -> None:
    """From point format 6 on, a chunk is one plain point, a count, the size of each layer, and the layers."""
    (count,) = struct.unpack_from("<H", record, ITEM_COUNT_AT)
    items = struct.iter_unpack("<HHH", record[ITEM_COUNT_AT + 2 :][: 6 * count])
    layers = sum(size if kind == EXTRA_BYTES_ITEM else LAYERS.get(kind, 0) for kind, size, _ in items)
    sizes = struct.Struct(f"<{point_size + 4}x{layers}I")
    if layers and (len(chunk) < sizes.size or sizes.size + sum(sizes.unpack_from(chunk)) > len(chunk)):
        raise ValueError("a compressed chunk declares more bytes than the file holds")


def pack_table(table: list[tuple[int, int]], settings: Any) -> bytes:
    import lazrs

    stream = io.BytesIO()
    lazrs.write_chunk_table(stream, table, settings)
    return stream.getvalue()


def laszip_record(point_format: int, extra_bytes: int) -> Record:
    import lazrs

    settings = lazrs.LazVlr.new_for_compression(point_format, extra_bytes)
    return Record(*LASZIP_RECORD, b"lazrs", settings.record_data())


def write_compressed(
    file: BinaryIO, record: Record, chunks: Iterator[np.ndarray], verify: bool, threads: int
) -> None:
    """Every chunk but the last must have `CHUNK_POINTS` points."""
    import lazrs

    settings, points_start, table = lazrs.LazVlr(record.data), file.tell(), []
    file.write(TABLE_START.pack(-1))
    while points := b"".join(chunk.view(np.uint8).data for chunk in islice(chunks, threads)):
        packed = lazrs.compress_points(settings, points, threads > 1)
        if verify:
            unpacked = bytearray(len(points))
            lazrs.decompress_points(packed, record.data, unpacked, False)  # in parallel, a short chunk panics
            if unpacked != points:
                raise ValueError("lazrs cannot compress these wave packets unchanged; write .las instead")
        (end,) = TABLE_START.unpack_from(packed)
        file.write(packed[TABLE_START.size : end])
        table += lazrs.read_chunk_table(io.BytesIO(packed), settings)
    table_start = file.tell()
    file.write(pack_table(table, settings))
    file.seek(points_start)
    file.write(TABLE_START.pack(table_start))
    file.seek(0, os.SEEK_END)
