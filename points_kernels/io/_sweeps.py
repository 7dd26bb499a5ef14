"""Bare float32 sweeps, which do not say how many values make a point."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ._names import AXES, LEFT_OUT, ask_for_columns, find_axes
from ._scan import Columns
from ._sweep_width import rival_widths

FARTHEST_RETURN = 1e9  # other data read as float32 soon passes this; no sensor does
VALUE_SIZE = 4


def read_kitti(path: Path) -> Columns:
    return read_dataset(path, "KITTI", [*AXES, "intensity"])


def read_nuscenes(path: Path) -> Columns:
    return read_dataset(path, "nuScenes", [*AXES, "intensity", "ring"])


def read_dataset(path: Path, dataset: str, names: list[str]) -> Columns:
    try:
        points = read_rows(path, names)
    except ValueError as error:
        raise ask_for_columns(f"not a {dataset} sweep: {error}", "for another layout") from error
    if widths := rival_widths(points):
        rename = "if it is a nuScenes sweep, rename it to end in .pcd.bin; otherwise" if 5 in widths else ""
        raise ask_for_columns(
            f"ambiguous: the values fit {' or '.join(map(str, widths))} columns at least as well as "
            f"{dataset}'s {len(names)}",
            rename,
        )
    return list(zip(names, points.T, strict=True))


def read_named_sweep(path: Path, names: Sequence[str]) -> Columns:
    columns = zip(names, read_rows(path, names).T, strict=True)
    return [(name, values) for name, values in columns if name != LEFT_OUT]


def read_rows(path: Path, names: Sequence[str]) -> np.ndarray:
    size, point_size = path.stat().st_size, VALUE_SIZE * len(names)
    if size % point_size:
        raise ValueError(f"its {size:,} bytes do not divide into points of {len(names)} float32 columns")
    points = np.fromfile(path, "<f4").reshape(-1, len(names))
    xyz = points[:, find_axes(names)]
    if (np.isfinite(xyz) & (np.abs(xyz) > FARTHEST_RETURN)).any():
        raise ValueError(f"read as {len(names)} float32 columns, its coordinates pass {FARTHEST_RETURN:g}")
    return points
