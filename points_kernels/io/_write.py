"""Checks what is to be written, chooses a writer by extension, and replaces the file in one step."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from ._formats import TEXT_SUFFIXES, by_extension, missing_package
from ._las_writer import write_las
from ._laz import thread_count
from ._names import AXES
from ._npy import write_npy
from ._scan import Fields, Header, Scan, check_fits_torch, header_of
from ._writers import write_pcd, write_ply, write_text

Array = torch.Tensor | np.ndarray

WRITERS: dict[str, Callable[[BinaryIO, np.ndarray, Fields, Header | None], None]] = {
    ".npy": write_npy,
    ".ply": write_ply,
    ".pcd": write_pcd,
    ".las": partial(write_las, compress=False),
    ".laz": partial(write_las, compress=True),
    **{suffix: partial(write_text, suffix=suffix) for suffix in TEXT_SUFFIXES},
}


def write_points(
    path: str | os.PathLike[str],
    xyz: Array,
    fields: Mapping[str, Array] | None = None,
    *,
    like: Scan | None = None,
    parallel: bool = False,
) -> None:
    """Write a NumPy, PLY, PCD, LAS, LAZ or delimited text file, chosen by its extension.

    `read_points` gives the same values back, with two exceptions. LAS and LAZ round coordinates, to the scale
    of `like` or to 0.001 or finer. Colours and normals get the names and ranges that the format's viewers
    expect; where that rounds them, the exact values are written too, as `exact_red` and so on. If writing
    fails or is interrupted, an existing file is left as it was.

    Args:
        path: The file to write, in a folder that exists. A file of that name is replaced.
        xyz: The points, `[N,3]`, as a tensor on any device or a NumPy array. There must be at least one.
        fields: Further values for each point, such as its intensity, by name. Each is `[N]`, or `[N,K]` if
            the format has vectors. None may be named x, y or z.
        like: A `Scan` whose header to keep, if it was read from the same format. For LAS and LAZ that is the
            coordinate system, scale, offset, point format and all other records. A PLY keeps its faces too,
            if `xyz` is the scan's own.
        parallel: Whether to compress LAZ on several threads, as for `read_points`. The file is the same.

    Raises:
        ValueError: The extension is unknown, a shape is wrong, or the format, or the header of `like`,
            cannot hold the points or a field. Also if `like` has lost its header.
        TypeError: An array does not hold real numbers, a name is not a string, or `like` is not a `Scan`.
        OSError: The file cannot be written.
        ImportError: The format needs a package from the `io` extra.
    """
    path = Path(path)
    writer = by_extension(path, WRITERS)
    if writer is None:
        raise ValueError(f"{path}: cannot write this extension; use one of {' '.join(WRITERS)}")
    if writer is WRITERS[".laz"]:
        writer = partial(write_las, compress=True, threads=thread_count(parallel))
    try:
        header = None if like is None else header_of(like)
        points = to_points(xyz)
        arrays = to_fields({} if fields is None else fields, len(points))
        if writer is not write_npy:  # no other format tells [N,1] from [N]
            arrays = {
                name: values[:, 0] if values.shape[1:] == (1,) else values for name, values in arrays.items()
            }
        with np.errstate(all="ignore"), replacing(path) as file:
            writer(file, points, arrays, header)
    except OSError as error:  # it would name the temporary file, or none
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    except ImportError as error:
        raise missing_package(path, error) from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def to_points(xyz: Array) -> np.ndarray:
    points = to_array("xyz", xyz)
    if points.ndim != 2 or points.shape[1] != len(AXES) or len(points) == 0:
        raise ValueError(f"xyz must be [N,3] with at least one point, got {list(points.shape)}")
    floats = points.astype(np.float32 if np.can_cast(points.dtype, np.float32) else np.float64, copy=False)
    if points.dtype.itemsize > 8 or (points.dtype.kind in "iu" and (np.abs(floats) >= 2**53).any()):
        raise ValueError("xyz holds values that float64 would round")
    return floats


def to_fields(fields: Mapping[str, Array], count: int) -> Fields:
    if not isinstance(fields, Mapping):
        raise TypeError(f"fields must map names to values, got {type(fields).__name__}")
    arrays = {}
    for name, field in fields.items():
        if not isinstance(name, str):
            raise TypeError(f"a field's name must be a string, got {name!r}")
        if not name or not name.isprintable() or name.lower() in AXES:
            raise ValueError(f"field {name!r} needs a printable name other than x, y and z")
        values = to_array(f"field {name!r}", field)
        if values.ndim not in (1, 2) or len(values) != count or values.size == 0:
            raise ValueError(
                f"field {name!r} must be [N] or [N,K] with N = {count}, got {list(values.shape)}"
            )
        check_fits_torch(name, values)
        arrays[name] = values
    return arrays


def to_array(what: str, values: Array) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        if values.is_floating_point() and values.element_size() < 4:  # numpy has no bfloat16
            values = values.float()
        values = values.numpy(force=True)
    if np.ma.is_masked(values):
        raise ValueError(f"{what} has masked values, which no format holds; fill them first")
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{what} must hold real numbers, got {array.dtype}")
    # A dtype's name has no byte order.
    return array.astype(np.float32 if array.dtype.name == "float16" else array.dtype.name, copy=False)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it is whole and on disk."""
    target = Path(os.path.realpath(path))  # a link stays a link
    if target.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(errno.EACCES, "Not a file that may be replaced")
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
