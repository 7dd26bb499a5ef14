"""Labelled scans for `segmentation.py`: generated or read from files, then cut into training samples."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import points_kernels as pk
from points_kernels.io import street_scene

UNLABELLED = -1


class Scan(NamedTuple):
    xyz: Tensor
    """float32 `[N, 3]`, z up, relative to the scan's median point."""
    features: Tensor
    """float32 `[N, C]`."""
    labels: Tensor
    """int64 `[N]`."""
    positions: Tensor
    """float64 `[N, 3]`, in the file's own coordinates."""

    def rows(self, rows: Tensor) -> "Scan":
        return Scan(*(column[rows] for column in self))


def _scan(xyz: Tensor, fields: Sequence[Tensor], labels: Tensor) -> Scan:
    # Centring comes first, because float32 is too coarse for map coordinates.
    finite = xyz.isfinite().all(1)
    positions = xyz.double()
    xyz = (xyz - xyz[finite].median(0).values).float()
    features = torch.column_stack([torch.ones(len(xyz)), xyz[:, 2], *(field.float() for field in fields)])
    return Scan(xyz, features, labels.long(), positions).rows(finite)


def generated(count: int) -> tuple[list[Scan], dict[int, str]]:
    """Street scenes, and the names of their classes by id."""
    streets = [street_scene(seed) for seed in range(count)]
    scans = [_scan(street.xyz, [], street.labels) for street in streets]
    return scans, dict(enumerate(streets[0].classes))


def _read_labels(source: str, fields: dict[str, Tensor]) -> Tensor:
    if source in fields:
        return fields[source]
    if source.endswith(".label"):  # SemanticKITTI keeps the instance in the high 16 bits
        return torch.from_numpy(np.fromfile(source, "<u4").astype(np.int64) & 0xFFFF)
    if source.endswith(".npy"):
        return torch.from_numpy(np.load(source).astype(np.int64)).flatten()
    raise ValueError(f"labels must be a .npy file, a .label file or one of {list(fields)}, got {source!r}")


def _read(path: str, labels_source: str, field_names: Sequence[str], columns: list[str] | None) -> Scan:
    xyz, fields = pk.io.read_points(Path(path), columns=columns)
    labels = _read_labels(labels_source, fields)
    if labels.shape != xyz.shape[:1]:
        raise ValueError(f"{path} has {len(xyz)} points, but {labels_source} has {labels.numel()} labels")
    if missing := [name for name in field_names if name not in fields]:
        raise ValueError(f"{path} has the fields {list(fields)}, but not {missing}")
    if not xyz.isfinite().all(1).any():
        raise ValueError(f"{path} has no finite points")
    return _scan(xyz, [fields[name] for name in field_names], labels)


def from_files(
    sources: Sequence[Sequence[str]], fields: Sequence[str], ignore: Sequence[int], columns: list[str] | None
) -> tuple[list[Scan], dict[int, str]]:
    """Scans whose labels are renumbered from 0, and the names of those classes by the ids that they had."""
    scans = [_read(path, labels, fields, columns) for path, labels in sources]
    ignored = torch.tensor(ignore, dtype=torch.int64)
    ids = torch.cat([scan.labels.unique() for scan in scans]).unique()
    ids = ids[~torch.isin(ids, ignored)]
    for (path, _), scan in zip(sources, scans, strict=True):
        unlabelled = torch.isin(scan.labels, ignored)
        if unlabelled.all():
            raise ValueError(f"{path} has only ignored labels")
        scan.labels.copy_(torch.searchsorted(ids, scan.labels).masked_fill(unlabelled, UNLABELLED))
    return scans, {id: f"class {id}" for id in ids.tolist()}


def thinned(scan: Scan, spacing: float) -> Scan:
    """One point per cell, which evens out a sweep's falling density."""
    return scan.rows(pk.voxelize(scan.xyz, spacing).first)


def patch_around(scan: Scan, row: int, size: int, generator: torch.Generator) -> Tensor:
    """The `size` rows nearest to one, or all of a smaller scan, shuffled for `ball_query`."""
    rows = pk.knn(scan.xyz, scan.xyz[row, None], min(size, len(scan.xyz))).idx[0]
    return rows[torch.randperm(len(rows), generator=generator)]


def packed(patches: Sequence[Scan]) -> tuple[Scan, Tensor]:
    """Patches of any sizes, one after another, and each row's patch."""
    batch = torch.repeat_interleave(torch.tensor([len(patch.xyz) for patch in patches]))
    return Scan(*(torch.cat(column) for column in zip(*patches, strict=True))), batch


def covering_patches(scan: Scan, size: int) -> list[Tensor]:
    """Patches that between them hold every point."""
    patches, generator = [], torch.Generator().manual_seed(0)
    uncovered = torch.ones(len(scan.xyz), dtype=torch.bool)
    while uncovered.any():
        patches.append(patch_around(scan, int(uncovered.nonzero()[0]), size, generator))
        uncovered[patches[-1]] = False
    return patches


class Patches(torch.utils.data.Dataset[Scan]):
    """Randomly turned, mirrored and scaled patches. Each depends on its index alone, so a run can resume."""

    def __init__(self, scans: Sequence[Scan], size: int, spread: float, seed: int) -> None:
        self.scans, self.size, self.spread, self.seed = scans, size, spread, seed

    def __getitem__(self, index: int) -> Scan:
        rng = np.random.default_rng([self.seed, index])
        scan = self.scans[int(rng.integers(len(self.scans)))]
        centre = rng.choice((scan.labels != UNLABELLED).nonzero()[:, 0].numpy())
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        angle, mirror, scale = rng.uniform(0, 2 * math.pi), rng.choice([-1, 1]), rng.uniform(0.9, 1.1)
        size = math.ceil(self.size * rng.uniform(1 - self.spread, 1 + self.spread))
        patch = scan.rows(patch_around(scan, int(centre), size, generator))
        cos, sin = math.cos(angle), math.sin(angle)
        turn = patch.xyz.new_tensor([[cos, sin, 0], [-sin * mirror, cos * mirror, 0], [0, 0, 1]])
        return patch._replace(xyz=patch.xyz @ turn * scale)
