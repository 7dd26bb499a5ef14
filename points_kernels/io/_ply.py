"""PLY vertices, through plyfile."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from ._rows import parse_declared_rows
from ._scan import Columns, check_count, numeric_columns

ELEMENT = re.compile(rb"(element\s+(\S+)\s+)(\d+)")
COMMENT = re.compile(rb"(?<=[\r\n])(comment|obj_info)[^\r\n]*[\r\n]+")
TRIANGLES = {"face": {"vertex_indices": 3, "vertex_index": 3}}


def read_ply(path: Path) -> Columns:
    import plyfile

    content = path.read_bytes()
    match = re.match(rb"ply(\r\n|\r|\n).*?[\r\n]end_header\1", content, re.DOTALL)
    if match is None:
        raise ValueError("truncated, or not a PLY file: expected a header from 'ply' to 'end_header'")
    header, body = COMMENT.sub(b"", match[0]), content[match.end() :]
    counts = {name.decode(): int(count) for _, name, count in ELEMENT.findall(header)}
    if "vertex" not in counts:
        raise ValueError("the file holds no points: it has no 'vertex' element")
    # plyfile allocates whatever a header declares, so first let it read one that declares nothing.
    layout = plyfile.PlyData.read(io.BytesIO(ELEMENT.sub(rb"\g<1>0", header)))
    dtype = layout["vertex"].dtype()

    if layout.text:
        lines = [line for line in body.decode("latin-1").splitlines() if line.strip()]
        check_count(counts["vertex"], len(lines))
        if len(lines) != sum(counts.values()):
            raise ValueError(f"truncated or miscounted: {len(lines):,} rows, not {sum(counts.values()):,}")
        if not dtype.hasobject:  # plyfile reads text one value at a time; only lists need that
            start = sum(list(counts.values())[: list(counts).index("vertex")])
            first_line = len(match[0].splitlines()) + start + 1
            return parse_declared_rows(lines[start : start + counts["vertex"]], dtype, first_line)
    else:
        check_count(counts["vertex"], len(body) // shortest_row(layout["vertex"]))
        if sum(counts[element.name] * shortest_row(element) for element in layout) > len(body):
            raise ValueError("truncated: the header declares more elements than the file holds")

    # plyfile is fast only on a file that it can map, and refuses comments that are not ASCII.
    source = str(path) if match[0].isascii() else io.BytesIO(header + body)
    try:
        ply = plyfile.PlyData.read(source, known_list_len=TRIANGLES if isinstance(source, str) else {})
    except plyfile.PlyElementParseError:  # perhaps only that some faces are not triangles
        ply = plyfile.PlyData.read(io.BytesIO(header + body))
    return numeric_columns(ply["vertex"].data)


def shortest_row(element: Any) -> int:
    """Bytes in a binary row whose lists are all empty."""
    return sum(
        np.dtype(getattr(field, "len_dtype", field.val_dtype)).itemsize for field in element.properties
    )
