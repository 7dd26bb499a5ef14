"""Turns any scan into points that the demo can work on, and finds the lengths that suit them."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import furthest_point_sample, knn, voxelize
from ..io import read_points
from ..io._street import street_scene
from ._errors import UserError

MIN_POINTS = 256
MAX_POINTS = 500_000
MAX_PICKS = 2048
MAX_VOXELS = 40_000
OUTLIER_DISTANCE = 1000  # in median distances from the middle
SPREADS = (1e-6, 1e12)  # median distances whose squares float32 holds with room to spare


class Cloud(NamedTuple):
    name: str
    xyz: Tensor
    """float32 `[N, 3]`: finite, distinct, in the scan's order, and relative to `origin`."""
    origin: Tensor
    """float64 `[3]`: the scan's middle, in its own coordinates."""
    left_out: dict[str, int]
    """How many of the scan's points are missing, by reason."""


class Scale(NamedTuple):
    picks: int
    radius: float
    voxel_size: float


def load_cloud(path: Path | None, columns: list[str] | None = None) -> Cloud:
    if path is None:
        if columns is not None:
            raise UserError("--columns describes a SCAN; give one")
        return tidy("generated street", street_scene().xyz)
    try:
        scan = read_points(path, columns=columns, fields=[])
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}") from error
    except (ValueError, ImportError) as error:
        hint = " (on the command line, --columns NAME,NAME,...)" if "columns=" in str(error) else ""
        raise UserError(f"{error}{hint}") from error
    return tidy(path.name, scan.xyz)


def tidy(name: str, xyz: Tensor) -> Cloud:
    left_out: dict[str, int] = {}

    def keep(points: Tensor, rows: Tensor, reason: str) -> Tensor:
        kept = points[rows]
        if len(kept) < len(points):
            left_out[reason] = left_out.get(reason, 0) + len(points) - len(kept)
        return kept

    def check_enough(points: Tensor, kind: str) -> None:
        if len(points) < MIN_POINTS:
            raise UserError(
                f"{name}: the demo needs at least {MIN_POINTS} {kind} points, found {len(points)}"
            )

    xyz = keep(xyz, xyz.isfinite().all(1), "not finite")
    check_enough(xyz, "finite")
    if len(xyz) > MAX_POINTS:
        rows = np.random.default_rng(0).choice(len(xyz), MAX_POINTS, replace=False)
        xyz = keep(xyz, torch.from_numpy(np.sort(rows)), "at random, for speed")
    xyz = keep(xyz, _first_copies(xyz), "repeated")
    check_enough(xyz, "distinct")

    # Far from zero, float32 steps can be coarser than the points' spacing, so centre before narrowing.
    origin = xyz.double().median(0).values
    xyz = xyz.double() - origin
    distance = xyz.abs().amax(1)
    spread = float(distance.median())
    if not SPREADS[0] < spread < SPREADS[1]:
        raise UserError(f"{name}: the points spread over {spread:.0e} units; is this really a scan?")
    xyz = keep(xyz, distance < OUTLIER_DISTANCE * spread, "far from the rest")
    return Cloud(name, xyz.float(), origin, left_out)


def _first_copies(xyz: Tensor) -> Tensor:
    """The first row of each distinct point, ascending; many times faster than `unique(dim=0)`."""
    order = torch.from_numpy(np.lexsort(xyz.T.numpy()))
    rows = xyz[order]
    return torch.cat([order[:1], order[1:][(rows[1:] != rows[:-1]).any(1)]]).sort().values


def choose_scale(xyz: Tensor) -> Scale:
    """Lengths come from the points' own spacing, so the unit does not matter."""
    picks = min(MAX_PICKS, len(xyz) // 16)
    centres = xyz[furthest_point_sample(xyz, picks)]
    radius = _rounded(0.45 * spacing(centres))  # balls that nearly touch
    finest = float(xyz.abs().max()) / 2**18  # keeps the grid within a sparse tensor's limits
    voxel_size = _rounded(max(2 * spacing(xyz), radius / 3, finest))
    while len(voxelize(xyz, voxel_size).counts) > MAX_VOXELS:
        voxel_size = _rounded(1.25 * voxel_size)
    return Scale(picks, radius, voxel_size)


def spacing(xyz: Tensor) -> float:
    """The median distance from a point to its nearest neighbour."""
    probes = xyz[:: len(xyz) // 4096 + 1]
    return math.sqrt(knn(xyz, probes, 2).dist2[:, 1].median())


def _rounded(length: float) -> float:
    return float(f"{length:.2g}")
