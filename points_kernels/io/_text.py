"""Delimited text: brings the rows to one plain form, which numpy then parses."""

import codecs
import re
from pathlib import Path

import numpy as np

from ._rows import narrow_together, parse_rows
from ._scan import AXES, Columns
from ._text_layout import COMMENT, MISSING, NUMBER, Layout, find_layout

CELL_START, CELL_END = r'(?<![^\s;|"])', r'(?![^\s;|"])'
QUOTED_COMMA = r'"([-+]?\d*),(\d+(?:[eE][-+]?\d+)?)"'
WITH_POINT = re.compile(rf"{CELL_START}[-+]?\d*\.\d+{CELL_END}")
# A comma that cannot be grouping thousands, as it could in 1,234.
WITH_DECIMAL_COMMA = re.compile(rf"{CELL_START}(?![-+]?[1-9]\d{{0,2}},\d{{3}}{CELL_END})[-+]?\d*,\d")


def read_text(path: Path) -> Columns:
    lines = decode(path.read_bytes()).split("\n")
    layout = find_layout(lines)
    body = "\n".join(lines[layout.start :])
    if any(mark in body for mark in ("#", "//", "%")):
        body = COMMENT.sub("", body)
    columns = parse_columns(use_decimal_points(body, layout.delimiter), layout)
    if layout.point_count not in (None, found := len(columns[0][1])):
        raise ValueError(
            f"truncated or miscounted: {found:,} points, but the count line says {layout.point_count:,}"
        )
    return columns


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:  # a Windows code page, which can only affect names and comments
            text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError("not text in UTF-8, or in UTF-16 with a byte-order mark")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{MINUS SIGN}", "-")


def use_decimal_points(body: str, delimiter: str | None) -> str:
    if delimiter == "," and '"' not in body:
        return body
    # Between commas, only a quoted cell can hold one; the others become spaces so as not to count.
    cells = re.sub(rf"({QUOTED_COMMA})|,", r"\1 ", body) if delimiter == "," else body
    if "," not in cells or not (comma := re.search(rf"{CELL_START}[-+]?\d*,\d+", cells)):
        return body
    if "." in cells and (point := WITH_POINT.search(cells)):
        raise ValueError(f"ambiguous numbers: both {comma[0]} and {point[0]}; use one decimal mark only")
    if delimiter != ";" and not WITH_DECIMAL_COMMA.search(cells):
        raise ValueError(f"ambiguous number {comma[0]}: use decimal points and no thousands separators")
    return re.sub(QUOTED_COMMA, r"\1.\2", body) if delimiter == "," else body.replace(",", ".")


def parse_columns(body: str, layout: Layout) -> Columns:
    first_row, delimiter, first_line = layout.first_row, layout.delimiter, layout.start + 1
    if len(first_row) < 3:
        raise ValueError(f"line {first_line}: expected x, y and z, found {' '.join(first_row)[:80]!r}")
    if delimiter and first_row[-1] and body.endswith(delimiter):
        raise ValueError("truncated: the last line stops before its last value")
    names = layout.names or [*AXES, *[""] * (len(first_row) - 3)]
    first_cells = list(zip(names, first_row, strict=True))
    # Words are passed over only where a header vouches that they are not damaged numbers.
    holds_words = [bool(layout.names) and name not in AXES and is_word(cell) for name, cell in first_cells]
    dtype = np.dtype([("", "U1" if words else np.float64) for words in holds_words])
    try:
        rows = parse_rows(lines := body.split("\n"), dtype, first_line, delimiter)
    except ValueError:  # filling gaps is slow, so only files that need it pay
        rows = parse_rows(lines := fill_gaps(body, delimiter).split("\n"), dtype, first_line, delimiter)

    columns: Columns = []
    for index, (name, cell) in enumerate(first_cells):
        values = rows[f"f{index}"]
        if holds_words[index] or (not name and not cell and np.isnan(values).all()):  # a spare separator
            continue
        name = name or f"column_{index}"
        if name in AXES:
            columns.append((name, values))
        elif cell.lstrip("-+").isdigit() and ((values % 1 == 0) & (np.abs(values) < 2**63)).all():
            if np.abs(values).max() >= 2**53:  # float64 has rounded these, as it does nanosecond times
                values = np.loadtxt(lines, np.int64, None, delimiter, usecols=index, quotechar='"', ndmin=1)
            columns.append((name, values.astype(np.int64)))
        else:
            columns += narrow_together([(name, values)], [name])
    return narrow_together(columns, AXES)


def is_word(cell: str) -> bool:
    return bool(cell) and not NUMBER.fullmatch(cell) and not re.fullmatch(MISSING, cell)


def fill_gaps(body: str, delimiter: str | None) -> str:
    """Write nan in every cell that is empty or marked as missing."""
    if delimiter is None:
        return re.sub(rf"(?<!\S)({MISSING})(?!\S)", "nan", body)
    boundary = re.escape(delimiter) + r"\n"
    body = re.sub(r"(?m)^ +$", "", body).replace(f'{delimiter} "', f'{delimiter}"')
    return re.sub(rf'(?m)(?!^$)(?<![^{boundary}]) *({MISSING}|"")? *(?![^{boundary}])', "nan", body)
