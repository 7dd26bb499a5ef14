"""What a LAS point holds: laspy's standard fields, and then the "extra bytes".

laspy never sees the extra fields. It fails on a name that it already uses, on text that is not UTF-8, and on
eight untyped bytes.
"""

from typing import Any, NamedTuple

import numpy as np

from ._decode import decode_header
from ._las_header import LasHeader, Record, unpack
from ._names import AXES, field_names, number_repeats

EXTRA_BYTES_RECORD = (b"LASF_Spec", 4)
DESCRIPTION_SIZE = 192
UNDESCRIBED = "ExtraBytes"  # laspy's name for bytes that no record describes


class Extra(NamedTuple):
    name: str
    dtype: np.dtype
    description: bytes = b""
    scale_and_offset: tuple[np.ndarray, np.ndarray] | None = None
    no_data: np.ndarray | None = None

    def decode(self, stored: np.ndarray) -> np.ndarray:
        values = stored
        if self.scale_and_offset is not None:
            scale, offset = self.scale_and_offset
            values = stored * scale + offset
        if self.no_data is not None and values.dtype.kind == "f":
            values = np.where(stored == self.no_data, np.nan, values)
        return values

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The numbers to store. They have yet to be cast, and may not fit."""
        if self.scale_and_offset is not None:
            scale, offset = self.scale_and_offset
            values = (values - offset) / scale
            values = values.astype(self.dtype.base) if self.dtype.base.kind == "f" else np.rint(values)
        if self.no_data is not None and values.dtype.kind == "f":
            values = np.where(np.isnan(values), self.no_data, values)
        return values


def parse_extra(description: bytes) -> Extra:
    from laspy.vlrs.known import ExtraBytesStruct

    field = ExtraBytesStruct.from_buffer_copy(description)
    extra = Extra(decode_header(field.name) or UNDESCRIBED, field.dtype(), description)
    if not field.data_type:  # untyped bytes store their size in the bits that would announce the rest
        return extra
    scaling = np.array(field.scale or [1.0]), np.array(field.offset or [0.0])
    return extra._replace(
        scale_and_offset=scaling if field.scale or field.offset else None, no_data=field.no_data
    )


def extras_record(header: LasHeader) -> Record | None:
    """The standard allows only one. What a second describes counts as undescribed."""
    records = (record for record in header.vlrs if record.key == EXTRA_BYTES_RECORD)
    return next((record for record in records if len(record.data) % DESCRIPTION_SIZE == 0), None)


def standard_names(point_format: Any) -> list[str]:
    return list(point_format.standard_dimension_names)[len(AXES) :]


def extra_fields(header: LasHeader, point_format: Any) -> dict[str, Extra]:
    """In the order of their bytes, under the names that they have in a `Scan`."""
    room = int(unpack(header.block)["point_size"]) - point_format.size
    if room < 0:
        raise ValueError(f"the header declares points too small for point format {point_format.id}")
    data = record.data if (record := extras_record(header)) else b""
    extras = [parse_extra(data[at : at + DESCRIPTION_SIZE]) for at in range(0, len(data), DESCRIPTION_SIZE)]
    for extra in extras:
        room -= extra.dtype.itemsize
        if room < 0:
            raise ValueError(
                f"the header describes the extra field {extra.name!r}, but the points have no room for it"
            )
    if room:
        extras.append(Extra(UNDESCRIBED, np.dtype((np.uint8, (room,) if room > 1 else ()))))
    taken = [*AXES, *standard_names(point_format)]  # an extra field named x is no coordinate
    names = field_names(number_repeats(taken + [extra.name for extra in extras]))
    return dict(zip(names[len(taken) :], extras, strict=True))


def point_dtype(point_format: Any, extras: dict[str, Extra]) -> np.dtype:
    """The standard fields are under "x", which no extra field can be named."""
    return np.dtype([("x", point_format.dtype()), *((name, extra.dtype) for name, extra in extras.items())])
