"""What the cells and lines of a text file look like."""

import re

from ._names import has_axes

DELIMITERS = (";", "|", "\t", ",", None)  # None is any run of white space; the first wins a tie
GROUPED = r"[1-9]\d{0,2}(?:%s\d{3})+"  # as in 4 100 002, with the mark to be filled in
DIGITS = rf"(\d+|{GROUPED % ' '})([.,]\d+|\.)?|[.,]\d+|{GROUPED % ','}\.\d+|{GROUPED % '[.]'},\d+"
NUMBER = re.compile(rf"[-+]?(({DIGITS})(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
INTEGER = re.compile(r"[-+]?[0-9]+")
MISSING = r"#?N/A|n/a|NA|NULL|null|None"
# Numbers as a spreadsheet may show them: 1,200,300, (12), 12- and #DIV/0!
DRESSED_NUMBER = re.compile(r"-?\d{1,3}([.,]\d{3})+|\([\d.,]+\)|[\d.,]+-|#[A-Z/0]+[!?]")
COMMENT_MARK = r"(?:#(?!N/A|[A-Z/0]+[!?])|//|%)"  # a spreadsheet's #N/A or #REF! is a cell
COMMENT_LINE = re.compile(rf"\s*{COMMENT_MARK}")
TRAILING_COMMENT = re.compile(rf"[ \t]{COMMENT_MARK}")
MARKED_NAME = re.compile(r"(?<!\S)(#+|//+|%+)[^\s#/%]")  # as in "#2" and "pole #2", but not "# note"
COUNT_LINE = re.compile(r"\s*([0-9]{1,18})[,;\s]*")
TIGHT = "['\u2019\xa0\u2009\u202f]"  # these marks group digits, whereas a plain space may also part two cells
TIGHTLY_GROUPED = re.compile(rf"(?<![\w.])(?<!\d{TIGHT})\d{{1,3}}({TIGHT}\d{{3}})+(?![\d.]*{TIGHT}\d|\d)")


def plain_characters(text: str) -> str:
    if any(mark in text for mark in TIGHT.strip("[]")):  # the search is slow
        text = TIGHTLY_GROUPED.sub(lambda number: re.sub(TIGHT, "", number[0]), text)
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{MINUS SIGN}", "-")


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
    """Each group of digits counts, so that splitting 1 201.5 at its space gains nothing."""
    return sum(len(cell.split()) for cell in cells if is_number(cell))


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
    return sum(map(is_number, cells)) >= 3 or 2 * numeric_looking > sum(map(bool, cells))
