"""Chooses a reader by extension, and gives every failure one line."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ._conventions import named_by_suffix
from ._formats import TEXT_SUFFIXES, by_extension, missing_package
from ._las import read_las
from ._laz import thread_count
from ._names import LEFT_OUT, has_axes
from ._npy import read_npy
from ._pcd import read_pcd
from ._ply import read_ply
from ._scan import Columns, Scan, to_scan
from ._sweeps import read_kitti, read_named_sweep, read_nuscenes
from ._text import read_text

Reader = Callable[[Path, Sequence[str] | None], Scan]  # takes the fields to keep


def without_header(read: Callable[[Path], Columns]) -> Reader:
    return lambda path, wanted: to_scan(read(path), wanted)


def read_unnamed_text(path: Path, wanted: Sequence[str] | None) -> Scan:
    return to_scan(named_by_suffix(read_text(path), path.suffix.lower()), wanted)


READERS: dict[str, Reader] = {
    ".pcd.bin": without_header(read_nuscenes),  # before ".bin", which it also ends with
    ".bin": without_header(read_kitti),
    ".npy": without_header(read_npy),
    ".ply": read_ply,
    ".pcd": read_pcd,
    ".las": read_las,
    ".laz": read_las,
    **dict.fromkeys(TEXT_SUFFIXES, read_unnamed_text),
}
NAMED_READERS: dict[str, Callable[..., Columns]] = {
    ".bin": read_named_sweep,
    **dict.fromkeys(TEXT_SUFFIXES, read_text),
}


def read_points(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    fields: Iterable[str] | None = None,
    parallel: bool = False,
) -> Scan:
    """Read a KITTI, nuScenes, NumPy, PLY, PCD, LAS, LAZ or delimited text file, chosen by its extension.

    Every point is kept, in the file's order, including those that are not finite.

    Args:
        path: The file to read. Its extension may be in upper or lower case.
        columns: The name of every column of a `.bin` or text file, in order. These take the place of any
            header or default. They must include `"x"`, `"y"` and `"z"`, and `"_"` leaves a column out.
        fields: The names of the fields to keep, in the order that you want them. By default all are kept.
            LAS and LAZ are then read in less time and memory.
        parallel: Whether to decompress LAZ on `torch.get_num_threads()` threads. Afterwards `laspy.read`
            hangs on LAZ in any process that this one forks, as it does after a `laspy.read` here.

    Returns:
        A `Scan` of CPU tensors: the points as `xyz`, and the other numeric columns by name as `fields`.
        Its `header` holds the rest of what the file says.

    Raises:
        ValueError: The file is empty, truncated, damaged, ambiguous or of an unknown format, or `columns`
            does not fit it, or it lacks one of `fields`.
        TypeError: `columns` or `fields` is not a sequence of strings.
        OSError: The file cannot be opened.
        ImportError: The format needs a package from the `io` extra.
    """
    path = Path(path)
    with path.open("rb") as file:
        is_empty = not file.read(1)
    reader = choose_reader(path, columns)
    if reader is read_las:
        reader = partial(read_las, threads=thread_count(parallel))
    wanted = None if fields is None else checked_fields(fields)
    if is_empty:
        raise ValueError(f"{path}: the file is empty")
    try:
        with np.errstate(all="ignore"):  # unlike the warning filters, this belongs to one thread
            return reader(path, wanted)
    except OSError:
        raise
    except ImportError as error:
        raise missing_package(path, error) from error
    except MemoryError as error:
        raise ValueError(f"{path}: there is not enough memory to read it") from error
    except Exception as error:  # each library has types of its own, for damage and for what it lacks alike
        cause = (
            str(error) if type(error) is ValueError else f"cannot be read ({type(error).__name__}: {error})"
        )
        raise ValueError(f"{path}: {' '.join(cause.split())}") from error


def choose_reader(path: Path, columns: Sequence[str] | None) -> Reader:
    reader = by_extension(path, READERS)
    if reader is None:
        raise ValueError(f"{path}: unknown extension; point files end in one of {' '.join(READERS)}")
    if columns is None:
        return reader
    named_reader = by_extension(path, NAMED_READERS)
    if named_reader is None:
        raise ValueError(f"{path}: columns= is only for .bin and text files")
    return without_header(partial(named_reader, names=checked_names(path, columns)))


def checked_fields(fields: Iterable[str]) -> list[str]:
    names = list(fields)
    if isinstance(fields, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"fields= must be a list of names, such as ['intensity'], got {fields!r}")
    return names


def checked_names(path: Path, columns: Sequence[str]) -> list[str]:
    names = list(columns)
    if isinstance(columns, str | set | frozenset) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns= must be a list of names, such as ['x', 'y', 'z'], got {columns!r}")
    if not has_axes(names) or not all(names):
        raise ValueError(f"{path}: columns= must name x, y and z, and hold no empty name, got {names}")
    if repeated := [name for name, count in Counter(names).items() if count > 1 and name != LEFT_OUT]:
        raise ValueError(f"{path}: columns= names {repeated[0]!r} more than once")
    return names
