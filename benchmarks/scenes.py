"""The clouds that jobs run on: the user's scans, or generated stand-ins."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from points_kernels.io import read_points


def _read(path: Path) -> Tensor:
    xyz = read_points(path).xyz
    xyz = xyz[xyz.isfinite().all(1)]
    return (xyz - xyz.mean(0)).float() if xyz.dtype == torch.float64 else xyz


def _box_faces(corner: Tensor, size: Tensor, density: float, generator: torch.Generator) -> Tensor:
    areas = size.prod() / size
    count = int(2 * areas.sum() * density)
    unit = torch.rand(count, 3, generator=generator)
    across = torch.multinomial(areas, count, replacement=True, generator=generator)[:, None]
    return corner + size * unit.scatter(1, across, unit.gather(1, across).round())


def _generated_room() -> Tensor:
    """Walls and furniture, with a depth camera's noise."""
    generator, size = torch.Generator().manual_seed(0), torch.tensor([2.4, 2.0, 1.6])
    boxes = [(torch.zeros(3), size)]
    for corner, extent in torch.rand(8, 2, 3, generator=generator):
        boxes.append((corner * torch.tensor([1.8, 1.4, 0.0]), 0.2 + 0.4 * extent))
    xyz = torch.cat([_box_faces(corner, extent, 8000, generator) for corner, extent in boxes])
    return xyz + 0.003 * torch.randn(xyz.shape, generator=generator)


def _generated_object() -> Tensor:
    """A torus."""
    around, across = 2 * torch.pi * torch.rand(2, 40_000, generator=torch.Generator().manual_seed(0))
    reach = 1 + 0.4 * across.cos()
    return torch.stack([reach * around.cos(), reach * around.sin(), 0.4 * across.sin()], dim=1)


def subsets(xyz: Tensor, clouds: int, points: int, seed: int = 0) -> Tensor:
    """A dense batch of random subsets."""
    generator = torch.Generator().manual_seed(seed)
    return torch.stack([xyz[torch.randperm(len(xyz), generator=generator)[:points]] for _ in range(clouds)])


@dataclass(frozen=True)
class Scenes:
    sweep_file: Path | None
    room_file: Path | None
    object_file: Path | None

    @cached_property
    def sweep(self) -> Tensor:
        """One LiDAR sweep, in metres."""
        if self.sweep_file:
            return _read(self.sweep_file)
        from points_kernels.cli._street import street_scene

        return street_scene().xyz

    @cached_property
    def room(self) -> Tensor:
        """An indoor scan, in metres."""
        return _read(self.room_file) if self.room_file else _generated_room()

    @cached_property
    def object(self) -> Tensor:
        """A single object, scaled to the unit sphere."""
        xyz = _read(self.object_file) if self.object_file else _generated_object()
        xyz = xyz - xyz.mean(0)
        return xyz / xyz.norm(dim=1).max()

    @cached_property
    def million(self) -> Tensor:
        """Copies of the sweep, as a car would record them along a street."""
        copies = -(-1_000_000 // len(self.sweep))
        return torch.cat([self.sweep + torch.tensor([7.3 * step, 0.1 * step, 0]) for step in range(copies)])[
            :1_000_000
        ]
