"""Reading PLY vertices. numpy takes rows of one size, and plyfile those whose lists vary in length."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ._ply_header import Element, Header, Property, parse_header
from ._rows import parse_declared_rows
from ._scan import Columns, PlyHeader, PlyMesh, Scan, check_count, checksum, stored_types, to_scan


def read_ply(path: Path, wanted: Sequence[str] | None) -> Scan:
    content = path.read_bytes()
    header = parse_header(content)
    vertex = next((element for element in header.elements if element.name == "vertex"), None)
    if vertex is None:
        raise ValueError("the file holds no points: it has no 'vertex' element")
    if vertex.rows == 0:
        raise ValueError("the file holds no points")
    read_elements = read_ascii if header.encoding == "ascii" else read_packed
    columns, other_rows = read_elements(memoryview(content)[header.size :], header, vertex)
    scan, mesh = to_scan(columns, wanted), None
    if other_rows:
        lines = [
            f"{line}\n" for element in header.elements if element is not vertex for line in element.lines
        ]
        mesh = PlyMesh(header.encoding, "".join(lines), other_rows, checksum(scan.xyz.numpy()))
    comments, obj_info = map(tuple, header.remarks.values())
    return scan._replace(header=PlyHeader(stored_types(columns), comments, obj_info, mesh))


def read_packed(body: memoryview, header: Header, vertex: Element) -> tuple[Columns, bytes]:
    """The vertices' columns, and the rows of the other elements."""
    columns, other_rows = [], []
    for element in header.elements:
        arrays, size = read_binary(body, element, header.encoding)
        if element is vertex:
            columns = [(field.name, values) for field, values in zip(scalars(vertex), arrays, strict=True)]
        else:
            other_rows.append(body[:size])
        body = body[size:]
    return columns, b"".join(other_rows)


def scalars(element: Element) -> list[Property]:
    return [field for field in element.properties if field.length_dtype is None]


def read_ascii(body: memoryview, header: Header, vertex: Element) -> tuple[Columns, bytes]:
    lines = [line for line in str(body, "latin-1").splitlines() if line.strip()]
    check_count(vertex.rows, len(lines))
    counts = [element.rows if element.properties else 0 for element in header.elements]
    if len(lines) < sum(counts):
        raise ValueError(f"truncated or miscounted: {len(lines):,} rows, not {sum(counts):,}")
    if len(lines) > sum(counts):
        raise ValueError(f"the header declares {sum(counts):,} rows, but {len(lines):,} lines follow it")
    start = sum(counts[: header.elements.index(vertex)])
    other_rows = "".join(f"{line}\n" for line in lines[:start] + lines[start + vertex.rows :])
    lines, first_line = lines[start : start + vertex.rows], header.line_count + start + 1
    fields = scalars(vertex)
    if len(fields) < len(vertex.properties):
        lines = [without_lists(line, vertex, number) for number, line in enumerate(lines, first_line)]
    names, dtypes = [field.name for field in fields], [field.dtype for field in fields]
    return parse_declared_rows(lines, names, dtypes, first_line), other_rows.encode("latin-1")


def without_lists(line: str, element: Element, number: int) -> str:
    cells, kept, position = line.split(), [], 0
    for field in element.properties:
        cell = cells[position] if position < len(cells) else ""
        position += 1
        if field.length_dtype is None:
            kept.append(cell)
        elif cell.isdecimal():
            position += int(cell)
        else:
            raise ValueError(f"line {number} gives no length for the list {field.name!r}: {line[:80]!r}")
    if position != len(cells):
        raise ValueError(f"line {number} has {len(cells)} values, not {position}: {line[:80]!r}")
    return " ".join(kept)


def read_binary(body: memoryview, element: Element, encoding: str) -> tuple[list[np.ndarray], int]:
    """The columns that are not lists, and the element's size in bytes."""
    if element.rows == 0 or not element.properties:
        return [], 0
    shortest_row = sum(leading_dtype(field).itemsize for field in element.properties)
    if element.rows * shortest_row > len(body):
        raise cut_short(element)

    record = first_row_dtype(body, element)
    if element.rows * record.itemsize <= len(body):
        rows = np.frombuffer(body, record, element.rows)
        columns = [(field, rows[f"f{index}"]) for index, field in enumerate(element.properties)]
        if all((values == values[0]).all() for field, values in columns if field.length_dtype is not None):
            return [values for field, values in columns if field.length_dtype is None], rows.nbytes
    return read_uneven_rows(body, element, encoding)


def leading_dtype(field: Property) -> np.dtype:
    return field.dtype if field.length_dtype is None else field.length_dtype


def first_row_dtype(body: memoryview, element: Element) -> np.dtype:
    """The first row's layout, in which a list shows only its length."""
    dtypes = [leading_dtype(field) for field in element.properties]
    offsets, size = [], 0
    for field, dtype in zip(element.properties, dtypes, strict=True):
        offsets.append(size)
        size += dtype.itemsize
        if field.length_dtype is not None and size <= len(body):
            length = np.frombuffer(body, dtype, 1, offsets[-1])[0]
            if not 0 <= length <= len(body):
                raise cut_short(element)
            size += int(length) * field.dtype.itemsize
    if size > len(body):
        raise cut_short(element)
    names = [f"f{index}" for index in range(len(dtypes))]
    return np.dtype({"names": names, "formats": dtypes, "offsets": offsets, "itemsize": size})


def read_uneven_rows(body: memoryview, element: Element, encoding: str) -> tuple[list[np.ndarray], int]:
    import plyfile

    # plyfile gets names that cannot clash, and reads a 64-bit integer as the bits of a double.
    lines = ["ply", f"format {encoding} 1.0", f"element rows {element.rows}"]
    for index, field in enumerate(element.properties):
        kind = "f8" if field.dtype.itemsize == 8 else field.dtype.str[1:]
        length = "" if field.length_dtype is None else f"list {field.length_dtype.str[1:]}"
        lines.append(f"property {length} {kind} f{index}")
    header = "\n".join([*lines, "end_header\n"]).encode()
    stream = io.BytesIO(header + body)
    try:
        rows = plyfile.PlyData.read(stream, mmap=False)["rows"]
    except plyfile.PlyElementParseError as error:
        raise cut_short(element) from error
    fields = enumerate(element.properties)
    arrays = [rows[f"f{index}"].view(field.dtype) for index, field in fields if field.length_dtype is None]
    return arrays, stream.tell() - len(header)


def cut_short(element: Element) -> ValueError:
    rows = f"{element.rows:,} rows of {element.name[:40]!r}"
    return ValueError(f"truncated: the header declares {rows}, more than the file holds")
