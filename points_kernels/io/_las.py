"""LAS and LAZ files, through laspy."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ._scan import AXES, Columns, check_count


def read_las(path: Path) -> Columns:
    import laspy

    stream = io.BytesIO(path.read_bytes())
    size = len(stream.getvalue())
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

    header = reader.header
    chunks = lazrs.read_chunk_table(stream, lazrs.LazVlr(header.vlrs.get("LasZipVlr")[0].record_data))
    end = stream.tell() + sum(byte_count for _, byte_count in chunks)
    check_count(header.point_count, sum(point_count for point_count, _ in chunks))
    stream.seek(header.offset_to_point_data)
    reader.read_points(0)  # starts the decoder, which reads the table for itself
    stream.truncate(end)


@contextmanager
def silenced(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
