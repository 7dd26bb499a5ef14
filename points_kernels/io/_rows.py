"""Rows of decimal numbers, as in text files and ASCII PLY and PCD: parsing, and the precision they need."""

from collections.abc import Collection
from operator import length_hint

import numpy as np

from ._scan import AXES, Columns, numeric_columns

# From here on float32's steps are a millimetre or more, so "close" no longer counts as equal.
MAP_SCALE = 1e4


def parse_rows(
    lines: list[str], dtype: np.dtype, first_line: int, delimiter: str | None = None
) -> np.ndarray:
    unread = iter(lines)
    try:
        return np.loadtxt(unread, dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
    except ValueError as error:
        index = len(lines) - length_hint(unread) - 1  # numpy stops at the line that it cannot read
        raise ValueError(
            f"line {first_line + index} is truncated or malformed: "
            f"expected {len(dtype.names or ())} values, found {lines[index][:80]!r}"
        ) from error


def parse_declared_rows(lines: list[str], dtype: np.dtype, first_line: int) -> Columns:
    """Parse with a header's types, but keep the digits of coordinates that outgrow a declared float32."""
    names = dtype.names or ()
    widened = [name for name in names if name.lower() in AXES and dtype[name].name == "float32"]
    wide_dtype = np.dtype([(name, np.float64 if name in widened else dtype[name]) for name in names])
    columns = numeric_columns(parse_rows(lines, wide_dtype, first_line))
    return narrow_together(columns, widened)


def narrow_together(columns: Columns, names: Collection[str]) -> Columns:
    """Make the named columns float32 if they all fit: one narrowed alone would stay rounded in ``xyz``."""
    if not all(fits_float32(values) for name, values in columns if name in names):
        return columns
    return [(name, values.astype(np.float32) if name in names else values) for name, values in columns]


def fits_float32(values: np.ndarray) -> bool:
    """Whether each number is a float32, or is how one prints to at most ten significant digits."""
    inexact = values[np.isfinite(values) & (values.astype(np.float32) != values)]
    if (np.abs(inexact) >= MAP_SCALE).any():
        return False
    for digits in range(6, 11):
        scale = 10 ** (digits - 1 - np.floor(np.log10(np.abs(inexact))))
        printed = np.round(inexact.astype(np.float32) * scale) / scale
        inexact = inexact[~np.isclose(printed, inexact, rtol=1e-15, atol=0)]
    return len(inexact) == 0
