"""Writing LAS and LAZ 1.4, through laspy."""

import io
from typing import Any, BinaryIO

import numpy as np

from ._names import AXES
from ._scan import Columns

SCALES = [float(f"1e-{digits}") for digits in range(3, 10)]
LARGEST_STEP_COUNT = 2**31 - 1
LONGEST_NAME = 32  # bytes
MOST_EXTRA_FIELDS = 341  # their 192-byte descriptions share one record of 64 KiB


def write_las(file: BinaryIO, columns: Columns, compress: bool) -> None:
    import laspy

    if compress:
        import lazrs  # noqa: F401  (laspy would not report its absence as an ImportError)

    fields = dict(columns[len(AXES) :])
    header = laspy.LasHeader(version="1.4", point_format=point_format_for(fields))
    header.global_encoding.wkt = True  # required of point formats from 6 on
    standard = {dimension.name: dimension for dimension in header.point_format.dimensions}
    extra = [name for name in fields if name not in standard]
    if len(extra) > MOST_EXTRA_FIELDS:
        raise ValueError(
            f"field {extra[MOST_EXTRA_FIELDS]!r} is beyond the {MOST_EXTRA_FIELDS} that LAS holds"
        )
    reserved = {*header.point_format.dtype().names, *laspy.point.dims.OLD_LASPY_NAMES}
    header.add_extra_dims(
        [laspy.ExtraBytesParams(name, extra_dtype(name, fields[name], reserved)) for name in extra]
    )

    points = laspy.PackedPointRecord.zeros(len(columns[0][1]), header.point_format)
    for index, (axis, values) in enumerate(columns[: len(AXES)]):
        steps, header.scales[index], header.offsets[index] = to_steps(axis, values.astype(np.float64))
        points[axis.upper()] = steps
    single_return = dict.fromkeys(["return_number", "number_of_returns"], np.ones(len(points), np.uint8))
    for name, values in (single_return | fields).items():  # 0 is not a valid return
        points[name] = as_standard(standard[name], values) if name in standard else values

    # lazrs would turn a failure of the disk into an error of its own, and its parallel coder hangs in forks.
    stream = io.BytesIO()
    with laspy.LasWriter(stream, header, compress, laspy.LazBackend.Lazrs, closefd=False) as writer:
        writer.write_points(points)
        for record in writer.header.vlrs.get("ExtraBytesVlr"):
            for field in record.extra_bytes_structs:  # laspy's range is that of the first point alone
                field.options &= ~(field.MIN_BIT_MASK | field.MAX_BIT_MASK)
    file.write(stream.getbuffer())


def point_format_for(fields: dict[str, np.ndarray]) -> int:
    if "nir" in fields:
        return 8
    return 7 if fields.keys() & {"red", "green", "blue"} else 6


def to_steps(axis: str, values: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Integers, scale and offset. The scale is the coarsest that loses nothing, or the finest that fits."""
    if not np.isfinite(values).all():
        raise ValueError(f"xyz is not finite in {axis}, which LAS cannot hold; leave those points out")
    offset = float(np.round(values.min() / 2 + values.max() / 2))
    reach = np.abs(values - offset).max()
    scales = [scale for scale in SCALES if reach / scale <= LARGEST_STEP_COUNT]
    if not scales:
        raise ValueError(f"xyz spans {2 * reach:.3g} in {axis}, more than LAS holds in steps of {SCALES[0]}")
    noise = 2 * np.spacing(np.abs(values).max())
    for scale in scales:
        steps = np.round((values - offset) / scale)
        if np.abs(steps * scale + offset - values).max() <= noise:
            break
    return steps.astype(np.int32), scale, offset


def extra_dtype(name: str, values: np.ndarray, reserved: set[str]) -> np.dtype:
    if len(name.encode()) > LONGEST_NAME:
        raise ValueError(f"field {name!r}: a name in LAS is at most {LONGEST_NAME} bytes long")
    if name in reserved:
        raise ValueError(f"field {name!r}: laspy keeps this name for itself; choose another")
    if values.shape[1:] not in ((), (2,), (3,)):
        raise ValueError(f"field {name!r} is {list(values.shape)}, but LAS holds only [N], [N,2] and [N,3]")
    return np.dtype((np.uint8 if values.dtype.kind == "b" else values.dtype, values.shape[1:]))


def as_standard(dimension: Any, values: np.ndarray) -> np.ndarray:
    """A field with a standard name goes where viewers look for it, if its values fit there unchanged."""
    if dimension.name == "gps_time":
        wanted = "float64 number"
        stored = values.astype(np.float64)
        fits = values.dtype.kind == "f" or (stored.astype(values.dtype) == values).all()
    else:
        wanted = f"whole number from {dimension.min} to {dimension.max}"
        stored = values.astype(np.int64)
        fits = ((stored == values) & (stored >= dimension.min) & (stored <= dimension.max)).all()
    if values.ndim != 1 or not fits:
        raise ValueError(
            f"field {dimension.name!r} is a standard one in LAS, which holds one {wanted} a point; "
            "convert it, or give it another name"
        )
    return stored
