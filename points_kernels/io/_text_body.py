"""Brings a text file's rows to the one plain form that numpy parses. Every line keeps its place."""

import re

from ._names import ASK_FOR_COLUMNS
from ._rows import split
from ._text_cells import COMMENT_LINE, INTEGER, MARKED_NAME, MISSING, is_number, without_comment
from ._text_layout import Layout

CELL_START, CELL_END = r'(?<![^\s;|"])', r'(?![^\s;|"])'
QUOTED_COMMA = r'"([-+]?\d*),(\d+(?:[eE][-+]?\d+)?)"'
WITH_POINT = re.compile(rf"{CELL_START}[-+]?\d*\.\d+{CELL_END}")
# A comma that cannot be grouping thousands, as it could in 1,234.
WITH_DECIMAL_COMMA = re.compile(rf"{CELL_START}(?![-+]?[1-9]\d{{0,2}},\d{{3}}{CELL_END})[-+]?\d*,\d")


def drop_comments(lines: list[str], layout: Layout, names_given: bool) -> tuple[list[str], bool]:
    """The lines without comments, and whether any row starts with a name that looks like one."""
    kept, has_marked_names = [], False
    for number, line in enumerate(lines, layout.start + 1):
        if "#" not in line and "%" not in line and "//" not in line:
            kept.append(line)
        elif not COMMENT_LINE.match(line):
            kept.append(without_trailing_comment(line, layout))
        elif not is_marked_point(line, layout):
            kept.append("")
        elif names_given:
            kept.append(without_trailing_comment(line, layout))
            has_marked_names = True
        else:
            raise ValueError(
                f"ambiguous: line {number}, {line[:80]!r}, is a comment or a point with a name; "
                f"put a space after the mark if it is a comment, or to read it as a point, {ASK_FOR_COLUMNS}"
            )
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


def check_empty_rows(lines: list[str], layout: Layout) -> None:
    """pandas writes a NaN point as bare separators. Refuse those that look like a spreadsheet's spares."""
    if layout.delimiter is None or layout.point_count is not None:
        return
    blank = f' "{layout.delimiter}'
    empty = [index for index, line in enumerate(lines) if not line.strip(blank) and layout.delimiter in line]
    if not empty:
        return
    only_at_end = len(empty) > 1 and not any(line.strip(blank) for line in lines[empty[0] :])
    # pandas would have written a column with a gap in floats.
    fields = [cell for index, cell in enumerate(layout.first_row) if index not in layout.axes]
    if only_at_end or any(map(INTEGER.fullmatch, fields)):
        raise ValueError(
            f"ambiguous: the empty rows, first at line {layout.start + empty[0] + 1}, are spare or are "
            f"missing points; delete them, or to read them as NaN, {ASK_FOR_COLUMNS}"
        )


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


def fill_gaps(body: str, delimiter: str | None) -> str:
    """Write nan in every cell that is empty or marked as missing."""
    if delimiter is None:
        return re.sub(rf"(?<!\S)({MISSING})(?!\S)", "nan", body)
    boundary = re.escape(delimiter) + r"\n"
    body = re.sub(r"(?m)^ +$", "", body).replace(f'{delimiter} "', f'{delimiter}"')
    return re.sub(rf'(?m)(?!^$)(?<![^{boundary}]) *(?:(?:{MISSING}|"") *)?(?![^{boundary}])', "nan", body)
