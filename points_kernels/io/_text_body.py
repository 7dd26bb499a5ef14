"""Brings a text file's rows to the one plain form that numpy parses. Every line keeps its place."""

import re
from functools import partial

from ._names import ask_for_columns
from ._rows import split
from ._text_cells import COMMENT_LINE, GROUPED, INTEGER, MARKED_NAME, MISSING, is_number, without_comment
from ._text_layout import Layout

CELL_START, CELL_END = r'(?<![^\s;|"])', r'(?![^\s;|"])'
QUOTED_COMMA = r'"([-+]?\d*),(\d+(?:[eE][-+]?\d+)?)"'
WITH_POINT = re.compile(rf"{CELL_START}[-+]?\d*\.\d+{CELL_END}")
# A comma that cannot be grouping thousands, as it could in 1,234.
WITH_DECIMAL_COMMA = re.compile(rf"{CELL_START}(?![-+]?[1-9]\d{{0,2}},\d{{3}}{CELL_END})[-+]?\d*,\d")


def drop_comments(lines: list[str], layout: Layout, names_given: bool) -> tuple[list[str], bool]:
    """The lines without comments, and whether any row starts with a name that looks like one."""
    kept, has_marked_names = list(lines), False
    for index, line in enumerate(lines):
        if "#" in line or "%" in line or "//" in line:
            is_comment = COMMENT_LINE.match(line) is not None
            is_point = is_comment and is_marked_point(line, layout)
            if is_point and not names_given:
                doubt = f"ambiguous: line {layout.start + index + 1}, {line[:80]!r}, is a comment or a point"
                raise ask_for_columns(doubt, "put a space after the mark, or to read it as a named point")
            has_marked_names |= is_point
            kept[index] = "" if is_comment and not is_point else without_trailing_comment(line, layout)
    return kept, has_marked_names


def without_trailing_comment(line: str, layout: Layout) -> str:
    """A mark starts no comment in a row that is whole only with it, as in ``pole #2,1,2,3``."""
    first_character = len(line) - len(line.lstrip()) + 1
    shorter = line[: len(without_comment("_" * first_character + line[first_character:]))]
    if not layout.fits(split(shorter, layout.delimiter)) and layout.fits(split(line, layout.delimiter)):
        return line
    return shorter


def is_marked_point(line: str, layout: Layout) -> bool:
    if not MARKED_NAME.match(line.lstrip()):
        return False
    cells = split(without_trailing_comment(line, layout), layout.delimiter)
    return layout.fits(cells) and any(is_number(cells[axis]) for axis in layout.axes)


def without_spare_rows(lines: list[str], layout: Layout) -> list[str]:
    """Bare separators are a NaN point from pandas, or one of a spreadsheet's spare rows."""
    if layout.delimiter is None or layout.point_count is not None:
        return lines
    blank = f' "{layout.delimiter}'
    empty = [index for index, line in enumerate(lines) if not line.strip(blank) and layout.delimiter in line]
    only_at_end = bool(empty) and not any(line.strip(blank) for line in lines[empty[0] :])
    # pandas would have written a column with a gap in floats.
    has_integers = any(INTEGER.fullmatch(c) for at, c in enumerate(layout.first_row) if at not in layout.axes)
    if only_at_end and has_integers:
        return [*lines[: empty[0]], ""]
    if (empty and has_integers) or (only_at_end and len(empty) > 1):
        doubt = f"ambiguous: the empty rows, first at line {layout.start + empty[0] + 1}, may be points"
        raise ask_for_columns(doubt, "delete them if they are spare, or to read them as NaN")
    return lines


def use_plain_numbers(body: str, delimiter: str | None) -> str:
    """Takes out the marks between groups of digits, and turns decimal commas into points."""
    if delimiter and re.search(r" (?<=\d )\d{3}", body):
        cell = rf'(?<![^{delimiter}"\n]) *[-+]?{GROUPED % " "}([.,]\d+)? *(?![^{delimiter}"\n])'
        body = re.sub(cell, partial(without, " "), body)
    if "," not in body or (delimiter == "," and '"' not in body):
        return body
    start, end = ('"', '"') if delimiter == "," else (CELL_START, CELL_END)
    for mark, decimal in (",.", ".,") if "." in body else ():
        grouped = rf"{start}[-+]?{GROUPED % re.escape(mark)}"
        if re.search(rf"{grouped}[{decimal}]\d+{end}", body):  # one 1,200.5 shows what every 1,200 means
            body = re.sub(rf"{grouped}([{decimal}]\d+)?{end}", partial(without, mark), body)
    # Between commas, only a quoted cell can hold one; the others become spaces so as not to count.
    cells = re.sub(rf"({QUOTED_COMMA})|,", r"\1 ", body) if delimiter == "," else body
    if "," not in cells or not (comma := re.search(rf"{CELL_START}[-+]?\d*,\d+", cells)):
        return body
    if "." in cells and (point := WITH_POINT.search(cells)):
        raise ValueError(f"ambiguous numbers: both {comma[0]} and {point[0]}; use one decimal mark only")
    if delimiter != ";" and not WITH_DECIMAL_COMMA.search(cells):
        raise ValueError(f"ambiguous number {comma[0]}: use decimal points and no thousands separators")
    return re.sub(QUOTED_COMMA, r"\1.\2", body) if delimiter == "," else body.replace(",", ".")


def without(mark: str, number: re.Match[str]) -> str:
    return number[0].replace(mark, "")


def fill_gaps(body: str, delimiter: str | None) -> str:
    """Write nan in every cell that is empty or marked as missing."""
    if delimiter is None:
        return re.sub(rf"(?<!\S)({MISSING})(?!\S)", "nan", body)
    boundary = re.escape(delimiter) + r"\n"
    body = re.sub(r"(?m)^ +$", "", body).replace(f'{delimiter} "', f'{delimiter}"')
    return re.sub(rf'(?m)(?!^$)(?<![^{boundary}]) *(?:(?:{MISSING}|"") *)?(?![^{boundary}])', "nan", body)
