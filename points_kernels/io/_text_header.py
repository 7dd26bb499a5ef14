"""Finds a text file's column names, and refuses a header that would be skipped to the points' harm."""

import re

from ._names import ASK_FOR_COLUMNS, AXES, has_axes, tidy_where_distinct
from ._rows import split
from ._text_cells import (
    COMMENT_LINE,
    COMMENT_MARK,
    DELIMITERS,
    INTEGER,
    filled_width,
    is_number,
    is_point,
    is_word,
)

LABEL = re.compile(rf"^\s*{COMMENT_MARK}+\s*(\w+:\s)?")  # as in "# Columns: x y z"
UNIT = re.compile(r"(?<! ) *(\([^()]*\)|\[[^\[\]]*\])")
ALIASES = {
    "easting": "x",
    "northing": "y",
    "elevation": "z",
    "points:0": "x",
    "points:1": "y",
    "points:2": "z",
}

# These words never name a column. They only show that a line is a header, which must not be skipped.
AXIS_WORDS = {
    "x": re.compile(r"\w?x|e|east(ing)?|lon(g|gitude)?|xyz 0"),
    "y": re.compile(r"\w?y|n|north(ing)?|lat(itude)?|xyz 1"),
}
ID_WORD = re.compile(r"\w*id|idx|index|no|nr|pt|name|label|class|frame|t|time(stamp)?")


def find_names(preamble: list[str], first_row: list[str], delimiter: str | None) -> list[str] | None:
    """The names in the last line that has x, y and z and fits the row; "" for a column left unnamed."""
    width = len(first_row)
    for line in reversed(preamble):
        readings = [names_in(line, candidate) for candidate in (delimiter, *DELIMITERS)]
        headers = [names for names in readings if has_axes(names)]
        for names in headers:
            if filled_width(first_row) <= len(names) and not any(names[width:]):
                return (names + [""] * width)[:width]
        if headers and not COMMENT_LINE.match(line):
            raise ValueError(
                f"the header {line[:80]!r} does not match the {width} columns below it; {ASK_FOR_COLUMNS}"
            )
    return None


def names_in(line: str, delimiter: str | None) -> list[str]:
    text = LABEL.sub("", line)
    bare = split(UNIT.sub("", text), delimiter)
    # A unit can hold the separator, or follow one, so it is hidden while the line is split.
    units = [unit[0] for unit in UNIT.finditer(text)]
    marked = split(UNIT.sub("\0", text), delimiter)
    full = [re.sub("\0", lambda _: units.pop(0), name) for name in marked]
    names = tidy_where_distinct(full, bare) if len(full) == len(bare) else bare

    taken = {name.lower() for name in names}
    aliases = {alias: axis for alias, axis in ALIASES.items() if axis not in taken}
    return tidy_where_distinct(names, [aliases.get(name.lower(), name) for name in names])


def check_no_header(preamble: list[str], rows: list[list[str]], delimiter: str | None) -> None:
    """Before the first three columns are taken as x, y and z: no line above them may suggest otherwise."""
    for line in preamble:
        if is_unread_header(line, rows, delimiter):
            raise ValueError(
                f"the header {line[:80]!r} does not say which columns of the {filled_width(rows[0])} "
                f"below it are x, y and z; {ASK_FOR_COLUMNS}"
            )


def is_unread_header(line: str, rows: list[list[str]], delimiter: str | None) -> bool:
    width = filled_width(rows[0])
    cells = split(line, delimiter)
    if not COMMENT_LINE.match(line) and len(cells) == width and sum(map(bool, cells)) >= width - 1:
        return True

    text = UNIT.sub("", LABEL.sub("", line)).lower()
    words = re.findall(r"[^\s,;|\"]+", text)
    x, y = find_axis_words(words)
    if width <= len(AXES):  # only the order can be wrong
        return len(words) == width and x is not None and (x, y) != (0, 1)
    if len(words) >= len(AXES) and starts_with_ids(rows):
        return True
    if len(words) == width and ID_WORD.fullmatch(words[0]):
        return True
    if x is not None:  # words before x are either columns or prose, which their number tells
        return y != x + 1 or (x > 0 and len(words) - x != width)
    names = split(text, delimiter)
    return delimiter is not None and filled_width(names) == width and not is_point(names)


def find_axis_words(words: list[str]) -> tuple[int, int] | tuple[None, None]:
    """The places of the first two neighbours that suggest x and y, in either order."""
    axes = [suggested_axis(word) for word in words]
    for index in range(len(axes) - 1):
        if (len(words[index]) == 1) != (len(words[index + 1]) == 1):  # prose, as in "x is east, y is north"
            continue
        if axes[index : index + 2] == ["x", "y"]:
            return index, index + 1
        if axes[index : index + 2] == ["y", "x"]:
            return index + 1, index
    return None, None


def suggested_axis(word: str) -> str | None:
    parts = re.findall(r"xyz \d|[^\W\d_]+", word.replace(":", " "))
    return next((axis for axis, form in AXIS_WORDS.items() if any(map(form.fullmatch, parts))), None)


def starts_with_ids(rows: list[list[str]]) -> bool:
    """Whether the first column is written in integers, unlike what would be y and z."""
    rows = [row for row in rows if len(row) > len(AXES)]
    has_decimals = any(is_number(cell) and not INTEGER.fullmatch(cell) for row in rows for cell in row[1:3])
    return has_decimals and all(INTEGER.fullmatch(row[0]) for row in rows)


def counts_columns(cells: list[str]) -> bool:
    """Whether a line's numbers are 0, 1, 2 and so on, as pandas heads the columns that have no name."""
    numbers = [cell for cell in cells if is_number(cell)]
    return len(numbers) >= len(AXES) and numbers == [str(index) for index in range(len(numbers))]


def is_unlike_rows(cells: list[str], rows: list[list[str]]) -> bool:
    """Whether a line is written in another way than all the rows below it, in some column."""
    rows = [row for row in rows if len(row) == len(cells)]
    if not rows:
        return False
    for cell, *below in zip(cells, *rows, strict=True):
        if is_word(cell) and not any(map(is_word, below)):
            return True
        if is_number(cell) and not is_word(cells[0]) and not any(map(INTEGER.fullmatch, below)):
            return True
    return not cells[0]  # pandas leaves its index unnamed
