"""Patches, which the networks are trained on: the points of a thinned scan that are nearest to one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scans import UNLABELLED, Scaling, Scan, centre_and_corner, network_input, thinned
from torch import Tensor

import points_kernels as pk

PROBES = 32  # patches that are measured to choose the size of a scan's tiles
FEWEST_PROBED = 4096  # points in each, so that tiny patches do not make millions of tiles


class Patch(NamedTuple):
    xyz: Tensor
    """float32 `[N, 3]`, relative to the scan's median point."""
    features: Tensor
    """float32 `[N, C]`."""
    labels: Tensor
    """int64 `[N]`."""


def shuffled(rows: Tensor, generator: torch.Generator) -> Tensor:
    """`ball_query` keeps a ball's first points, so those must be a fair sample."""
    return rows[torch.randperm(len(rows), generator=generator)]


def packed(patches: Sequence[Patch]) -> tuple[Patch, Tensor]:
    """Patches of any sizes, one after another, and each row's patch."""
    batch = torch.repeat_interleave(torch.tensor([len(patch.xyz) for patch in patches]))
    return Patch(*(torch.cat(column) for column in zip(*patches, strict=True))), batch


def covering_patches(xyz: Tensor, wanted: Tensor, size: int) -> list[Tensor]:
    """The rows of patches that between them hold every point of the mask `wanted`."""
    patches, generator = [], torch.Generator().manual_seed(0)
    uncovered = wanted.clone()
    while uncovered.any():
        row = int(uncovered.nonzero()[0])
        patches.append(shuffled(pk.knn(xyz, xyz[row, None], min(size, len(xyz))).idx[0], generator))
        uncovered[patches[-1]] = False
    return patches


class TiledScan:
    """A thinned scan in tiles, so that the cost of a patch does not grow with the scan."""

    def __init__(self, scan: Scan, spacing: float, scaling: Scaling, size: int) -> None:
        centre, _ = centre_and_corner(scan.xyz)
        rows, _ = thinned(scan.xyz, torch.arange(len(scan.xyz)), centre, spacing)
        self.xyz, self.features = network_input(scan.xyz, scan.columns, rows, centre, scaling)
        self.labels = scan.labels[rows]
        self.labelled = (self.labels != UNLABELLED).nonzero()[:, 0].numpy()

        probes = self.xyz[:: len(rows) // PROBES + 1]
        radii = pk.knn(self.xyz, probes, min(max(size, FEWEST_PROBED), len(rows))).dist2[:, -1].sqrt()
        self.margin = max(1.5 * float(radii.quantile(0.9)), spacing)
        self.tiles = pk.tiles(self.xyz, self.margin, self.margin)
        self.tile_of = torch.empty(len(rows), dtype=torch.int32)
        for number, tile in enumerate(pk.tiles(self.xyz, self.margin)):
            self.tile_of[tile.rows] = number

    def nearest(self, row: int, size: int) -> Tensor:
        """The `size` rows nearest to one, or all of a smaller scan."""
        point, near = self.xyz[row, None], self.tiles[int(self.tile_of[row])].rows
        if len(near) >= size:
            idx, dist2 = pk.knn(self.xyz[near], point, size)
            if dist2[0, -1].sqrt() < self.margin:
                return near[idx[0]]
        # Where the scan is unusually sparse, a patch reaches beyond the margin.
        return pk.knn(self.xyz, point, min(size, len(self.xyz))).idx[0]


class Patches(torch.utils.data.Dataset[Patch]):
    """Randomly turned, mirrored and scaled patches. Each depends on its index alone, so a run can resume."""

    def __init__(self, scans: Sequence[TiledScan], size: int, spread: float, seed: int) -> None:
        self.scans, self.size, self.spread, self.seed = scans, size, spread, seed

    def __getitem__(self, index: int) -> Patch:
        rng = np.random.default_rng([self.seed, index])
        scan = self.scans[int(rng.integers(len(self.scans)))]
        centre = rng.choice(scan.labelled)
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        angle, mirror, scale = rng.uniform(0, 2 * math.pi), rng.choice([-1, 1]), rng.uniform(0.9, 1.1)
        size = math.ceil(self.size * rng.uniform(1 - self.spread, 1 + self.spread))
        rows = shuffled(scan.nearest(int(centre), size), generator)
        cos, sin = math.cos(angle), math.sin(angle)
        turn = scan.xyz.new_tensor([[cos, sin, 0], [-sin * mirror, cos * mirror, 0], [0, 0, 1]])
        return Patch(scan.xyz[rows] @ turn * scale, scan.features[rows], scan.labels[rows])
