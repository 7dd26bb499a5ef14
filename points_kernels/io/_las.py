"""LAS and LAZ files, through laspy."""

import io
import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ._scan import AXES, Columns, check_count

RECORD_COUNT_AT = 100  # in the header of every LAS version


def read_las(path: Path) -> Columns:
    import laspy

    content = path.read_bytes()
    stream, size = io.BytesIO(content), len(content)
    if not content.startswith(b"LASF"):
        raise ValueError("not a LAS or LAZ file: it does not start with 'LASF'")
    if struct.unpack_from("<I", content, RECORD_COUNT_AT)[0] > size:  # laspy would build every one
        raise ValueError("damaged: the header declares more records than the file holds")
    # The parallel decoder's thread pool would hang in a forked DataLoader worker.
    with (
        silenced("laspy"),
        laspy.open(stream, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as reader,
    ):
        header = reader.header
        if size < header.offset_to_point_data:
            raise ValueError("truncated: the file ends inside its header")
        if header.are_points_compressed:
            confine_to_chunks(stream, reader)
        else:
            end = min(size, header.start_of_first_evlr) if header.number_of_evlrs else size
            check_count(header.point_count, (end - header.offset_to_point_data) // header.point_format.size)
        points = reader.read_points(-1)
    # X, Y and Z are the stored integers; x, y and z have the scale and offset applied, in float64.
    names = [*AXES, *(name for name in header.point_format.dimension_names if name not in ("X", "Y", "Z"))]
    return [(name, np.asarray(points[name])) for name in names]


def confine_to_chunks(stream: io.BytesIO, reader: Any) -> None:
    """Check the count against LAZ's chunk table, then cut the table off, or it would decode as points."""
    import lazrs

    header, content = reader.header, stream.getvalue()
    (table_start,) = struct.unpack_from("<q", content, header.offset_to_point_data)
    if table_start == -1:  # a writer that could not seek puts it last
        (table_start,) = struct.unpack("<q", content[-8:])
    # lazrs aborts the process if it cannot allocate as many entries as the table declares.
    if table_start + 8 > len(content) or struct.unpack_from("<I", content, table_start + 4)[0] > len(content):
        raise ValueError("truncated or damaged: the table of compressed chunks cannot be read")
    chunks = lazrs.read_chunk_table(stream, lazrs.LazVlr(header.vlrs.get("LasZipVlr")[0].record_data))
    check_count(header.point_count, sum(point_count for point_count, _ in chunks))
    stream.seek(header.offset_to_point_data)
    reader.read_points(0)  # starts the decoder, which reads the table for itself
    stream.truncate(table_start)


@contextmanager
def silenced(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
