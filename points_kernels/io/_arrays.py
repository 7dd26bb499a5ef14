"""Plain arrays: KITTI and nuScenes sweeps, and NumPy files."""

from pathlib import Path

import numpy as np

from ._scan import AXES, Columns, numeric_columns

FARTHEST_RETURN = 1e9  # other data read as float32 soon passes this; no sensor does
WIDEST_POINT = 16  # more columns than this, and than rows, suggests [C,N]


def read_kitti(path: Path) -> Columns:
    values = np.fromfile(path, "<f4")
    if has_ring_column(values):
        raise ValueError("looks like a nuScenes sweep of 5 values a point; rename it to end in .pcd.bin")
    return sweep_columns(path, values, "KITTI", [*AXES, "intensity"])


def read_nuscenes(path: Path) -> Columns:
    return sweep_columns(path, np.fromfile(path, "<f4"), "nuScenes", [*AXES, "intensity", "ring"])


def has_ring_column(values: np.ndarray) -> bool:
    """Whether every fifth value is whole, unlike the rest, too often to be chance."""
    is_whole = values == np.round(values)
    return len(values) >= 100 and len(values) % 5 == 0 and bool(is_whole[4::5].all() and not is_whole.all())


def sweep_columns(path: Path, values: np.ndarray, dataset: str, names: list[str]) -> Columns:
    size, point_size = path.stat().st_size, values.itemsize * len(names)
    if size % point_size:
        raise ValueError(f"truncated, or not a {dataset} sweep: {size:,} bytes, with {point_size} to a point")
    points = values.reshape(-1, len(names))
    if (np.abs(np.nan_to_num(points[:, :3], posinf=0, neginf=0)) > FARTHEST_RETURN).any():
        raise ValueError(f"not a {dataset} sweep: read as float32, its coordinates pass {FARTHEST_RETURN:g}")
    return list(zip(names, points.T, strict=True))


def read_npy(path: Path) -> Columns:
    try:  # mapping checks the declared shape against the file's size, and never unpickles
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"truncated, or not a NumPy array of numbers ({error})") from error
    if array.dtype.names and array.ndim == 1:
        return numeric_columns(array)
    if array.ndim != 2 or array.shape[1] < 3 or array.dtype.kind not in "iuf":
        raise ValueError(f"expected points as [N,3] or wider, found {array.dtype} {list(array.shape)}")
    if array.shape[1] > max(len(array), WIDEST_POINT):
        raise ValueError(f"shape {list(array.shape)} looks transposed; save one row per point")
    names = [*AXES, *(f"column_{index}" for index in range(3, array.shape[1]))]
    return list(zip(names, array.T, strict=True))
