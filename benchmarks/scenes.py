"""The clouds that jobs run on: the user's scans, or generated stand-ins."""

import warnings
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from points_kernels import voxelize
from points_kernels.io import read_points, street_scene

# A scan's kind goes by its extent, in metres.
KINDS = {"sweep": (30, 300), "room": (1, 30), "object": (0, 1)}
MIN_POINTS = 20_000
SCENES = ("sweep", "room")  # those that are voxelised


def _largest_scans(folder: Path) -> dict[str, tuple[str, Tensor]]:
    """The name and points of the largest scan of each kind."""
    found: dict[str, tuple[str, Tensor]] = {}
    for path in sorted(folder.rglob("*.*")):
        try:
            xyz = read_points(path).xyz
        except (ValueError, OSError):  # labels, notes and the like
            continue
        except ImportError as error:
            warnings.warn(f"skipped {error}", stacklevel=1)
            continue
        xyz = xyz[xyz.isfinite().all(1)]
        if len(xyz) < MIN_POINTS:
            continue
        extent = float((xyz.amax(0) - xyz.amin(0)).max())
        for kind, (least, most) in KINDS.items():
            if least < extent <= most and (kind not in found or len(xyz) > len(found[kind][1])):
                found[kind] = path.name, (xyz - xyz.mean(0)).float() if xyz.dtype == torch.float64 else xyz
    return found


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


class Scenes:
    """A LiDAR sweep, a room and an object: from the folder where it has them, and otherwise generated."""

    def __init__(self, folder: Path | None, device: torch.device) -> None:
        self.device = device
        self._scans = _largest_scans(folder) if folder else {}
        for kind, generate in zip(
            KINDS, (lambda: street_scene().xyz, _generated_room, _generated_object), strict=True
        ):
            if kind not in self._scans:
                self._scans[kind] = "generated", generate()
        self.sweep, self.room, shape = (self._scans[kind][1].to(device) for kind in KINDS)
        shape = shape - shape.mean(0)
        self.object = shape / shape.norm(dim=1).max()

    def describe(self) -> str:
        return ", ".join(
            f"{kind} {name} ({len(xyz):,} points)" for kind, (name, xyz) in sorted(self._scans.items())
        )

    @cached_property
    def voxels(self) -> dict[str, Tensor]:
        """The sweep at 5 cm and the room at 2 cm."""
        return {"sweep": voxelize(self.sweep, 0.05).coords, "room": voxelize(self.room, 0.02).coords}

    @cached_property
    def million(self) -> Tensor:
        """Copies of the sweep, as a car would record them along a street."""
        step, copies = self.sweep.new_tensor([7.3, 0.1, 0]), 1_000_000 // len(self.sweep) + 1
        return torch.cat([self.sweep + copy * step for copy in range(copies)])[:1_000_000]
