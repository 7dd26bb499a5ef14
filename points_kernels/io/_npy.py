"""NumPy files."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from .._core.system import is_map_past_the_end
from ._names import AXES
from ._scan import Columns, Fields, Header, to_columns, to_records

WIDEST_POINT = 16  # more columns than this, and than rows, suggests [C,N]
LONGEST_HEADER = 10_000  # numpy's own limit, beyond which `np.load` refuses a file


def read_npy(path: Path) -> Columns:
    try:  # mapping checks the declared shape against the file's size, and never unpickles
        array = np.lib.format.open_memmap(path, mode="r", max_header_size=100 * LONGEST_HEADER)
    except (ValueError, OSError) as error:
        if is_map_past_the_end(error):
            raise ValueError("truncated: the header declares more points than the file holds") from error
        if isinstance(error, OSError):
            raise
        raise ValueError(f"not a NumPy array of numbers ({error})") from error
    if array.dtype.names and array.ndim == 1:
        return [(name, array[name]) for name in array.dtype.names if array[name].dtype.kind in "biuf"]
    if array.ndim != 2 or array.shape[1] < 3 or array.dtype.kind not in "iuf":
        raise ValueError(f"expected points as [N,3] or wider, found {array.dtype} {list(array.shape)}")
    if array.shape[1] > max(len(array), WIDEST_POINT):
        raise ValueError(f"shape {list(array.shape)} looks transposed; save one row per point")
    names = [*AXES, *(f"column_{index}" for index in range(3, array.shape[1]))]
    return list(zip(names, array.T, strict=True))


def write_npy(file: BinaryIO, xyz: np.ndarray, fields: Fields, like: Header | None) -> None:
    if not fields:
        np.save(file, np.ascontiguousarray(xyz))
        return
    records = to_records(to_columns(xyz, fields))
    description = str(records.dtype.descr)
    if len(description) > LONGEST_HEADER - 200:  # the rest is for the shape and the padding
        raise ValueError(
            f"too many names for a header that np.load reads; stack fields such as {list(fields)[-1]!r} "
            "into one [N,K] field"
        )
    np.lib.format.write_array(file, records, version=(1, 0) if description.isascii() else (3, 0))
