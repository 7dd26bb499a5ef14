"""Works out a text file's separator, column names and point count from its first lines."""

import csv
import re
from typing import NamedTuple

from ._scan import AXES

DELIMITERS = (";", "|", "\t", ",", None)  # None is any run of white space; the first wins a tie
NUMBER = re.compile(r"[-+]?((\d+([.,]\d+|\.)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
MISSING = r"#?N/A|n/a|NA|NULL|null|None"
COMMENT_MARK = r"(?:#(?!N/A|[A-Z/0]+[!?])|//|%)"  # a spreadsheet's #N/A or #REF! is a cell
# After a value, a mark with a quote to come is inside a quoted cell.
COMMENT = re.compile(rf'^[ \t]*{COMMENT_MARK}.*|[ \t]{COMMENT_MARK}[^"\n]*$', re.MULTILINE)
ALL_MISSING = re.compile(rf"([,;|\s]|{MISSING})+")
UNIT = re.compile(r" *(\(.*?\)|\[.*?\])")
ALIASES = {
    "easting": "x",
    "northing": "y",
    "elevation": "z",
    "points:0": "x",
    "points:1": "y",
    "points:2": "z",
}


class Layout(NamedTuple):
    start: int  # index of the first line that holds a point
    delimiter: str | None
    first_row: list[str]
    names: list[str] | None  # None without a header; "" for a column that the header leaves unnamed
    point_count: int | None


def find_layout(lines: list[str]) -> Layout:
    preamble, point_count = [], None
    for start, line in enumerate(map(str.strip, lines)):
        if count := re.fullmatch(r"(\d+)[,;\s]*", line):
            point_count = int(count[1])
        elif re.match(COMMENT_MARK, line):
            preamble.append(line)
        elif line:
            row = COMMENT.sub("", lines[start])
            delimiter = max(DELIMITERS, key=lambda candidate: count_numbers(split(row, candidate)))
            if is_point(split(row, delimiter)):
                break
            preamble.append(lines[start])
    else:
        raise ValueError("the file holds no points: no line has three numbers")

    names = find_names(preamble, split(row, delimiter), delimiter)
    if names is None and delimiter == "\t":  # without a header, doubled tabs may only be alignment
        delimiter = None
    while start and lines[start - 1].strip(" ") and ALL_MISSING.fullmatch(lines[start - 1]):
        start -= 1
    return Layout(start, delimiter, split(row, delimiter), names, point_count)


def split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        line, delimiter = " ".join(line.split()), " "
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def count_numbers(cells: list[str]) -> int:
    return sum(NUMBER.fullmatch(cell) is not None for cell in cells)


def is_point(cells: list[str]) -> bool:
    """Errs towards yes: a damaged first point must be reported, not skipped as a title."""
    if cells == ["", *map(str, range(len(cells) - 1))]:  # pandas' header for unnamed columns
        return False
    numeric_looking = sum(
        re.fullmatch(rf"[-+.]*\d\S*|{MISSING}|(?i:nan|-?inf)", cell) is not None for cell in cells
    )
    return count_numbers(cells) >= 3 or 2 * numeric_looking > sum(map(bool, cells))


def find_names(preamble: list[str], first_row: list[str], delimiter: str | None) -> list[str] | None:
    filled = max((index + 1 for index, cell in enumerate(first_row) if cell), default=0)
    for line in reversed(preamble):
        text = UNIT.sub("", re.sub(rf"^{COMMENT_MARK}+\s*(\w+:\s)?", "", line)).lower()
        headers = [with_axes(split(text, candidate)) for candidate in (delimiter, *DELIMITERS)]
        for names in (names for names in headers if set(AXES) <= set(names)):
            if filled <= len(names) and not any(names[len(first_row) :]):
                return (names + [""] * len(first_row))[: len(first_row)]
        if not re.match(COMMENT_MARK, line) and any(set(AXES) <= set(names) for names in headers):
            raise ValueError(f"the header {line[:80]!r} does not match the {len(first_row)} columns below it")
    for line in preamble:
        cells = split(line, delimiter)
        if not re.match(COMMENT_MARK, line) and sum(map(bool, cells)) >= filled - 1 and len(cells) == filled:
            raise ValueError(f"the header {line[:80]!r} does not say which columns are x, y and z")
    return None


def with_axes(names: list[str]) -> list[str]:
    return [name if ALIASES.get(name) in names else ALIASES.get(name, name) for name in names]
