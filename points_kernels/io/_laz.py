"""LAZ decoding. lazrs aborts the process when it cannot allocate a declared size, so sizes are checked."""

import io
import struct
from typing import Any

import numpy as np

from ._scan import check_count

UNCHUNKED = 1  # a compressor id
ITEM_COUNT_AT = 32  # in the LASzip record; the items' types, sizes and versions follow
LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}  # by item type: point, RGB, RGB and NIR, wave packet
EXTRA_BYTES_ITEM = 14  # one layer a byte
BATCH_BYTES = 1 << 24  # memory then follows the points that decode, whatever the header claims


def read_compressed(reader: Any, stream: io.BytesIO, content: bytearray) -> Any:
    try:
        confine_to_chunks(reader, stream, content)
        batches = list(reader.chunk_iterator(BATCH_BYTES // reader.header.point_format.size))
    except BaseException as error:
        # A Rust panic is no Exception, and its type cannot be imported.
        if type(error).__name__ not in ("PanicException", "LazrsError"):
            raise
        if "fill whole buffer" in str(error):
            raise ValueError("truncated: the compressed data ends before the last point") from error
        raise ValueError(f"lazrs cannot decompress the points ({error})") from error
    batches[0].array = np.concatenate([batch.array for batch in batches])
    return batches[0]


def confine_to_chunks(reader: Any, stream: io.BytesIO, content: bytearray) -> None:
    """Check the count against the chunk table, then cut the table off, or it would decode as points."""
    import lazrs

    header = reader.header
    records = header.vlrs.get("LasZipVlr")
    if not records:
        raise ValueError("the points are compressed, but the header has no LASzip record")
    record = records[0].record_data
    (compressor,) = struct.unpack_from("<H", record)
    if compressor == UNCHUNKED:  # there is no table to check by, and lazrs panics on some sound ones
        raise ValueError("unchunked LAZ, from LASzip 1, is not supported; convert it with laszip or PDAL")
    settings = lazrs.LazVlr(record)
    if settings.item_size() != header.point_format.size:
        raise ValueError("the header and the LASzip record differ on the size of a point")

    table_start = find_chunk_table(content, header.offset_to_point_data)
    chunks = lazrs.read_chunk_table(stream, settings)
    check_count(header.point_count, sum(point_count for point_count, _ in chunks))
    if layers := count_layers(record):
        check_layers(content, header.offset_to_point_data + 8, table_start, settings.item_size(), layers)
    stream.seek(header.offset_to_point_data)
    reader.read_points(0)  # starts the decoder, which reads the table for itself
    stream.truncate(table_start)


def find_chunk_table(content: bytearray, points_start: int) -> int:
    start = int.from_bytes(content[points_start : points_start + 8], "little", signed=True)
    if start == -1:  # a writer that could not seek puts it last
        start = int.from_bytes(content[-8:], "little", signed=True)
    if not points_start + 8 <= start <= len(content) - 8:
        raise ValueError("truncated or unfinished: the table of compressed chunks is missing")
    if struct.unpack_from("<I", content, start + 4)[0] > len(content):
        raise ValueError("the table declares more compressed chunks than the file holds")
    return start


def count_layers(record: bytes) -> int:
    """Zero for point formats before 6, whose chunks have no layers."""
    (count,) = struct.unpack_from("<H", record, ITEM_COUNT_AT)
    items = struct.iter_unpack("<HHH", record[ITEM_COUNT_AT + 2 :][: 6 * count])
    return sum(size if kind == EXTRA_BYTES_ITEM else LAYERS.get(kind, 0) for kind, size, _ in items)


def check_layers(content: bytearray, position: int, end: int, point_size: int, layers: int) -> None:
    """A chunk is one plain point, a count, the size of each layer, and then the layers."""
    sizes = struct.Struct(f"<{point_size + 4}x{layers}I")
    while position + sizes.size <= end:
        position += sizes.size + sum(sizes.unpack_from(content, position))
    if position > end:
        raise ValueError("a compressed chunk declares more bytes than the file holds")
