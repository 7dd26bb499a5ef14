"""Scans, generated or read from files, and how they become a network's input."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import points_kernels as pk
from points_kernels.io import street_scene

UNLABELLED = -1
CHUNK = 2**20  # points that are thinned at a time

Scaling = Sequence[tuple[float, float]]  # the mean and the standard deviation of each column


class Scan(NamedTuple):
    xyz: Tensor
    """`[N, 3]`, z up, in the file's own coordinates."""
    columns: list[Tensor]
    """The `[N]` values that serve as features beside the height, as the file has them."""
    labels: Tensor
    """int64 `[N]`."""


def generated(count: int) -> tuple[list[Scan], list[str]]:
    """Street scenes, and the names of their classes."""
    streets = [street_scene(seed) for seed in range(count)]
    return [Scan(street.xyz, [], street.labels) for street in streets], list(streets[0].classes)


def is_label_file(source: str) -> bool:
    return source.endswith((".label", ".npy"))


def _read_labels(path: str) -> Tensor:
    if path.endswith(".label"):  # SemanticKITTI keeps the instance in the high 16 bits
        return torch.from_numpy(np.fromfile(path, "<u4").astype(np.int64) & 0xFFFF)
    return torch.from_numpy(np.load(path).astype(np.int64)).flatten()


def columns_of(fields: dict[str, Tensor], names: Sequence[str]) -> list[Tensor]:
    """A field that is a vector gives a column for each of its entries."""
    return [column for name in names for column in fields[name].view(len(fields[name]), -1).T]


def finite_rows(xyz: Tensor) -> Tensor:
    x, y, z = np.isfinite(xyz.numpy()).T  # torch would make a copy of the cloud
    return torch.from_numpy(x & y & z)


def _read(path: str, labels_source: str, names: Sequence[str], columns: list[str] | None) -> Scan:
    in_file = is_label_file(labels_source)
    wanted = names if in_file else [*names, labels_source]
    xyz, fields = pk.io.read_points(Path(path), columns=columns, fields=wanted)
    labels = _read_labels(labels_source) if in_file else fields[labels_source]
    if labels.shape != xyz.shape[:1]:
        raise ValueError(f"{path} has {len(xyz)} points, but {labels_source} has {labels.numel()} labels")
    finite = finite_rows(xyz)
    if not finite.any():
        raise ValueError(f"{path} has no finite points")
    rows = slice(None) if finite.all() else finite
    return Scan(xyz[rows], [column[rows] for column in columns_of(fields, names)], labels[rows].long())


def from_files(
    sources: Sequence[Sequence[str]], fields: Sequence[str], ignore: Sequence[int], columns: list[str] | None
) -> tuple[list[Scan], list[str]]:
    """Scans whose labels are renumbered from 0, and their classes, named after the ids that they had."""
    scans = [_read(path, labels, fields, columns) for path, labels in sources]
    ignored = torch.tensor(ignore, dtype=torch.int64)
    ids = torch.cat([scan.labels.unique() for scan in scans]).unique()
    ids = ids[~torch.isin(ids, ignored)]
    for (path, _), scan in zip(sources, scans, strict=True):
        unlabelled = torch.isin(scan.labels, ignored)
        if unlabelled.all():
            raise ValueError(f"{path} has only ignored labels")
        scan.labels.copy_(torch.searchsorted(ids, scan.labels).masked_fill(unlabelled, UNLABELLED))
    return scans, [f"class {id}" for id in ids.tolist()]


def class_ids(names: Sequence[str]) -> list[int]:
    """The number that each class has in a file. A generated street's classes count from 0."""
    return [int(name.split()[1]) if name.startswith("class ") else at for at, name in enumerate(names)]


def scaling_of(scans: Sequence[Scan]) -> Scaling:
    scaling = []
    for parts in zip(*(scan.columns for scan in scans), strict=True):
        values = torch.cat([part[part.isfinite()].double() for part in parts])
        deviation, mean = torch.std_mean(values, correction=0) if len(values) else (0, 0)
        scaling.append((float(mean), float(deviation) or 1.0))
    return scaling


def centre_and_corner(xyz: Tensor) -> tuple[Tensor, Tensor]:
    """The median and the minimum of the finite points, along each axis."""
    missing, per_axis = ~finite_rows(xyz).numpy(), []
    middle = (len(xyz) - np.count_nonzero(missing) - 1) // 2
    values = xyz.new_empty(len(xyz)).numpy()
    for axis in xyz.numpy().T:
        values[:] = axis
        values[missing] = np.inf
        values.partition(middle)
        per_axis.append((values[middle], values[: middle + 1].min()))
    centre, corner = torch.from_numpy(np.array(per_axis)).T
    return centre, corner


def centred(xyz: Tensor, rows: Tensor, centre: Tensor) -> Tensor:
    """Centring comes before narrowing, because float32 is too coarse for map coordinates."""
    return xyz.index_select(0, rows).sub_(centre).float()


def thinned(xyz: Tensor, rows: Tensor, centre: Tensor, spacing: float) -> tuple[Tensor, Tensor]:
    """The first of `rows` in each cell, which evens out a scan's density, and the cell of each of `rows`."""
    if len(rows) <= CHUNK:
        cells = pk.voxelize(centred(xyz, rows, centre), spacing)
        return rows[cells.first], cells.inverse
    # Where points are dense, thinning them in parts first takes far less memory.
    kept, inverses = zip(*(thinned(xyz, part, centre, spacing) for part in rows.split(CHUNK)), strict=True)
    candidates = torch.cat(kept)
    cells = pk.voxelize(centred(xyz, candidates, centre), spacing)
    of_parts = cells.inverse.split([len(part) for part in kept])
    return candidates[cells.first], torch.cat(list(map(torch.take, of_parts, inverses)))


def network_input(
    xyz: Tensor, columns: Sequence[Tensor], rows: Tensor, centre: Tensor, scaling: Scaling
) -> tuple[Tensor, Tensor]:
    """The positions and features of some rows. A value that is missing counts as its column's mean."""
    points = centred(xyz, rows, centre)
    scaled = (
        ((column[rows].double() - mean) / deviation).float().nan_to_num(0, 0, 0)
        for column, (mean, deviation) in zip(columns, scaling, strict=True)
    )
    return points, torch.column_stack([torch.ones(len(rows)), points[:, 2], *scaled])
