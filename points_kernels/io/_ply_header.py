"""A PLY header as writers really leave it. plyfile's parser refuses several sound kinds."""

import re
from typing import Literal, NamedTuple

import numpy as np

from ._decode import decode_header

START = re.compile(rb"(?:\xef\xbb\xbf)?ply[ \t]*(\r\n|\r|\n)", re.IGNORECASE)
REMARK = re.compile(r"\s*(comment|obj_info)\s?(.*)")
BYTE_ORDERS: dict[str, Literal["=", "<", ">"]] = {
    "ascii": "=",
    "binary_little_endian": "<",
    "binary_big_endian": ">",
}
WIDE_INTEGERS = {"int64": "i8", "uint64": "u8"}  # not in the standard, but written for labels and times


class Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # None unless it is a list


class Element(NamedTuple):
    name: str
    rows: int
    properties: list[Property]
    lines: list[str]  # of the header


class Header(NamedTuple):
    encoding: str  # a key of BYTE_ORDERS
    elements: list[Element]
    size: int
    line_count: int
    remarks: dict[str, list[str]]  # the lines under "comment" and under "obj_info"


def parse_header(content: bytes) -> Header:
    start = START.match(content)
    if start is None:
        raise ValueError("not a PLY file: its first line is not 'ply'")
    # After a lone carriage return, a line feed is already the first byte of the data.
    line_end = rb"\r" if start[1] == b"\r" else rb"\r?\n"
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(?:%b|\Z)" % line_end, content)
    if end is None:
        raise ValueError("truncated: the header has no 'end_header' line")
    lines = re.split(r"\r\n|\r|\n", decode_header(content[: end.start() + 1]))[:-1]

    encoding = None
    elements: list[Element] = []
    remarks: dict[str, list[str]] = {"comment": [], "obj_info": []}
    for line in lines[1:]:
        match line.split():
            case []:
                pass
            case _ if remark := REMARK.match(line):
                remarks[remark[1]].append(remark[2])
            case ["format", name, _] if name in BYTE_ORDERS and not elements:
                encoding = name
            case ["element", name, count] if count.isdecimal() and encoding:
                elements.append(Element(name, int(count), [], [line]))
            case ["property", "list", length, kind, name] if elements and encoding:
                dtypes = dtype_of(kind, encoding), dtype_of(length, encoding)
                elements[-1].properties.append(Property(name, *dtypes))
                elements[-1].lines.append(line)
            case ["property", kind, *words] if words and elements and encoding:
                elements[-1].properties.append(Property(" ".join(words), dtype_of(kind, encoding), None))
                elements[-1].lines.append(line)
            case _:
                raise ValueError(f"the header line {line[:80]!r} is unknown, or out of place")
    if encoding is None:
        raise ValueError("the header has no 'format' line")
    return Header(encoding, elements, end.end(), len(lines) + 1, remarks)


def dtype_of(kind: str, encoding: str) -> np.dtype:
    import plyfile

    try:
        code = WIDE_INTEGERS.get(kind) or plyfile.PlyProperty("value", kind).val_dtype
    except ValueError as error:
        raise ValueError(f"the header has the unknown property type {kind[:40]!r}") from error
    return np.dtype(BYTE_ORDERS[encoding] + code)
