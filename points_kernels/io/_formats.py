"""Chooses a format by extension, and names the package that one lacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".pts", ".asc", ".xyz", ".xyzi", ".xyzn", ".xyzrgb")
PACKAGES = {"plyfile": "plyfile", "pypcd4": "pypcd4", "laspy": '"laspy[lazrs]"', "lazrs": '"laspy[lazrs]"'}

T = TypeVar("T")


def by_extension(path: Path, table: Mapping[str, T]) -> T | None:
    return next((entry for suffix, entry in table.items() if path.name.lower().endswith(suffix)), None)


def missing_package(path: Path, error: ImportError) -> ImportError:
    module = (error.name or "").partition(".")[0]
    if module == "charset_normalizer":  # a plain dependency, which an install with --no-deps lacks
        return ImportError(f"{path}: reading text needs a package: pip install charset-normalizer")
    package = PACKAGES.get(module, " ".join(dict.fromkeys(PACKAGES.values())))
    return ImportError(f"{path}: this format needs the `io` extra: pip install {package}")
