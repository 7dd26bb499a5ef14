"""Writing LAS and LAZ in batches, so that little more than the caller's arrays is ever in memory."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from ._conventions import COLOURS, with_colours
from ._las_fields import Extra, extra_fields, point_dtype
from ._las_header import COMPRESSED, EVLR, VLR, WAVEFORM_RECORD, LasHeader, repack, unpack
from ._las_layout import fit_header, new_header
from ._laz import CHUNK_POINTS, laszip_record, write_compressed
from ._names import AXES
from ._scan import Fields, Header, fits

FIRST_NEW_FORMAT = 6
# Point formats whose wave packets lazrs 0.8 garbles if the scanner channel varies.
LAYERED_WAVEFORMS = (9, 10)
DEGREES_A_STEP = 0.006  # of `scan_angle`; the older formats' `scan_angle_rank` is in degrees


def write_las(
    file: BinaryIO, xyz: np.ndarray, fields: Fields, like: Header | None, compress: bool, threads: int = 1
) -> None:
    import laspy

    for axis, values in zip(AXES, xyz.T, strict=True):
        if not np.isfinite([values.min(), values.max()]).all():
            raise ValueError(f"xyz is not finite in {axis}, which LAS cannot hold; leave those points out")
    header = like if isinstance(like, LasHeader) else new_header(xyz, fields)
    # Colours in the dtypes that LAS gives stay as they are, even those of a survey that uses only 8 bits.
    settled = [name for name in COLOURS if name in fields and fields[name].dtype in (np.uint16, np.int32)]
    settled += extra_fields(header, laspy.PointFormat(header.point_format))
    fields = with_colours(fields, 65535, settled)
    header, extras = fit_header(header, fields)
    entries, point_format = unpack(header.block), laspy.PointFormat(header.point_format)
    vlrs = header.vlrs
    if compress:
        vlrs += (laszip_record(point_format.id, int(entries["point_size"]) - point_format.size),)
        entries["point_format"] |= COMPRESSED
    file.write(header.block + b"".join(record.pack(VLR) for record in vlrs) + header.padding)
    entries["vlr_count"], entries["points_start"] = len(vlrs), file.tell()

    totals = laspy.LasHeader(point_format=point_format)
    totals.scales, totals.offsets = entries["scale"], entries["offset"]
    totals.partial_reset()
    batches = pack_points(xyz, fields, extras, totals)
    if compress:
        write_compressed(file, vlrs[-1], batches, point_format.id in LAYERED_WAVEFORMS, threads)
    else:
        file.writelines(points.tobytes() for points in batches)

    entries["evlr_start"], entries["evlr_count"] = file.tell() if header.evlrs else 0, len(header.evlrs)
    entries["waveform_start"] = 0
    for record in header.evlrs:
        if record.key == WAVEFORM_RECORD:
            entries["waveform_start"] = file.tell()
        file.write(record.pack(EVLR))
    enter_totals(entries, totals)
    file.seek(0)
    file.write(repack(header.block, entries))


def enter_totals(entries: Any, totals: Any) -> None:
    counts = [totals.point_count, *totals.number_of_points_by_return.tolist()]
    entries["counts"] = counts
    needs_legacy = entries["version"][1] < 4 or entries["legacy_counts"][0]
    entries["legacy_counts"] = counts[: len(entries["legacy_counts"])] if needs_legacy else 0
    entries["bounds"] = np.column_stack([totals.maxs, totals.mins])
    if "gps_time" in totals.point_format.dimension_names and entries["version"][1] > 4:
        entries["time_bounds"] = totals.max_gps_time, totals.min_gps_time


def pack_points(
    xyz: np.ndarray, fields: Fields, extras: dict[str, Extra], totals: Any
) -> Iterator[np.ndarray]:
    """Batches of stored points. Each is added to `totals`, a header of laspy's with the format and scale."""
    import laspy

    point_format = totals.point_format
    for start in range(0, len(xyz), CHUNK_POINTS):
        rows = slice(start, start + CHUNK_POINTS)
        points = np.zeros(len(xyz[rows]), point_dtype(point_format, extras))
        standard = laspy.PackedPointRecord(points["x"], point_format)
        for axis, values, scale, offset in zip(AXES, xyz.T, totals.scales, totals.offsets, strict=True):
            standard[axis.upper()] = to_steps(axis, values[rows], scale, offset)
        batch = {name: values[rows] for name, values in fields.items()}
        for name, values in implied_fields(batch, len(points), point_format.id).items():
            standard[name] = values
        for name, values in batch.items():
            if name in extras:
                points[name] = as_extra(name, extras[name], values)
            else:
                standard[name] = as_standard(point_format, name, values)
        totals.grow(standard)
        yield points


def to_steps(axis: str, values: np.ndarray, scale: float, offset: float) -> np.ndarray:
    steps = np.rint((values.astype(np.float64) - offset) / scale)
    if not fits(steps, np.int32):
        raise ValueError(
            f"xyz reaches {values[np.abs(steps).argmax()]:.10g} in {axis}, which is too far from the offset "
            f"{offset:.10g} of like= to store at its scale of {scale:g}"
        )
    return steps.astype(np.int32)


def implied_fields(fields: Fields, count: int, point_format: int) -> Fields:
    """Values for standard fields that were not given, where 0 would be wrong."""
    implied = dict.fromkeys(["return_number", "number_of_returns"], np.ones(count, np.uint8))
    if point_format >= FIRST_NEW_FORMAT:
        name, source, factor, dtype = "scan_angle", "scan_angle_rank", 1 / DEGREES_A_STEP, "int16"
    else:
        name, source, factor, dtype = "scan_angle_rank", "scan_angle", DEGREES_A_STEP, "int8"
    if (
        source in fields
        and fields[source].ndim == 1
        and fits(angles := np.rint(fields[source] * factor), dtype)
    ):
        implied[name] = angles.astype(dtype)
    return {name: values for name, values in implied.items() if name not in fields}


def as_extra(name: str, extra: Extra, values: np.ndarray) -> np.ndarray:
    if values.shape[1:] == extra.dtype.shape and fits(stored := extra.encode(values), extra.dtype.base):
        return stored
    kind = ("scaled " if extra.scale_and_offset else "") + extra.dtype.base.name
    raise ValueError(
        f"field {name!r} does not fit the {extra.dtype.itemsize // extra.dtype.base.itemsize} {kind} a point "
        "that like= has for it; convert it, or give it another name"
    )


def as_standard(point_format: Any, name: str, values: np.ndarray) -> np.ndarray:
    """A field with a standard name goes where viewers look for it, if its values fit there unchanged."""
    dimension = point_format.dimension_by_name(name)
    dtype = dimension.dtype or np.dtype(np.uint8)  # a few bits of a byte have none
    if values.ndim == 1 and fits(values, dtype) and (dtype.kind == "f" or values.max() <= dimension.max):
        return values.astype(dtype, copy=False)
    wanted = (
        f"{dtype} number" if dtype.kind == "f" else f"whole number from {dimension.min} to {dimension.max}"
    )
    where = "LAS" if point_format.id >= FIRST_NEW_FORMAT else f"point format {point_format.id} of like="
    raise ValueError(
        f"field {name!r} is a standard one in {where}, which holds one {wanted} a point; "
        "convert it, or give it another name"
    )
