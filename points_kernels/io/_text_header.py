"""Finds a text file's column names, and refuses a header that would be skipped to the points' harm."""

import re

from ._names import AXES, ask_for_columns, has_axes, tidy_where_distinct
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
ALIASES = {"easting": "x", "northing": "y", "elevation": "z"}
ALIASES |= {"points:0": "x", "points:1": "y", "points:2": "z"}  # ParaView's

# These words never name a column. They only show that a line is a header, which must not be skipped.
X_WORD = re.compile(r"(?<![a-z])([a-z]?x|e|east(ing)?|lon(g|gitude)?|xyz:0)(?![a-z])")
Y_WORD = re.compile(r"(?<![a-z])((?!by)[a-z]?y|n|north(ing)?|lat(itude)?|xyz:1)(?![a-z])")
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
            raise ask_for_columns(f"the header {line[:80]!r} does not match the {width} columns below it")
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
    """A line of words as wide as the rows must name x, y and z, and none of these lines does.

    Width alone cannot judge a comment, which may be prose, or names that hold spaces. Such a line is a header
    if it shows that the first column is not x.
    """
    width = filled_width(rows[0])
    for line in preamble:
        text = UNIT.sub("", LABEL.sub("", line)).lower()
        cells = split(text, delimiter)
        may_be_prose = COMMENT_LINE.match(line) and (delimiter is None or width == len(AXES))
        is_as_wide = filled_width(cells) == width or len(cells) == width == sum(map(bool, cells)) + 1
        if (is_as_wide and not may_be_prose and not is_point(cells)) or displaces_x(text, rows):
            raise ask_for_columns(f"the header {line[:80]!r} does not say which columns are x, y and z")


def check_no_ids(rows: list[list[str]], lines: list[str]) -> None:
    """A grid's x may be whole numbers too. Then x or y repeats in the first `rows`, and x in all `lines`."""
    if not starts_with_ids(rows):
        return
    is_grid = any(repeats([row[axis] for row in rows if len(row) > axis]) for axis in (0, 1))
    if not (is_grid and repeats([number[0] for number in map(INTEGER.search, lines) if number])):
        raise ask_for_columns("ambiguous: the first column may be x, or the points' numbers")


def repeats(cells: list[str]) -> bool:
    return len(set(cells)) <= max(len(cells) / 2, 1)


def displaces_x(text: str, rows: list[list[str]]) -> bool:
    """Whether the words could be names that put an id, or y, or anything else before x."""
    words, width = re.findall(r'[^\s,;|"]+', text), filled_width(rows[0])
    if width == len(AXES) != len(words):  # three columns can only be in another order
        return False
    if len(words) >= len(AXES) and starts_with_ids(rows):
        return True
    if len(words) == width > len(AXES) and ID_WORD.fullmatch(words[0]):
        return True
    x = next((place for place, word in enumerate(words) if X_WORD.search(word)), 0)
    is_after_prose = len(words) - x == width  # as in "exported with x y z gain"
    beside = words[x - 1 : x if is_after_prose else x + 2]
    return x > 0 and any(map(Y_WORD.search, beside))


def starts_with_ids(rows: list[list[str]]) -> bool:
    """Whether the first column is written in integers, and either the next is not or these count the rows."""
    rows = [row for row in rows if len(row) > len(AXES)]
    if not all(INTEGER.fullmatch(row[0]) for row in rows):
        return False
    counts = len(rows) > 9 and len({int(row[0]) - index for index, row in enumerate(rows)}) == 1
    return counts or any(is_number(row[1]) and not INTEGER.fullmatch(row[1]) for row in rows)


def counts_columns(cells: list[str]) -> bool:
    """Whether a line's numbers are 0, 1, 2 and so on, as pandas heads the columns that have no name."""
    numbers = [cell for cell in cells if is_number(cell)]
    return len(numbers) >= len(AXES) and numbers == [str(index) for index in range(len(numbers))]


def is_unlike_rows(cells: list[str], rows: list[list[str]]) -> bool:
    """Whether a line is written in another way than all the rows below it, in some column."""
    rows = [row for row in rows if len(row) == len(cells)]
    return bool(rows) and any(
        (is_word(cell) and not any(map(is_word, below)))
        or (is_number(cell) and not is_word(cells[0]) and not any(map(INTEGER.fullmatch, below)))
        or not cells[0]  # pandas leaves its index unnamed
        for cell, *below in zip(cells, *rows, strict=True)
    )
