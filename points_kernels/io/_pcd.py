"""PCD files, through pypcd4."""

import io
import re
import struct
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ._rows import parse_declared_rows
from ._scan import Columns, check_count, numeric_columns

LZF_BEST_RATIO = 88  # three bytes stand for at most 264
PADDING_PREFIX = "#"  # pypcd4 renames the "_" fields
COLOUR_SHIFTS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}


def read_pcd(path: Path) -> Columns:
    import pypcd4

    content = path.read_bytes()
    match = re.search(rb"(?m)^DATA[ \t]+\w+[ \t\r]*\n", content)
    if match is None:
        raise ValueError("truncated, or not a PCD file: the header has no DATA line")
    header, body = content[: match.end()].decode("latin-1").splitlines(), content[match.end() :]
    entries = {words[0]: words[1:] for words in map(str.split, header) if words}
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE", "WIDTH", "POINTS") if key not in entries]:
        raise ValueError(f"the header has no {missing[0]} line")
    # Files before version 0.7 differ only in what they may leave out, but pypcd4 refuses them.
    defaults = {"COUNT": ["1"] * len(entries["FIELDS"])}
    lines = [" ".join([key, *words]) for key, words in (defaults | entries | {"VERSION": ["0.7"]}).items()]
    meta = pypcd4.MetaData.parse_header(lines)
    if not len(meta.fields) == len(meta.size) == len(meta.type) == len(meta.count):
        raise ValueError("the header's FIELDS, SIZE, TYPE and COUNT differ in length")
    check_count(meta.points, len(body) * LZF_BEST_RATIO // sum(meta.count))  # before COUNT sizes a dtype

    if meta.data == pypcd4.Encoding.ASCII:
        columns = parse_declared_rows(
            body.decode("latin-1").splitlines(), meta.build_dtype(), len(header) + 1
        )
        if (found := len(columns[0][1])) != meta.points:
            raise ValueError(
                f"truncated or miscounted: {found:,} points, but the header says {meta.points:,}"
            )
    else:
        size = len(body) if meta.data == pypcd4.Encoding.BINARY else unpacked_size(body)
        check_count(meta.points, size // meta.build_dtype().itemsize)
        stream: Any = io.BytesIO(meta.compose_header().encode() + body)
        columns = numeric_columns(pypcd4.PointCloud.from_fileobj(stream).pc_data)
    if meta.points != meta.width * meta.height:
        raise ValueError(f"the header declares {meta.points:,} points in {meta.width} x {meta.height}")
    return [column for name, values in join_vectors(columns) for column in split_colour(name, values)]


def unpacked_size(body: bytes) -> int:
    packed, unpacked = struct.unpack_from("<II", body)
    return unpacked if packed <= len(body) - 8 and unpacked <= packed * LZF_BEST_RATIO else 0


def join_vectors(columns: Columns) -> Columns:
    """pypcd4 splits a field whose COUNT is above 1 into ``name__0000``, ``name__0001`` and so on."""
    joined = []
    for name, group in groupby(columns, key=lambda column: re.sub(r"__\d{4}$", "", column[0])):
        parts = [values for _, values in group]
        if not name.startswith(PADDING_PREFIX):
            joined.append((name, np.stack(parts, axis=1) if len(parts) > 1 else parts[0]))
    return joined


def split_colour(name: str, values: np.ndarray) -> Columns:
    """PCL packs a colour into the bits of one field, which mean nothing as a number."""
    if name.lower() not in ("rgb", "rgba") or values.itemsize != 4 or values.ndim != 1:
        return [(name, values)]
    shifts = list(COLOUR_SHIFTS.items())[: len(name)]
    return [(channel, (values.view(np.uint32) >> shift).astype(np.uint8)) for channel, shift in shifts]
