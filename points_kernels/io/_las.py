"""Reading LAS and LAZ files in batches, so that little more than the result is ever in memory."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from ._las_fields import extra_fields, point_dtype, standard_names
from ._las_header import COMPRESSED, LasHeader, read_header, unpack
from ._laz import BATCH_BYTES, read_compressed
from ._names import AXES, choose_fields
from ._scan import Fields, Scan, check_count, check_fits_torch, torch_holds


def read_las(path: Path, wanted: Sequence[str] | None, threads: int = 1) -> Scan:
    import laspy

    with path.open("rb") as file:
        header = read_header(file)
        entries = unpack(header.block)
        # Some writers of LAS 1.4 fill in only the older count.
        count = int(entries["counts"][0] or entries["legacy_counts"][0])
        if count == 0:
            raise ValueError("the header declares no points")
        point_format = laspy.PointFormat(header.point_format)
        extras = extra_fields(header, point_format)
        names = choose_fields([*standard_names(point_format), *extras], wanted)
        batches: Iterator[bytes | bytearray]
        if entries["point_format"] & COMPRESSED:
            batches = read_compressed(file, header, count, names, extras, threads)
        else:
            batches = read_uncompressed(file, header, count)

        xyz, dtype, start = empty((count, len(AXES)), "float64"), point_dtype(point_format, extras), 0
        fields: Fields = {}
        for batch in batches:
            points = np.frombuffer(batch, dtype)
            standard = laspy.PackedPointRecord(points["x"], point_format)
            rows, start = slice(start, start + len(points)), start + len(points)
            for axis, name in enumerate("XYZ"):
                xyz[rows, axis] = standard[name] * entries["scale"][axis] + entries["offset"][axis]
            for name in names:
                values = extras[name].decode(points[name]) if name in extras else np.asarray(standard[name])
                check_fits_torch(name, values)
                if name not in fields:
                    fields[name] = empty((count, *values.shape[1:]), torch_holds(values.dtype))
                fields[name][rows] = values
    check_count(count, start)  # the file may have been cut meanwhile
    return Scan(torch.from_numpy(xyz), {name: torch.from_numpy(fields[name]) for name in names}, header)


def empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """In torch's memory. NumPy asks for huge pages, which a virtual machine can take far longer to supply."""
    try:
        return torch.empty(shape, dtype=getattr(torch, dtype)).numpy()
    except RuntimeError as error:
        raise MemoryError from error


def read_uncompressed(file: BinaryIO, header: LasHeader, count: int) -> Iterator[bytes]:
    entries = unpack(header.block)
    start, size = int(entries["points_start"]), int(entries["point_size"])
    end = os.fstat(file.fileno()).st_size
    if header.evlrs:
        end = int(entries["evlr_start"] or entries["waveform_start"])
    check_count(count, (end - start) // size)
    file.seek(start)
    step = BATCH_BYTES // size
    return (file.read(min(step, count - done) * size) for done in range(0, count, step))
