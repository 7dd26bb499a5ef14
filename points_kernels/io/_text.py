"""Reading delimited text: numpy parses the rows, and each column gets the dtype that its digits need."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from ._decode import decode_text
from ._names import LEFT_OUT
from ._rows import beyond_float32, fits_float32, narrow_together, parse_rows, split
from ._scan import Columns
from ._text_body import drop_comments, fill_gaps, use_plain_numbers, without_spare_rows
from ._text_cells import COUNT_LINE, DRESSED_NUMBER, INTEGER, is_number, is_word, plain_characters
from ._text_layout import Layout, find_layout, sample_rows

FULL_DOUBLE = re.compile(r"[-+]?\d\.\d{16}[eE][-+]\d+")  # the 17 digits that identify a float64
TOTALS = re.compile(r'(?i)\n[ \t",;|]*((sub|grand)?[ -]?totals?|sum|average|mean):?( *[,;|\t"]| +[-+\d]).*')


def read_text(path: Path, names: Sequence[str] | None = None) -> Columns:
    text = decode_text(path.read_bytes())
    if "\0" in text:
        raise ValueError("not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark")
    lines = plain_characters(text).split("\n")
    layout = find_layout(lines, names)
    lines, has_marked_names = drop_comments(lines[layout.start :], layout, names is not None)
    if names is None:
        lines = without_spare_rows(lines, layout)
    if layout.point_count is not None:
        check_one_scan(lines, layout)

    left_out = {index for index, name in enumerate(layout.names) if names and name == LEFT_OUT}
    if layout.is_named:  # names vouch that the words in a column are not damaged numbers
        left_out |= word_columns(lines, layout)
    if has_marked_names:
        left_out.add(0)
    body = use_plain_numbers("\n".join(lines), layout.delimiter)
    return parse_columns(body, layout, left_out - set(layout.axes))


def word_columns(lines: list[str], layout: Layout) -> set[int]:
    """Those that start with a word, unless it is a dressed-up number with plain ones below it."""
    words = {index for index, cell in enumerate(layout.first_row) if is_word(cell)}
    dressed = {index for index in words if DRESSED_NUMBER.fullmatch(layout.first_row[index])}
    rows = sample_rows(lines, 0, layout.delimiter) if dressed else []
    return words - {index for row in rows for index in dressed if index < len(row) and is_number(row[index])}


def check_one_scan(lines: list[str], layout: Layout) -> None:
    rows = ((number, line) for number, line in enumerate(lines, layout.start + 1) if line.strip())
    number, line = next(islice(rows, layout.point_count, None), (0, ""))
    if COUNT_LINE.fullmatch(line):
        raise ValueError(f"line {number} is the count of a second scan; save each scan in its own file")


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

    check_points(np.stack([arrays[axis] for axis in layout.axes]), body if left_out else "", layout)
    in_full = {index for index in range(len(arrays)) if is_in_full(arrays[index], lines, index, delimiter)}
    if in_full.isdisjoint(layout.axes):
        arrays = narrow_together(arrays, layout.axes)
    rows = first_row, split(lines[0], delimiter)  # in the second, no digits are in groups
    integers = {index for row in rows for index, cell in enumerate(row) if INTEGER.fullmatch(cell)}
    columns: Columns = []
    for index, (name, cell, values) in enumerate(zip(layout.names, first_row, arrays, strict=True)):
        if index in left_out or (not name and not cell and np.isnan(values).all()):  # a spare separator
            continue
        if index not in layout.axes:
            if index in integers and ((values % 1 == 0) & (np.abs(values) <= 2**63)).all():
                values = whole_numbers(values, lines, index, delimiter)
            elif index not in in_full and fits_float32(values):
                values = values.astype(np.float32)
        columns.append((name or f"column_{index}", values))
    return columns


def check_points(xyz: np.ndarray, labelled_rows: str, layout: Layout) -> None:
    """A row of totals shows by its label or, in any language, by being the sum of the rows above it."""
    if (declared := layout.point_count) not in (None, found := xyz.shape[1]):
        raise ValueError(f"truncated or miscounted: {found:,} points, but the count line says {declared:,}")
    label, above, last = TOTALS.search(labelled_rows), xyz[:, :-1], xyz[:, -1:]
    is_long = found > (2 if labelled_rows else 4)  # a few bare points may add up by design
    is_sum = is_long and np.allclose(np.nansum(above, 1, keepdims=True), last, rtol=1e-3, atol=0)
    if label or (is_sum and (np.abs(last) > 1.5 * np.abs(above)).all(1).any()):
        row = repr(label[0][1:80]) if label else "the last row"
        raise ValueError(f"{row} is a row of totals, and no point; delete it")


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


def is_in_full(values: np.ndarray, lines: list[str], index: int, delimiter: str | None) -> bool:
    """Whether the first value that is no float32 has all of a float64's digits. The column stays float64."""
    if values.dtype.kind != "f" or not (inexact := beyond_float32(values)).any():
        return False
    cells = split(lines[inexact.argmax()], delimiter)
    return index < len(cells) and FULL_DOUBLE.fullmatch(cells[index]) is not None
