"""Reading delimited text: numpy parses the rows, and each column gets the dtype that its digits need."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from ._decode import decode_text
from ._names import LEFT_OUT
from ._rows import beyond_float32, fits_float32, narrow_together, parse_rows, split
from ._scan import Columns
from ._text_body import check_empty_rows, drop_comments, fill_gaps, use_decimal_points
from ._text_cells import COUNT_LINE, DRESSED_NUMBER, INTEGER, is_number, is_word
from ._text_layout import Layout, find_layout, sample_rows

FULL_DOUBLE = re.compile(r"[-+]?\d\.\d{16}[eE][-+]\d+")  # the 17 digits that identify a float64


def read_text(path: Path, names: Sequence[str] | None = None) -> Columns:
    text = decode_text(path.read_bytes())
    if "\0" in text:
        raise ValueError("not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{MINUS SIGN}", "-").split("\n")
    layout = find_layout(lines, names)
    lines, has_marked_names = drop_comments(lines[layout.start :], layout, names is not None)
    if names is None:
        check_empty_rows(lines, layout)
    if layout.point_count is not None:
        check_one_scan(lines, layout)

    left_out = {index for index, name in enumerate(layout.names) if names and name == LEFT_OUT}
    if layout.is_named:  # names vouch that the words in a column are not damaged numbers
        left_out |= word_columns(lines, layout)
    if has_marked_names:
        left_out.add(0)
    body = use_decimal_points("\n".join(lines), layout.delimiter)
    columns = parse_columns(body, layout, left_out - set(layout.axes))
    if layout.point_count not in (None, found := len(columns[0][1])):
        raise ValueError(
            f"truncated or miscounted: {found:,} points, but the count line says {layout.point_count:,}"
        )
    return columns


def word_columns(lines: list[str], layout: Layout) -> set[int]:
    """Those that start with a word, unless it is a dressed-up number with plain ones below it."""
    words = {index for index, cell in enumerate(layout.first_row) if is_word(cell)}
    dressed = {index for index in words if DRESSED_NUMBER.fullmatch(layout.first_row[index])}
    rows = sample_rows(lines, 0, layout.delimiter) if dressed else []
    return words - {index for row in rows for index in dressed if index < len(row) and is_number(row[index])}


def check_one_scan(lines: list[str], layout: Layout) -> None:
    rows = ((number, line) for number, line in enumerate(lines, layout.start + 1) if line.strip())
    for number, line in islice(rows, layout.point_count, None):
        if COUNT_LINE.fullmatch(line):
            raise ValueError(f"line {number} is the count of a second scan; save each scan in its own file")
        return


def parse_columns(body: str, layout: Layout, left_out: set[int]) -> Columns:
    first_row, delimiter, first_line = layout.first_row, layout.delimiter, layout.start + 1
    if delimiter and first_row[-1] and body.endswith(delimiter):
        raise ValueError("the last line is truncated, or lacks both its last value and its line end")
    dtypes = [np.dtype("U1" if index in left_out else np.float64) for index in range(len(first_row))]
    lines = body.split("\n")
    try:
        arrays = parse_rows(lines, dtypes, first_line, delimiter)
    except ValueError:  # filling gaps is slow, so only files that need it pay
        lines = fill_gaps(body, delimiter).split("\n")
        arrays = parse_rows(lines, dtypes, first_line, delimiter)
    lines = [line for line in lines if line.strip()]
    if len(arrays[0]) < len(lines):
        check_quotes(lines, layout, len(arrays[0]))

    in_full = written_in_full(arrays, lines, delimiter)
    if in_full.isdisjoint(layout.axes):
        arrays = narrow_together(arrays, layout.axes)
    columns: Columns = []
    for index, (name, cell, values) in enumerate(zip(layout.names, first_row, arrays, strict=True)):
        if index in left_out or (not name and not cell and np.isnan(values).all()):  # a spare separator
            continue
        if index not in layout.axes:
            if INTEGER.fullmatch(cell) and ((values % 1 == 0) & (np.abs(values) <= 2**63)).all():
                values = whole_numbers(values, lines, index, delimiter)
            elif index not in in_full and fits_float32(values):
                values = values.astype(np.float32)
        columns.append((name or f"column_{index}", values))
    return columns


def check_quotes(lines: list[str], layout: Layout, parsed: int) -> None:
    """A quoted note may run over several lines, but a stray quote would swallow the points after it."""
    rows = [line for line in lines if layout.fits(split(line.replace('"', ""), layout.delimiter))]
    if len(rows) > parsed:
        line = next((line for line in lines if line.count('"') % 2), rows[0])
        raise ValueError(f"a quote that is not closed takes in the points below it: {line[:80]!r}")


def whole_numbers(values: np.ndarray, lines: list[str], index: int, delimiter: str | None) -> np.ndarray:
    if np.abs(values).max() < 2**53:
        return values.astype(np.int64)
    try:  # float64 has rounded these, as it does nanosecond times
        return np.loadtxt(lines, np.int64, None, delimiter, usecols=index, quotechar='"', ndmin=1)
    except ValueError:  # some are written as floats
        return values


def written_in_full(arrays: list[np.ndarray], lines: list[str], delimiter: str | None) -> set[int]:
    """The columns whose first value that is no float32 has all of a float64's digits. They stay float64."""
    cells_of = cache(lambda row: split(lines[row], delimiter))
    found = set()
    for index, values in enumerate(arrays):
        if values.dtype.kind == "f":
            cells = cells_of(int(beyond_float32(values).argmax()))
            if index < len(cells) and FULL_DOUBLE.fullmatch(cells[index]) and beyond_float32(values).any():
                found.add(index)
    return found
