"""The result type, and the dtype rules that all formats share."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from ._las_header import LasHeader
from ._names import AXES, choose_fields, field_names, find_axes

Columns = list[tuple[str, np.ndarray]]
Fields = dict[str, np.ndarray]

# torch stores these but has almost no arithmetic for them.
WIDER_DTYPES = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


@dataclass(frozen=True)
class PlyMesh:
    """The elements beside the vertices, such as faces, as the file stores them."""

    encoding: str
    declarations: str  # their lines of the header
    rows: bytes = field(repr=False)
    points_checksum: int


@dataclass(frozen=True)
class PlyHeader:
    types: dict[str, str]  # each property's name and dtype, as stored
    comments: tuple[str, ...]
    obj_info: tuple[str, ...]
    mesh: PlyMesh | None = None


@dataclass(frozen=True)
class PcdHeader:
    types: dict[str, str]
    width: int
    height: int
    viewpoint: tuple[float, ...]


Header = LasHeader | PlyHeader | PcdHeader


class Pair(NamedTuple):
    xyz: torch.Tensor
    fields: dict[str, torch.Tensor]


class Scan(Pair):
    """The points of one file, and their other values. It is a named tuple that unpacks as `xyz, fields`."""

    xyz: torch.Tensor
    """The points, `[N,3]`. They are float32, or float64 where the file holds more than float32 does."""
    fields: dict[str, torch.Tensor]
    """Every other numeric column, `[N]` or `[N,K]`, under its name in lower case."""
    header: Header | None = None
    """What a LAS, LAZ, PLY or PCD file says beside its points, such as its coordinate system, and otherwise
    `None`. It is no part of the tuple. `write_points` keeps it if you pass the scan as `like`."""

    def __new__(
        cls, xyz: torch.Tensor, fields: dict[str, torch.Tensor], header: Header | EllipsisType | None = ...
    ) -> "Scan":
        scan = super().__new__(cls, xyz, fields)
        if header is not ...:  # a DataLoader makes a named tuple anew from its items, and `like=` must notice
            scan.header = header
        return scan

    def _replace(self, **changes: Any) -> "Scan":
        return Scan(**{**self._asdict(), **vars(self), **changes})

    __replace__ = _replace


def header_of(like: Scan) -> Header | None:
    if not isinstance(like, Scan):
        raise TypeError(f"like= must be a Scan, as read_points returns, got {type(like).__name__}")
    if "header" not in vars(like):
        raise ValueError(
            "like= has no header, as happens when a Scan is batched, pinned or moved; "
            "pass the Scan that read_points returned, or Scan(xyz, fields, header)"
        )
    return like.header


def to_scan(columns: Columns, wanted: Sequence[str] | None, header: Header | None = None) -> Scan:
    names = [name for name, _ in columns]
    axes = find_axes(names)
    if any(columns[axis][1].ndim != 1 for axis in axes):
        raise ValueError("x, y and z must hold one number per point")
    xyz = np.stack([columns[axis][1] for axis in axes], axis=1)
    if len(xyz) == 0:
        raise ValueError("the file holds no points")
    xyz = xyz.astype(np.float32 if np.can_cast(xyz.dtype, np.float32) else np.float64, order="C", copy=False)

    present = {name: columns[i][1] for i, name in enumerate(field_names(names)) if i not in axes}
    fields = {name: to_tensor(name, present[name]) for name in choose_fields(list(present), wanted)}
    return Scan(torch.from_numpy(xyz), fields, header)


def checksum(xyz: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(xyz, "<f8").data)


def stored_types(columns: Columns) -> dict[str, str]:
    return {name: values.dtype.name for name, values in columns}


def to_tensor(name: str, values: np.ndarray) -> torch.Tensor:
    check_fits_torch(name, values)
    copy = np.array(values, torch_holds(values.dtype), order="C")  # lets go of a mapped file
    return torch.from_numpy(copy)


def torch_holds(dtype: np.dtype) -> str:
    return WIDER_DTYPES.get(dtype.name, dtype.name)  # a dtype's name has no byte order


def fits(values: np.ndarray, dtype: DTypeLike) -> bool:
    """Whether `dtype` holds every one of `values` unchanged."""
    if values.dtype == dtype:
        return True
    stored = values.astype(dtype)
    # The first test compares large integers as floats, so it is not enough.
    same = (stored == values) & (stored.astype(values.dtype) == values)
    return bool(same.all() or (same | (np.isnan(stored) & np.isnan(values))).all())


def check_fits_torch(name: str, values: np.ndarray) -> None:
    if values.dtype.name == "uint64" and (values >= 2**63).any():
        raise ValueError(f"field {name!r} holds values beyond int64")
    if values.dtype.itemsize > 8:
        raise ValueError(f"field {name!r} is {values.dtype}, which torch does not have")


def to_columns(xyz: np.ndarray, fields: Fields) -> Columns:
    return [*zip(AXES, xyz.T, strict=True), *fields.items()]


def to_records(columns: Columns) -> np.ndarray:
    dtype = [(name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in columns]
    records = np.empty(len(columns[0][1]), dtype)
    for name, values in columns:
        records[name] = values
    return records


def check_count(declared: int, room: int) -> None:
    if declared > room:
        raise ValueError(f"truncated: the header declares {declared:,} points, more than the file holds")
