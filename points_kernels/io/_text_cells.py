"""What the cells and lines of a text file look like."""

import re

from ._names import has_axes

DELIMITERS = (";", "|", "\t", ",", None)  # None is any run of white space; the first wins a tie
NUMBER = re.compile(r"[-+]?((\d+([.,]\d+|\.)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
INTEGER = re.compile(r"[-+]?[0-9]+")
MISSING = r"#?N/A|n/a|NA|NULL|null|None"
# Numbers as a spreadsheet may show them: 1 200, (12), 12- and #DIV/0!
DRESSED_NUMBER = re.compile(r"-?\d{1,3}([\s']\d{3})+([.,]\d+)?|\([\d.,]+\)|[\d.,]+-|#[A-Z/0]+[!?]")
COMMENT_MARK = r"(?:#(?!N/A|[A-Z/0]+[!?])|//|%)"  # a spreadsheet's #N/A or #REF! is a cell
COMMENT_LINE = re.compile(rf"\s*{COMMENT_MARK}")
TRAILING_COMMENT = re.compile(rf"[ \t]{COMMENT_MARK}")
MARKED_NAME = re.compile(r"(?<!\S)(#+|//+|%+)[^\s#/%]")  # as in "#2" and "pole #2", but not "# note"
COUNT_LINE = re.compile(r"\s*([0-9]{1,18})[,;\s]*")


def without_comment(line: str) -> str:
    if COMMENT_LINE.match(line):
        return ""
    mark = TRAILING_COMMENT.search(line, line.rfind('"') + 1)  # an earlier one is inside a quoted cell
    return line[: mark.start()] if mark else line


def is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return not cell or re.fullmatch(MISSING, cell) is not None


def is_word(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


def count_numbers(cells: list[str]) -> int:
    return sum(map(is_number, cells))


def filled_width(cells: list[str]) -> int:
    """The number of cells, less those that spare separators leave at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def is_point(cells: list[str]) -> bool:
    """Errs towards yes: a damaged first point must be reported, not skipped as a title."""
    if has_axes(cells):
        return False
    numeric_looking = sum(
        re.fullmatch(rf"[-+.]*\d\S*|{MISSING}|(?i:nan|-?inf)", cell) is not None for cell in cells
    )
    return count_numbers(cells) >= 3 or 2 * numeric_looking > sum(map(bool, cells))
