"""Writing PLY, PCD and text: the names and types that each can hold."""

import re
from typing import BinaryIO

import numpy as np

from ._conventions import (
    COLOURS,
    NORMALS,
    PCL_NORMALS,
    as_stored,
    in_pcl_dtypes,
    in_text_order,
    respelt,
    with_colours,
)
from ._names import AXES, LEFT_OUT
from ._pcd import COLOUR_SHIFTS, NO_POSE, is_packed_colour
from ._ply_header import BYTE_ORDERS
from ._rows import MAP_SCALE, beyond_float32, fits_float32
from ._scan import Columns, Fields, Header, PcdHeader, PlyHeader, PlyMesh, checksum, to_columns, to_records

PLY_NAME = re.compile(r"[!-~]+")
PCD_NAME = re.compile(r"[\w.-]+", re.ASCII)
TEXT_WORD = r"\w[\w.:/-]*"  # no separator, quote, bracket or comment mark, and no formula's first character
DELIMITERS = {".csv": ",", ".tsv": "\t"}
NO_MESH = PlyMesh("binary_little_endian", "", b"", 0)
TEXT_BATCH_ROWS = 1 << 16
SMALLEST_SHORT = 1e-12  # below this, the reader cannot check nine digits exactly


def write_ply(file: BinaryIO, xyz: np.ndarray, fields: Fields, like: Header | None) -> None:
    import plyfile

    header = like if isinstance(like, PlyHeader) else PlyHeader({}, (), ())
    fields, settled = as_stored(fields, header.types)
    columns = to_columns(xyz, with_colours(respelt(fields, NORMALS, settled), 255, settled))
    for name, values in columns:
        if not PLY_NAME.fullmatch(name):
            raise ValueError(f"field {name!r}: a name in PLY is ASCII without spaces")
        check_single(name, values, "PLY")
    columns = [(name, as_ply_type(name, values)) for name, values in columns]
    # A face names its corners by their rows.
    mesh = header.mesh if header.mesh and header.mesh.points_checksum == checksum(xyz) else NO_MESH
    vertices, order = to_records(columns), BYTE_ORDERS[mesh.encoding]
    ply = plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")], mesh.encoding == "ascii", order)
    ply.comments, ply.obj_info = list(map(escaped, header.comments)), list(map(escaped, header.obj_info))
    file.write(f"{ply.header.removesuffix('end_header')}{escaped(mesh.declarations)}end_header\n".encode())
    if ply.text:
        write_rows(file, xyz, columns, " ")
    else:
        file.write(vertices.astype(vertices.dtype.newbyteorder(order), copy=False).data)
    file.write(mesh.rows)


