"""Works out a text file's separator, column names and point count from its first lines."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from ._names import AXES, ask_for_columns, find_axes
from ._rows import split
from ._text_cells import (
    COMMENT_LINE,
    COUNT_LINE,
    DELIMITERS,
    MARKED_NAME,
    count_numbers,
    filled_width,
    is_missing,
    is_number,
    is_point,
    is_word,
    without_comment,
)
from ._text_header import check_no_header, check_no_ids, counts_columns, find_names, is_unlike_rows

SAMPLE_ROWS = 100
MOST_TITLE_LINES = 10_000  # each is tried with every separator, which is slow
LETTER = re.compile(r"(?!nan|inf)\b[^\W\d]")  # at the start of a word, so not an exponent's
SPLIT_NUMBER = re.compile(r"(?<!\S)[-+]?[1-9]\d{0,2}( \d{3})+[.,]\d")  # as in 4 100 002,5


class Layout(NamedTuple):
    start: int  # index of the first line that may hold a point
    delimiter: str | None
    first_row: list[str]
    names: list[str]  # "" for a column without a name
    axes: list[int]
    is_named: bool  # by a header, or by the caller
    point_count: int | None

    def fits(self, cells: list[str]) -> bool:
        """Whether the cells are a whole row, with numbers or gaps for its coordinates."""
        return len(cells) == len(self.names) and not any(is_word(cells[axis]) for axis in self.axes)


def find_layout(lines: list[str], given_names: Sequence[str] | None) -> Layout:
    start, row, delimiter = find_first_point(lines, 0)
    above = filter(is_filled, lines[:start])
    preamble = [line for line in above if LETTER.search(line) or not COMMENT_LINE.match(line)]
    first_row = split(row, delimiter)
    header = None if given_names else find_names(preamble, first_row, delimiter)

    top = 0  # no row is above this line
    if header is None and is_numbered_header(lines, start, delimiter, given_names):
        top = start + 1
        start, row, delimiter = find_first_point(lines, top)
        first_row = split(row, delimiter)
    # Without a header, doubled tabs may only be alignment.
    if header is None and delimiter == "\t" and len(given_names or ()) != len(first_row):
        rows = sample_rows(lines, start, delimiter)
        grouped = [cell for cells in rows for cell in cells if " " in cell and is_number(cell)]
        if grouped and not given_names:
            raise ask_for_columns(f"ambiguous: {grouped[0]!r} is one number in groups of digits, or several")
        delimiter, first_row = None, split(row, None)
    if len(first_row) < len(AXES):
        raise ValueError(f"line {start + 1}: expected x, y and z, found {' '.join(first_row)[:80]!r}")

    if given_names and not filled_width(first_row) <= len(given_names) <= len(first_row):
        found = filled_width(first_row)
        raise ValueError(f"columns= has {len(given_names)} names, but line {start + 1} has {found} values")
    named = given_names or header
    if not named:
        rows = [first_row, *sample_rows(lines, start + 1, delimiter)]
        check_no_header(preamble, rows, delimiter)
        if delimiter is None and all(len(SPLIT_NUMBER.findall(" ".join(cells))) > 1 for cells in rows):
            doubt = f"ambiguous: the spaces in {row[:80]!r} may group digits"
            raise ask_for_columns(doubt, "put semicolons between the cells if they do; if not")
        check_no_ids(rows, lines[start:])
        if word := next(filter(is_word, first_row), None):
            doubt = f"line {start + 1} holds {word[:40]!r}, which is not a plain number"
            raise ask_for_columns(doubt, "if that column is one of words")
    names = [*(named or AXES), *[""] * len(first_row)][: len(first_row)]
    try:
        axes = find_axes(names)
    except ValueError as error:
        raise ask_for_columns(str(error)) from error

    counts = [int(count[1]) for count in map(COUNT_LINE.fullmatch, lines[:start]) if count]
    layout = Layout(start, delimiter, first_row, names, axes, bool(named), counts[-1] if counts else None)
    return layout._replace(start=max(top, earliest_row(lines, layout)))


def is_filled(line: str) -> bool:
    """Whether the line is neither blank nor a count."""
    return bool(line.strip()) and not COUNT_LINE.fullmatch(line)


def find_first_point(lines: list[str], begin: int) -> tuple[int, str, str | None]:
    """Its index, its text and its delimiter. Lines that look like comments count only if no other does."""
    for in_comments in (False, True):
        filled = (index for index in range(begin, len(lines)) if is_filled(lines[index]))
        candidates = (index for index in filled if bool(COMMENT_LINE.match(lines[index])) == in_comments)
        for index in islice(candidates, MOST_TITLE_LINES):
            if found := as_point(lines[index]):
                return index, *found
    raise ValueError(f"found no points: none of the first {MOST_TITLE_LINES:,} lines has three numbers")


def as_point(line: str) -> tuple[str, str | None] | None:
    row = without_comment(line)
    delimiter = best_delimiter(row)
    if is_point(split(row, delimiter)):
        return row, delimiter
    if row == line:
        return None
    delimiter = best_delimiter(line)
    name, *rest = split(line, delimiter)
    return (line, delimiter) if MARKED_NAME.search(name) and count_numbers(rest) >= len(AXES) else None


def best_delimiter(row: str) -> str | None:
    words, tabbed = row.split(), split(row, "\t")
    if count_numbers(tabbed) >= len(AXES) and any(map(LETTER.search, tabbed)):  # the name Tree 12 is one cell
        return "\t"
    if "\t" not in row and len(words) > 1 and all(map(is_number, words)):  # 1,5 200,25 has no cell 5 200
        return None
    return max(DELIMITERS, key=lambda candidate: count_numbers(split(row, candidate)))


def sample_rows(lines: list[str], start: int, delimiter: str | None) -> list[list[str]]:
    rows = filter(str.strip, map(without_comment, islice(lines, start, None)))
    return [split(row, delimiter) for row in islice(rows, SAMPLE_ROWS)]


def is_numbered_header(
    lines: list[str], start: int, delimiter: str | None, given_names: Sequence[str] | None
) -> bool:
    """Whether to skip a first line such as ``0,1,2``. Only given names make that safe."""
    cells = split(without_comment(lines[start]), delimiter)
    if not counts_columns(cells):
        return False
    is_header = is_unlike_rows(cells, sample_rows(lines, start + 1, delimiter))
    if given_names:
        return is_header
    line = f"line {start + 1}, {lines[start][:80]!r},"
    if is_header:
        doubt = f"{line} looks like pandas' numbered header, which does not say which columns are x, y and z"
        raise ask_for_columns(doubt, "to skip it")
    if delimiter is not None:
        doubt = f"ambiguous: {line} is a point or pandas' numbered header"
        raise ask_for_columns(doubt, "delete it if it is a header, or to read it as a point")
    return False


def earliest_row(lines: list[str], layout: Layout) -> int:
    """Rows above the first clear point may have too many gaps or words to have counted as one."""
    start = layout.start
    for index in reversed(range(layout.start)):
        line = lines[index]
        if not line.strip(" ") or COMMENT_LINE.match(line):
            if layout.is_named:
                continue
            break
        cells = split(line, layout.delimiter)
        if not is_doubtful_row(cells, layout):
            is_title = sum(map(bool, cells)) < len(AXES) and not COUNT_LINE.fullmatch(line)
            while is_title and not lines[start].strip(' ",;|\t'):  # a gap below the title
                start += 1
            break
        start = index
    # Comments just above belong to the rows, since one may be a point whose name starts with a mark.
    while start and (not lines[start - 1].strip(" ") or COMMENT_LINE.match(lines[start - 1])):
        start -= 1
    return start


def is_doubtful_row(cells: list[str], layout: Layout) -> bool:
    if all(map(is_missing, cells)):
        return True
    if not layout.is_named or len(cells) != len(layout.names):
        return False
    if any(is_number(cells[axis]) for axis in layout.axes):
        return True
    # No coordinates: a point with a name has words where the others do, and a row of units elsewhere.
    pairs = zip(cells, layout.first_row, strict=True)
    return layout.fits(cells) and all(is_word(below) for cell, below in pairs if is_word(cell))
