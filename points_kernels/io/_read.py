"""Chooses a reader by extension, and gives every failure one line."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

from ._arrays import read_kitti, read_npy, read_nuscenes
from ._las import read_las
from ._pcd import read_pcd
from ._ply import read_ply
from ._scan import Columns, Scan, to_scan
from ._text import read_text

READERS: dict[str, Callable[[Path], Columns]] = {
    ".pcd.bin": read_nuscenes,  # before ".bin", which it also ends with
    ".bin": read_kitti,
    ".npy": read_npy,
    ".ply": read_ply,
    ".pcd": read_pcd,
    ".las": read_las,
    ".laz": read_las,
    **dict.fromkeys([".txt", ".csv", ".tsv", ".pts", ".asc", ".xyz", ".xyzi", ".xyzn", ".xyzrgb"], read_text),
}
PACKAGES = {"plyfile": "plyfile", "pypcd4": "pypcd4", "laspy": '"laspy[lazrs]"', "lazrs": '"laspy[lazrs]"'}


def read_points(path: str | os.PathLike[str]) -> Scan:
    """Read a KITTI, nuScenes, NumPy, PLY, PCD, LAS, LAZ or delimited text file, chosen by its extension.

    Every point is kept, in the file's order, including those that are not finite.

    Raises:
        ValueError: the file is empty, truncated, damaged, ambiguous or of an unknown format.
        OSError: the file cannot be opened.
        ImportError: the format needs a package from the ``io`` extra.
    """
    path = Path(path)
    with path.open("rb") as file:
        is_empty = not file.read(1)
    reader = next((read for suffix, read in READERS.items() if path.name.lower().endswith(suffix)), None)
    if reader is None:
        raise ValueError(f"{path}: unknown extension; point files end in one of {' '.join(READERS)}")
    if is_empty:
        raise ValueError(f"{path}: the file is empty")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return to_scan(reader(path))
    except OSError:
        raise
    except ImportError as error:
        package = PACKAGES.get(error.name or "", " ".join(dict.fromkeys(PACKAGES.values())))
        raise ImportError(f"{path}: this format needs the `io` extra: pip install {package}") from error
    except Exception as error:  # each parser fails on a damaged file in types of its own
        cause = str(error) if type(error) is ValueError else f"damaged or truncated ({error})"
        raise ValueError(f"{path}: {' '.join(cause.split())}") from error
