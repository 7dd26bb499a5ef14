"""Reading PCD files.

pypcd4 supplies the types and the decompression. It gets only headers of our making, because it cuts names
short, refuses empty padding, and does not lay out compressed vectors as PCL does.
"""

import io
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ._decode import decode_header
from ._names import LEFT_OUT
from ._rows import parse_declared_rows
from ._scan import Columns, PcdHeader, Scan, check_count, stored_types, to_scan

DATA_LINE = re.compile(rb"(?<![^\r\n])[ \t]*DATA[ \t]+(\w+)[ \t]*(?:[ \t\r]*\n|\r)")
LZF_BEST_RATIO = 88  # three bytes stand for at most 264
NO_POSE = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)  # a position, and a quaternion with w first
COLOUR_SHIFTS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}


class Field(NamedTuple):
    name: str
    dtype: np.dtype
    length: int

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.length

    @property
    def row_dtype(self) -> np.dtype:
        return self.dtype if self.length == 1 else np.dtype((self.dtype, self.length))


def read_pcd(path: Path, wanted: Sequence[str] | None) -> Scan:
    content = path.read_bytes()
    data_line = DATA_LINE.search(content)
    if data_line is None:
        raise ValueError("not a whole PCD file: the header has no DATA line")
    header = re.split(r"\r\n|\r|\n", decode_header(content[: data_line.start()]))
    body = content[data_line.end() :]
    entries = {words[0]: words[1:] for words in map(str.split, header) if words}
    fields, points = parse_fields(entries), parse_count(entries)
    check_count(points, len(body) * LZF_BEST_RATIO // sum(field.length for field in fields))

    encoding = data_line[1].decode().lower()
    if encoding == "ascii":
        columns = read_ascii(body, fields, points, len(header) + 1)
    elif encoding == "binary":
        columns = read_binary(body, fields, points)
    elif encoding in ("binary_compressed", "binaryscompressed"):
        columns = read_compressed(body, fields, points)
    else:
        raise ValueError(f"DATA must be ascii, binary or binary_compressed, found {encoding[:40]!r}")
    if "WIDTH" in entries and points != (grid := grid_size(entries)):
        raise ValueError(f"the header declares {points:,} points, but WIDTH and HEIGHT make {grid:,}")
    columns = [part for name, values in columns if name != LEFT_OUT for part in split_colour(name, values)]
    width = whole_numbers(entries, "WIDTH")[0] if "WIDTH" in entries else points
    kept = PcdHeader(stored_types(columns), width, points // width, parse_viewpoint(entries))
    return to_scan(columns, wanted, kept)


def parse_viewpoint(entries: dict[str, list[str]]) -> tuple[float, ...]:
    """A pose that is not seven numbers is no reason to refuse the points."""
    try:
        pose = tuple(float(word.replace(",", ".")) for word in entries.get("VIEWPOINT", ()))
    except ValueError:
        return NO_POSE
    return pose if len(pose) == len(NO_POSE) else NO_POSE


def whole_numbers(entries: dict[str, list[str]], key: str) -> list[int]:
    words = entries[key]
    if not words or not all(word.isdecimal() for word in words):
        raise ValueError(f"{key} must hold whole numbers, found {' '.join(words)[:80]!r}")
    return [int(word) for word in words]


def grid_size(entries: dict[str, list[str]]) -> int:
    height = whole_numbers(entries, "HEIGHT")[0] if "HEIGHT" in entries else 1
    return whole_numbers(entries, "WIDTH")[0] * height


def parse_count(entries: dict[str, list[str]]) -> int:
    if "POINTS" not in entries and "WIDTH" not in entries:
        raise ValueError("the header has no POINTS line")
    points = whole_numbers(entries, "POINTS")[0] if "POINTS" in entries else grid_size(entries)
    if points == 0:
        raise ValueError("the file holds no points")
    return points


def parse_fields(entries: dict[str, list[str]]) -> list[Field]:
    import pypcd4

    known_types = pypcd4.pypcd4.PCD_TYPE_TO_NUMPY_TYPE
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE") if key not in entries]:
        raise ValueError(f"the header has no {missing[0]} line")
    names, kinds, sizes = entries["FIELDS"], entries["TYPE"], whole_numbers(entries, "SIZE")
    lengths = whole_numbers(entries, "COUNT") if "COUNT" in entries else [1] * len(names)
    if not len(names) == len(sizes) == len(kinds) == len(lengths):
        raise ValueError("the header's FIELDS, SIZE, TYPE and COUNT differ in length")
    fields = []
    for name, kind, size, length in zip(names, kinds, sizes, lengths, strict=True):
        if length == 0:  # takes no bytes
            continue
        if (kind, size) not in known_types:
            raise ValueError(f"field {name[:40]!r} has the unknown TYPE {kind[:40]} of SIZE {size}")
        fields.append(Field(name, np.dtype(known_types[kind, size]), length))
    if not fields:
        raise ValueError("the header declares no values")
    return fields


def read_ascii(body: bytes, fields: list[Field], points: int, first_line: int) -> Columns:
    names, dtypes = [field.name for field in fields], [field.row_dtype for field in fields]
    columns = parse_declared_rows(body.decode("latin-1").splitlines(), names, dtypes, first_line)
    if (found := len(columns[0][1])) != points:
        raise ValueError(f"truncated or miscounted: {found:,} points, but the header says {points:,}")
    return columns


def read_binary(body: bytes, fields: list[Field], points: int) -> Columns:
    check_count(points, len(body) // sum(field.size for field in fields))
    rows = np.frombuffer(body, [("", field.row_dtype) for field in fields], points)
    return [(field.name, rows[f"f{index}"]) for index, field in enumerate(fields)]


def read_compressed(body: bytes, fields: list[Field], points: int) -> Columns:
    """The data is one block for each field, in which a point's values stay together."""
    packed, unpacked = struct.unpack_from("<II", body.ljust(8, b"\xff"))
    if packed > len(body) - 8 or unpacked > packed * LZF_BEST_RATIO:
        raise ValueError("truncated: the compressed data is shorter than it declares")
    if unpacked != points * sum(field.size for field in fields):  # PCL gives padding no block
        fields = [field for field in fields if field.name != LEFT_OUT]
    if unpacked != points * sum(field.size for field in fields):
        raise ValueError(f"truncated or miscounted: {unpacked:,} bytes unpacked are not {points:,} points")

    blocks, offset, columns = decompress(body, unpacked), 0, []
    for field in fields:
        columns.append((field.name, np.frombuffer(blocks, field.row_dtype, points, offset)))
        offset += points * field.size
    return columns


def decompress(body: bytes, size: int) -> bytes:
    import pypcd4

    one_block = pypcd4.MetaData(fields=("byte",), size=(1,), type=("U",), count=(1,), points=size, width=size)
    stream: Any = io.BytesIO(one_block.compose_header(pypcd4.Encoding.BINARY_COMPRESSED).encode() + body)
    try:
        return pypcd4.PointCloud.from_fileobj(stream).pc_data.tobytes()
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError("the compressed data is not valid LZF of the declared size") from error


def is_packed_colour(name: str, values: np.ndarray) -> bool:
    return name.lower() in ("rgb", "rgba") and values.itemsize == 4 and values.ndim == 1


def split_colour(name: str, values: np.ndarray) -> Columns:
    """PCL packs a colour into the bits of one field, which mean nothing as a number."""
    if not is_packed_colour(name, values):
        return [(name, values)]
    shifts = list(COLOUR_SHIFTS.items())[: len(name)]
    return [(channel, (values.view(np.uint32) >> shift).astype(np.uint8)) for channel, shift in shifts]
