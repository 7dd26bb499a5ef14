"""Rows of decimal numbers, as in text files and ASCII PLY and PCD: parsing, and the precision they need."""

import csv
import re
from collections.abc import Collection, Sequence
from operator import length_hint

import numpy as np

from ._names import AXES, find_axes
from ._scan import Columns

# From here on float32's steps are a millimetre or more, so "close" no longer counts as equal.
MAP_SCALE = 1e4


def split(line: str, delimiter: str | None) -> list[str]:
    """A line's cells. A delimiter of None is any run of white space."""
    if delimiter is None:
        line, delimiter = " ".join(line.split()), " "
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def parse_rows(
    lines: list[str], dtypes: Sequence[np.dtype], first_line: int, delimiter: str | None = None
) -> list[np.ndarray]:
    """One array for each of `dtypes`. `first_line` is the number that `lines[0]` has in its file."""
    if not any(map(str.strip, lines)):
        raise ValueError("the file holds no points")
    record = np.dtype([("", dtype) for dtype in dtypes])
    unread = iter(lines)
    try:
        rows = np.loadtxt(unread, record, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
    except ValueError as error:
        index = len(lines) - length_hint(unread) - 1  # numpy stops at the line that it cannot read
        width = sum(int(np.prod(dtype.shape)) for dtype in dtypes)
        cause = row_fault(split(lines[index], delimiter), width, error)
        raise ValueError(f"line {first_line + index} {cause}: {lines[index][:80]!r}") from error
    return [rows[name] for name in record.names or ()]


def row_fault(cells: list[str], width: int, error: ValueError) -> str:
    if len(cells) < len(AXES):
        is_numeric = all(re.fullmatch(r"[-+.,\deE]*", cell) for cell in cells)
        return f"is truncated, with fewer than {width} values" if is_numeric else "is not a point"
    if len(cells) != width:
        return f"has {len(cells)} values, not {width}, and rows must all be of one length"
    if match := re.search(r"convert string (.{0,40}).* to (\w+) at row", str(error)):
        return f"holds {match[1]}, which is not a plain {'number' if 'float' in match[2] else match[2]}"
    return "holds a value that is not a number"


def parse_declared_rows(
    lines: list[str], names: Sequence[str], dtypes: Sequence[np.dtype], first_line: int
) -> Columns:
    """Parse with a header's types, but keep the digits of coordinates that outgrow a declared float32."""
    widened = [axis for axis in find_axes(names) if dtypes[axis].name == "float32"]
    dtypes = [np.dtype(np.float64) if index in widened else dtype for index, dtype in enumerate(dtypes)]
    return list(zip(names, narrow_together(parse_rows(lines, dtypes, first_line), widened), strict=True))


def narrow_together(arrays: list[np.ndarray], group: Collection[int]) -> list[np.ndarray]:
    """Make a group of columns float32 if they all fit: one narrowed alone would stay rounded in ``xyz``."""
    if not all(fits_float32(arrays[index]) for index in group):
        return arrays
    return [values.astype(np.float32) if index in group else values for index, values in enumerate(arrays)]


def beyond_float32(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values.astype(np.float32) != values)


def fits_float32(values: np.ndarray) -> bool:
    """Whether each number is a float32, or is how one prints to at most ten significant digits."""
    inexact = values[beyond_float32(values)]
    if (np.abs(inexact) >= MAP_SCALE).any():
        return False
    for digits in range(6, 11):
        inexact = inexact[~np.isclose(printed_as_float32(inexact, digits), inexact, rtol=1e-15, atol=0)]
    return len(inexact) == 0


def printed_as_float32(values: np.ndarray, digits: int) -> np.ndarray:
    scale = 10 ** (digits - 1 - np.floor(np.log10(np.abs(values))))
    return np.round(values.astype(np.float32) * scale) / scale
