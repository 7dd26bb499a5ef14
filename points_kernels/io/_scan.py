"""The result type, and the dtype rules that all formats share."""

from typing import NamedTuple

import numpy as np
import torch

from ._names import find_axes, number_repeats, tidy_where_distinct

Columns = list[tuple[str, np.ndarray]]

# torch stores these but has almost no arithmetic for them.
WIDER_DTYPES = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


class Scan(NamedTuple):
    """The points of one file, and their other values, as `read_points` returns them."""

    xyz: torch.Tensor
    """The points, `[N,3]`. They are float32, or float64 where the file holds more than float32 does."""
    fields: dict[str, torch.Tensor]
    """Every other numeric column, `[N]` or `[N,K]`, under its name in lower case."""


def to_scan(columns: Columns) -> Scan:
    names = [name for name, _ in columns]
    axes = find_axes(names)
    if any(columns[axis][1].ndim != 1 for axis in axes):
        raise ValueError("x, y and z must hold one number per point")
    xyz = np.stack([columns[axis][1] for axis in axes], axis=1)
    if len(xyz) == 0:
        raise ValueError("the file holds no points")
    xyz = xyz.astype(np.float32 if np.can_cast(xyz.dtype, np.float32) else np.float64, order="C", copy=False)

    names = number_repeats(tidy_where_distinct(names, [name.lower() for name in names]))
    fields = {name: to_tensor(name, columns[i][1]) for i, name in enumerate(names) if i not in axes}
    return Scan(torch.from_numpy(xyz), fields)


def to_tensor(name: str, values: np.ndarray) -> torch.Tensor:
    check_fits_torch(name, values)
    # A dtype's name has no byte order, so the copy is native; it also lets go of a mapped file.
    dtype = WIDER_DTYPES.get(values.dtype.name, values.dtype.name)
    return torch.from_numpy(np.array(values, dtype=dtype, order="C"))


def check_fits_torch(name: str, values: np.ndarray) -> None:
    if values.dtype.name == "uint64" and (values >= 2**63).any():
        raise ValueError(f"field {name!r} holds values beyond int64")
    if values.dtype.itemsize > 8:
        raise ValueError(f"field {name!r} is {values.dtype}, which torch does not have")


def to_records(columns: Columns) -> np.ndarray:
    dtype = [(name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in columns]
    records = np.empty(len(columns[0][1]), dtype)
    for name, values in columns:
        records[name] = values
    return records


def check_count(declared: int, room: int) -> None:
    if declared > room:
        raise ValueError(f"truncated: the header declares {declared:,} points, more than the file holds")