def escaped(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()


def check_single(name: str, values: np.ndarray, format_name: str) -> None:
    if values.ndim != 1:
        raise ValueError(
            f"field {name!r} is {list(values.shape)}, but {format_name} holds one value a point in a field; "
            "give each column as an [N] field"
        )


def without_bool(values: np.ndarray) -> np.ndarray:
    return values.astype(np.uint8) if values.dtype.kind == "b" else values


def as_ply_type(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.name not in ("int64", "uint64"):
        return without_bool(values)
    for dtype in ("int32", "uint32"):
        if np.iinfo(dtype).min <= int(values.min()) and int(values.max()) <= np.iinfo(dtype).max:
            return values.astype(dtype)
    raise ValueError(f"field {name!r} needs more than the 32 bits of PLY's integers; use PCD, LAS or .npy")


def write_pcd(file: BinaryIO, xyz: np.ndarray, fields: Fields, like: Header | None) -> None:
    import pypcd4

    header = like if isinstance(like, PcdHeader) else PcdHeader({}, len(xyz), 1, NO_POSE)
    fields, settled = as_stored(fields, header.types)
    fields = with_colours(respelt(fields, PCL_NORMALS, settled), 255, settled)
    columns = to_columns(xyz, in_pcl_dtypes(fields, settled))
    for name, values in columns:
        if not PCD_NAME.fullmatch(name) or name == LEFT_OUT:
            raise ValueError(f"field {name!r}: a name in PCD is ASCII letters, digits and _ . -, and not '_'")
        if is_packed_colour(name, values):
            raise ValueError(f"field {name!r} would be read as a packed colour; give uint8 red, green, blue")
    columns = pack_colour([(name, without_bool(values)) for name, values in columns])
    records = to_records(columns)
    metadata = pypcd4.MetaData.parse_header(
        [
            f"FIELDS {' '.join(name for name, _ in columns)}",
            f"SIZE {' '.join(str(values.itemsize) for _, values in columns)}",
            f"TYPE {' '.join(values.dtype.kind.upper() for _, values in columns)}",
            f"COUNT {' '.join(str(values[0].size) for _, values in columns)}",
            f"WIDTH {len(records)}",
            f"POINTS {len(records)}",
        ]
    )
    metadata = metadata.model_copy(update={"viewpoint": header.viewpoint})
    if header.width * header.height == len(records):
        metadata.width, metadata.height = header.width, header.height
    # Compressed, a vector field would be in pypcd4's order and not in PCL's.
    pypcd4.PointCloud(metadata, records).save(file, pypcd4.Encoding.BINARY)


def pack_colour(columns: Columns) -> Columns:
    """Viewers of PCD show colour only from a packed field, which takes the place of ``red``."""
    single_bytes = {name: values for name, values in columns if values.dtype == np.uint8 and values.ndim == 1}
    channels = [channel for channel in COLOUR_SHIFTS if channel in single_bytes]
    if channels[:3] != ["red", "green", "blue"] or any(
        name.lower() in ("rgb", "rgba") for name, _ in columns
    ):
        return columns
    shifted = [single_bytes[channel].astype(np.uint32) << COLOUR_SHIFTS[channel] for channel in channels]
    packed = ("rgba"[: len(channels)], np.bitwise_or.reduce(shifted))
    return [
        packed if name == "red" else (name, values) for name, values in columns if name not in channels[1:]
    ]


def write_text(file: BinaryIO, xyz: np.ndarray, fields: Fields, like: Header | None, suffix: str) -> None:
    delimiter, ordered = DELIMITERS.get(suffix, " "), in_text_order(fields, suffix)
    columns = to_columns(xyz, as_pts(ordered, len(ordered) > len(fields)) if suffix == ".pts" else ordered)
    name_form = TEXT_WORD if delimiter == " " else rf"{TEXT_WORD}( {TEXT_WORD})*"
    for name, values in columns:
        if not re.fullmatch(name_form, name):
            raise ValueError(
                f"field {name!r}: a name in text starts with a letter, digit or _, and holds only those "
                "and . : / - (and single spaces in .csv and .tsv)"
            )
        check_single(name, values, "text")

    if suffix == ".pts":
        file.write(b"%d\n" % len(xyz))
    elif fields or suffix in DELIMITERS:  # many readers of bare points expect no header
        file.write(f"{delimiter.join(name for name, _ in columns)}\n".encode())
    write_rows(file, xyz, columns, delimiter)


def write_rows(file: BinaryIO, xyz: np.ndarray, columns: Columns, delimiter: str) -> None:
    # The reader chooses one dtype for x, y and z, so they share a style.
    styles = [text_style(xyz.ravel())] * len(AXES)
    row_style = delimiter.join(styles + [text_style(values) for _, values in columns[len(AXES) :]]) + "\n"
    for start in range(0, len(xyz), TEXT_BATCH_ROWS):
        batch = [values[start : start + TEXT_BATCH_ROWS].tolist() for _, values in columns]
        file.write("".join(row_style % row for row in zip(*batch, strict=True)).encode())


def as_pts(fields: Fields, was_rounded: bool) -> Fields:
    """PTS has no header, and so no place for other fields."""
    has_colour = all(name in fields and fields[name].dtype == np.uint8 for name in COLOURS)
    if was_rounded:
        raise ValueError(
            ".pts holds 8 bits of a colour, but red, green and blue have more; "
            "scale them to 0-255 and round them to uint8, or use .ply, .txt or .csv"
        )
    for name in fields:
        if name != "intensity" and not (has_colour and name in COLOURS):
            raise ValueError(
                f"field {name!r}: .pts holds only intensity, and a colour as red, green and blue; "
                "leave it out, or use .txt or .csv"
            )
    return {"intensity": np.zeros_like(fields["red"])} | fields if has_colour else fields


def text_style(values: np.ndarray) -> str:
    """A short format in which `read_points`, which goes by the digits, finds the same values."""
    if values.dtype.kind != "f":
        return "%d"
    if values.dtype == np.float32:
        sizes = np.abs(values[np.isfinite(values) & (values != 0)])
        # "#" keeps the decimal point, so that whole numbers are read back as floats.
        return "%#.9g" if ((sizes > SMALLEST_SHORT) & (sizes < MAP_SCALE)).all() else "%r"
    return "%.16e" if beyond_float32(values).any() and fits_float32(values) else "%r"
