"""The clouds that jobs run on: the user's scans, or generated stand-ins."""

import math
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
COARSE_SWEEPS = {"sweep at 0.8 m": 0.8, "sweep at 2.4 m": 2.4}  # as a network's deep levels see it
BATCH = 8
SWEEPS = f"{BATCH} sweeps"  # which fill a large GPU
SHRINKAGE = 256  # of a rehearsal's counts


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


def _turned(xyz: Tensor, angle: float) -> Tensor:
    x, y, z = xyz.unbind(1)
    cos, sin = math.cos(angle), math.sin(angle)
    return torch.stack([cos * x - sin * y, sin * x + cos * y, z], 1)


class Scenes:
    """A LiDAR sweep, a room and an object: from the folder where it has them, and otherwise generated.

    A rehearsal has a GPU's rows on any device, and shrinks them.
    """

    def __init__(self, folder: Path | None, device: torch.device, rehearsal: bool = False) -> None:
        self.device, self.rehearsal = device, rehearsal
        self.rows_for = "cuda" if rehearsal else device.type
        self._scans = _largest_scans(folder) if folder else {}
        for kind, generate in zip(
            KINDS, (lambda: street_scene().xyz, _generated_room, _generated_object), strict=True
        ):
            if kind not in self._scans:
                self._scans[kind] = "generated", generate()
        sweep, self.room, shape = (self._scans[kind][1].to(device) for kind in KINDS)
        self.sweep = self._shrunken(sweep)
        shape = shape - shape.mean(0)
        self.object = shape / shape.norm(dim=1).max()

    def describe(self) -> str:
        sizes = (f"{kind} {name} ({len(xyz):,} points)" for kind, (name, xyz) in sorted(self._scans.items()))
        return ", ".join(sizes) + ("; shrunken for a rehearsal" if self.rehearsal else "")

    def count(self, full: int, least: int = 1) -> int:
        """Of points, clouds or boxes."""
        return min(full, max(least, full // SHRINKAGE)) if self.rehearsal else full

    def precisions(self, *, full: bool = False) -> tuple[str, ...]:
        """Plain "float32" has torch's defaults, under which a GPU's convolutions use TF32."""
        if self.rows_for != "cuda":
            return ("float32",)
        return ("float16", "float32", "full float32") if full else ("float16", "float32")

    def coords(self, scene: str) -> Tensor:
        if scene in COARSE_SWEEPS:
            return voxelize(self.sweep, COARSE_SWEEPS[scene]).coords
        return self._batch if scene == SWEEPS else self.voxels[scene]

    def _shrunken(self, xyz: Tensor) -> Tensor:
        """In a rehearsal, a patch that keeps the cloud's density and its order."""
        if not self.rehearsal:
            return xyz
        nearest = (xyz - xyz[len(xyz) // 2]).norm(dim=1).topk(self.count(len(xyz), least=256), largest=False)
        return xyz[nearest.indices.sort().values]

    @cached_property
    def _batch(self) -> Tensor:
        """The sweep at 5 cm, turned further for each cloud so that no two have the same voxels."""
        xyz = torch.cat([_turned(self.sweep, cloud / 10) for cloud in range(BATCH)])
        clouds = torch.arange(len(xyz), device=self.device) // len(self.sweep)
        return voxelize(xyz, 0.05, batch=clouds).coords

    @cached_property
    def voxels(self) -> dict[str, Tensor]:
        """The sweep at 5 cm and the room at 2 cm."""
        room = self._shrunken(self.room)
        return {"sweep": voxelize(self.sweep, 0.05).coords, "room": voxelize(room, 0.02).coords}

    @cached_property
    def million(self) -> Tensor:
        """Copies of the sweep, as a car would record them along a street."""
        step, points = self.sweep.new_tensor([7.3, 0.1, 0]), self.count(1_000_000)
        return torch.cat([self.sweep + copy * step for copy in range(points // len(self.sweep) + 1)])[:points]
