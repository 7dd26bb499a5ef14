"""The header of a LAS file that is to be written: a new one or that of `like`, with room for the fields."""

import io
from dataclasses import replace
from typing import Any

import numpy as np

from ._conventions import COLOURS
from ._las_fields import EXTRA_BYTES_RECORD, Extra, extra_fields, extras_record, parse_extra, standard_names
from ._las_header import STANDARD_TIME, LasHeader, Record, repack, unpack
from ._laz import CHUNK_POINTS, LASZIP_RECORD
from ._names import AXES
from ._scan import Fields

SCALES = [1e-2, 1e-3, 2.5e-4, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9]
COARSEST_ROUNDING = 1e-3
LARGEST_STEP_COUNT = 2**31 - 1
WEEK = 604_800  # seconds
LONGEST_NAME = 32  # bytes
MOST_EXTRA_FIELDS = 341  # their 192-byte descriptions share one record of 64 KiB
# These locate bytes or points in the file that was read: COPC's two, and LAStools' spatial index.
STALE_RECORDS = {LASZIP_RECORD, (b"copc", 1), (b"copc", 1000), (b"LAStools", 30)}
# The point format that adds a field to another format's.
ADDS_TIME = {0: 1, 2: 3}
ADDS_COLOUR = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}
ADDS_NIR = {6: 8, 7: 8, 9: 10}
WIDER_FORMATS = {"gps_time": ADDS_TIME, "nir": ADDS_NIR} | dict.fromkeys(COLOURS, ADDS_COLOUR)


def new_header(xyz: np.ndarray, fields: Fields) -> LasHeader:
    import laspy

    header, stream = laspy.LasHeader(version="1.4", point_format=6), io.BytesIO()
    header.global_encoding.wkt = True  # required of point formats from 6 on
    for index, axis in enumerate(AXES):
        header.scales[index], header.offsets[index] = choose_steps(axis, xyz[:, index])
    times = fields.get("gps_time", np.zeros(1))
    if ((times < 0) | (times > WEEK)).any():  # these cannot be seconds of a week
        header.global_encoding.value |= STANDARD_TIME
    header.write_to(stream)
    return LasHeader(stream.getvalue())


def choose_steps(axis: str, values: np.ndarray) -> tuple[float, float]:
    """A scale and an offset. The scale is the coarsest that loses nothing, or else the finest that fits."""
    low, high = float(values.min()), float(values.max())
    middle = float(np.round(low / 2 + high / 2))
    noise = 2 * np.spacing(max(-low, high))

    def spans(scale: float, offset: float) -> bool:
        return max(high - offset, offset - low) / scale <= LARGEST_STEP_COUNT

    def loses_nothing(scale: float, offset: float) -> bool:
        batches = (values[at : at + CHUNK_POINTS].astype(float) for at in range(0, len(values), CHUNK_POINTS))
        return all(np.abs(np.rint((v - offset) / scale) * scale + offset - v).max() <= noise for v in batches)

    for scale in SCALES:
        for offset in (middle, low):  # a survey's steps need not start from a round number
            if spans(scale, offset) and loses_nothing(scale, offset):
                return scale, offset
    if not spans(COARSEST_ROUNDING, middle):
        raise ValueError(
            f"xyz spans {high - low:.3g} in {axis}, more than LAS holds in steps of {COARSEST_ROUNDING}"
        )
    return min(scale for scale in SCALES if spans(scale, middle)), middle


def fit_header(header: LasHeader, fields: Fields) -> tuple[LasHeader, dict[str, Extra]]:
    """`header` with a place for each of `fields`, and the extra ones in the order of their bytes."""
    import laspy

    known = extra_fields(header, laspy.PointFormat(header.point_format))
    kept = {name: extra for name, extra in known.items() if name in fields}
    number = header.point_format
    for name in WIDER_FORMATS.keys() & fields.keys() - kept.keys():
        number = WIDER_FORMATS[name].get(number, number)
    point_format = laspy.PointFormat(number)

    placed = {*standard_names(point_format), *kept}
    reserved = {*point_format.dtype().names, *laspy.point.dims.OLD_LASPY_NAMES}
    reserved |= {extra.name for extra in kept.values()}
    added = {name: new_extra(name, values, reserved) for name, values in fields.items() if name not in placed}
    described = {name: extra for name, extra in kept.items() if extra.description} | added
    if len(described) > MOST_EXTRA_FIELDS:
        name = list(described)[MOST_EXTRA_FIELDS]
        raise ValueError(f"field {name!r} is beyond the {MOST_EXTRA_FIELDS} that LAS holds")
    extras = described | kept  # bytes without a description come last

    entries = unpack(header.block)
    entries["point_format"] = number
    entries["point_size"] = point_format.size + sum(extra.dtype.itemsize for extra in extras.values())
    if number != header.point_format and number in (2, 3):  # these came with LAS 1.2
        entries["version"][1] = max(entries["version"][1], 2)
    vlrs = header.vlrs if list(extras) == list(known) else describing(header, extras)
    return replace(
        header,
        block=repack(header.block, entries),
        vlrs=tuple(record for record in vlrs if record.key not in STALE_RECORDS),
        evlrs=tuple(record for record in header.evlrs if record.key not in STALE_RECORDS),
    ), extras


def describing(header: LasHeader, extras: dict[str, Extra]) -> tuple[Record, ...]:
    """The header's records, with one that describes `extras`."""
    first, data = extras_record(header), b"".join(extra.description for extra in extras.values())
    others = [record for record in header.vlrs if record is not first]
    if all(extra.description for extra in extras.values()):  # nothing is left for a second to describe
        others = [record for record in others if record.key != EXTRA_BYTES_RECORD]
    if data:
        place = header.vlrs.index(first) if first else len(others)
        others.insert(place, Record(*EXTRA_BYTES_RECORD, b"Extra Bytes Record", data))
    return tuple(others)


def new_extra(name: str, values: np.ndarray, reserved: set[str]) -> Extra:
    from laspy.extradims import get_id_for_extra_dim_type
    from laspy.vlrs.known import ExtraBytesStruct

    if len(name.encode()) > LONGEST_NAME:
        raise ValueError(f"field {name!r}: a name in LAS is at most {LONGEST_NAME} bytes long")
    if name in reserved:
        raise ValueError(f"field {name!r}: laspy or another field has this name; choose another")
    dtype = np.dtype((np.uint8 if values.dtype.kind == "b" else values.dtype, values.shape[1:]))
    field: Any
    if values.shape[1:] in ((), (2,), (3,)):
        field = ExtraBytesStruct(name.encode(), get_id_for_extra_dim_type(dtype))
        field.options = 0  # it declares no range
    elif dtype.base == np.uint8 and dtype.itemsize < 256:
        field = ExtraBytesStruct(name.encode(), (0, dtype.itemsize))  # untyped bytes
    else:
        raise ValueError(f"field {name!r} is {list(values.shape)}, but LAS holds only [N], [N,2] and [N,3]")
    return parse_extra(bytes(field))
