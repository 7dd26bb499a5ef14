"""The names and ranges under which each format's own programs look for colours and normals."""

from collections.abc import Collection, Sequence

import numpy as np

from ._names import AXES, number_repeats
from ._scan import Columns, Fields, fits, torch_holds

COLOURS = ("red", "green", "blue")
NORMALS = ("nx", "ny", "nz")
PCL_NORMALS = ("normal_x", "normal_y", "normal_z")
COLOUR_SPELLINGS = [COLOURS, ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue")]
NORMAL_SPELLINGS = [NORMALS, PCL_NORMALS, ("normalx", "normaly", "normalz")]
PCL_DTYPES = dict.fromkeys(["intensity", "curvature", *PCL_NORMALS], "float32") | {"label": "uint32"}
PRINTED_ROUNDING = 1e-6  # of white, by which 1 / 255 differs in float32 or with six decimals
# What follows x, y and z, in the text formats whose extension says so.
TEXT_FIELDS = {".pts": ("intensity", *COLOURS), ".xyzi": ("intensity",), ".xyzn": NORMALS, ".xyzrgb": COLOURS}


def respelt(fields: Fields, names: Sequence[str], settled: Collection[str] = ()) -> Fields:
    """`fields`, with its colours or its normals under the three `names`. `settled` ones keep theirs."""
    lowered = {name.lower(): name for name in fields if name not in settled}
    for spelling in COLOUR_SPELLINGS if names == COLOURS else NORMAL_SPELLINGS:
        new_names = {lowered[old]: new for old, new in zip(spelling, names, strict=True) if old in lowered}
        if len(new_names) == len(names) and (fields.keys() - new_names.keys()).isdisjoint(names):
            return {new_names.get(name, name): values for name, values in fields.items()}
    return fields


def with_colours(fields: Fields, white: int, settled: Collection[str] = ()) -> Fields:
    """`fields`, with colours from 0 to `white`, which is 1, 255 or 65535."""
    renamed = respelt(fields, COLOURS, settled)
    channels = [renamed[name] for name in COLOURS if name in renamed and name not in settled]
    if len(channels) < len(COLOURS) or (source := white_of(channels)) is None:
        return fields
    converted = {name: rescaled(renamed[name], source, white) for name in COLOURS}
    factors = (257, 256) if (source, white) == (65535, 255) else (source / white,)
    for factor in factors:
        errors = (np.abs(converted[name] * float(factor) - renamed[name]).max() for name in COLOURS)
        if max(errors) <= PRINTED_ROUNDING * source:
            return renamed | converted
    return with_rounded(renamed, converted)


def with_rounded(fields: Fields, rounded: Fields) -> Fields:
    """`fields`, with the `rounded` ones for viewers. Their exact values go last, under names of their own."""
    names = number_repeats([*fields, *(f"exact_{name}" for name in rounded)])[len(fields) :]
    return fields | rounded | {exact: fields[name] for exact, name in zip(names, rounded, strict=True)}


def white_of(channels: list[np.ndarray]) -> int | None:
    """The top of the range that the channels are in, or None if they are no colours."""
    if not all(values.ndim == 1 and values.min() >= 0 for values in channels):
        return None
    brightest = max(values.max() for values in channels)
    if brightest <= 1 and any(values.dtype.kind == "f" for values in channels):
        return 1
    if not all(fits(values, np.uint16) for values in channels):
        return None
    return 255 if brightest <= 255 else 65535


def rescaled(values: np.ndarray, source: int, white: int) -> np.ndarray:
    if source == white == 1:
        return values
    if (source, white) == (65535, 255):  # undoes a factor of 256 and one of 257, which are both in use
        return (values.astype(np.uint16) >> 8).astype(np.uint8)
    scaled = values.astype(np.float32) * white / source
    return scaled if white == 1 else np.rint(scaled).astype(np.min_scalar_type(white))


def as_stored(fields: Fields, types: dict[str, str]) -> tuple[Fields, set[str]]:
    """Gives fields the names and dtypes of a header's `types` where they fit. Also returns those names."""
    stored_names = {name.lower(): name for name in types} | {name: name for name in types}
    restored, settled = {}, set()
    for name, values in fields.items():
        stored = stored_names.get(name)
        if stored and (stored == name or stored not in fields) and suits(name, values, types[stored]):
            name, values = stored, values.astype(types[stored], copy=False)
            settled.add(name)
        restored[name] = values
    return restored, settled


def suits(name: str, values: np.ndarray, dtype: str) -> bool:
    """A colour's dtype tells its range: pure red as a float fits in a byte, but would be black there."""
    is_colour = any(name.lower() in spelling for spelling in COLOUR_SPELLINGS)
    is_as_read = values.dtype.name in (dtype, torch_holds(np.dtype(dtype)))
    return fits(values, dtype) and (is_as_read or not is_colour)


def in_pcl_dtypes(fields: Fields, settled: Collection[str]) -> Fields:
    """PCL fills a member of its point types only from a field of the same dtype."""
    names = [name for name in PCL_DTYPES if name in fields and name not in settled]
    fields = fields | {
        name: fields[name].astype(PCL_DTYPES[name]) for name in names if fits(fields[name], PCL_DTYPES[name])
    }
    normals = [name for name in names if name in PCL_NORMALS]
    if all(fields[name].dtype == np.float32 for name in normals):
        return fields
    return with_rounded(fields, {name: fields[name].astype(np.float32) for name in normals})


def in_text_order(fields: Fields, suffix: str) -> Fields:
    """Programs read these formats by the place of a column, so the fields that they expect come first."""
    expected = TEXT_FIELDS.get(suffix, ())
    if expected == NORMALS:
        fields = respelt(fields, NORMALS)
    elif "red" in expected:
        fields = with_colours(fields, 255 if suffix == ".pts" else 1)
    return {name: fields[name] for name in expected if name in fields} | fields


def named_by_suffix(columns: Columns, suffix: str) -> Columns:
    """Names the columns of a text file without a header, if they are those that its extension calls for."""
    expected, unnamed = TEXT_FIELDS.get(suffix, ()), columns[len(AXES) :]
    if suffix == ".pts":  # it may lack either its colours or its intensity
        expected = {1: expected[:1], len(COLOURS): COLOURS}.get(len(unnamed), expected)
    if [name for name, _ in unnamed] != [f"column_{len(AXES) + index}" for index in range(len(expected))]:
        return columns
    fields = dict(zip(expected, (values for _, values in unnamed), strict=True))
    if "red" in fields and white_of([fields[name] for name in COLOURS]) is None:
        return columns
    return [*columns[: len(AXES)], *fields.items()]
