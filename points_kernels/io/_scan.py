"""The result type, and the naming and dtype rules that all formats share."""

from typing import NamedTuple

import numpy as np
import torch

AXES = ("x", "y", "z")
Columns = list[tuple[str, np.ndarray]]

# torch stores these but has almost no arithmetic for them.
WIDER_DTYPES = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


class Scan(NamedTuple):
    """The points of one file."""

    xyz: torch.Tensor
    """``[N,3]``, contiguous; float64 where the file holds more than float32 does, otherwise float32."""
    fields: dict[str, torch.Tensor]
    """Every other numeric column, ``[N]`` or ``[N,K]``, under its lower-case name."""


def to_scan(columns: Columns) -> Scan:
    names = [name.lower() for name, _ in columns]
    if any(axis not in names for axis in AXES):
        raise ValueError(f"expected numeric columns x, y and z, found {', '.join(names) or 'none'}")
    if len(set(names)) < len(names):
        raise ValueError(f"more than one column is named {max(names, key=names.count)!r}")
    arrays = {name.lower(): values for name, values in columns}
    xyz = np.stack([arrays.pop(axis) for axis in AXES], axis=1)
    if xyz.ndim != 2:
        raise ValueError("x, y and z must hold one number per point")
    if len(xyz) == 0:
        raise ValueError("the file holds no points")
    xyz = xyz.astype(np.float32 if np.can_cast(xyz.dtype, np.float32) else np.float64, order="C", copy=False)
    return Scan(torch.from_numpy(xyz), {name: to_tensor(name, values) for name, values in arrays.items()})


def to_tensor(name: str, values: np.ndarray) -> torch.Tensor:
    if values.dtype.name == "uint64" and (values >= 2**63).any():
        raise ValueError(f"column {name!r} holds values beyond int64")
    # A dtype's name has no byte order, so the copy is native; it also lets go of a mapped file.
    dtype = WIDER_DTYPES.get(values.dtype.name, values.dtype.name)
    return torch.from_numpy(np.array(values, dtype=dtype, order="C"))


def numeric_columns(records: np.ndarray) -> Columns:
    return [(name, records[name]) for name in records.dtype.names or () if records[name].dtype.kind in "biuf"]


def check_count(declared: int, room: int) -> None:
    if declared > room:
        raise ValueError(f"truncated: the header declares {declared:,} points, more than the file holds")
