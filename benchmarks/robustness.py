"""What other dtypes, orders, sizes and shapes of cloud cost us, as ratios to the ordinary case."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import points_kernels as pk
from points_kernels.sparse import SparseTensor, conv3d

from .harness import Run, best_times, peak_bytes, with_backward
from .model_jobs import segmenter_memory
from .scenes import SCENES, Scenes
from .sparse_jobs import submanifold_map

POINTS = 100_000


def _convolution(coords: Tensor, channels: int, dtype: torch.dtype = torch.float32) -> Run:
    feats = torch.randn(len(coords), channels, dtype=dtype, device=coords.device, requires_grad=True)
    weight = torch.randn(3, 3, 3, channels, channels, device=coords.device, requires_grad=True)
    x = SparseTensor(feats, coords)
    return with_backward(lambda: conv3d(x, weight).feats, feats, weight)


def _convolution_memory(scenes: Scenes, scene: str, channels: int) -> float:
    """Peak over what must exist: inputs, outputs, the gradients of both, and the map."""
    coords = scenes.voxels[scene]
    pairs = sum(part.nbytes for part in submanifold_map(coords) if isinstance(part, Tensor))
    rows, weight = 4 * len(coords) * channels, 4 * 27 * channels**2
    held = 2 * rows + weight + pairs
    return (held + peak_bytes(_convolution(coords, channels), coords.device)) / (held + 2 * rows + weight)


# Each makes its op's run on a cloud that has about one point per unit of volume.
OPS: dict[str, Callable[[Tensor], Run]] = {
    "FPS at 1 in 32": lambda xyz: partial(pk.furthest_point_sample, xyz, ratio=1 / 32),
    "kNN": lambda xyz: partial(pk.knn, xyz, xyz, 16),
    "Ball query": lambda xyz: partial(pk.ball_query, 2.0, 32, xyz, xyz),
    "Voxelise": lambda xyz: partial(pk.voxelize, xyz, 1.0),
    "Convolution": lambda xyz: _convolution(pk.voxelize(xyz, 1.0).coords, 32),
}


def _cube(points: int, device: torch.device) -> Tensor:
    return torch.rand(points, 3, generator=torch.Generator().manual_seed(0)).to(device) * points ** (1 / 3)


def _awkward(cube: Tensor) -> dict[str, Tensor]:
    """The line and the plane are scaled so that a ball holds about as many points as in the cube."""
    unit, rows = cube / len(cube) ** (1 / 3), torch.arange(len(cube), device=cube.device)[:, None]
    return {
        "a line": unit * unit.new_tensor([len(cube) / 8, 0, 0]),
        "a plane": unit * unit.new_tensor([1, 1, 0]) * (len(cube) / 2.6) ** 0.5,
        "90% coincident": torch.where(rows % 10 > 0, cube[0], cube),
        "one outlier at 10^6": torch.where(rows == len(cube) // 2, 1e6, cube),
    }


def ratios(scenes: Scenes, rounds: int) -> Iterator[tuple[str, Callable[[], float]]]:
    device, cube = scenes.device, _cube(POINTS, scenes.device)

    def worst(ordinary: Run, *others: Run) -> float:
        first, *rest = best_times(
            dict(zip("abcde", (ordinary, *others), strict=False)), rounds, device
        ).values()
        return max(rest) / first

    def cost_of(scene: str, dtype: torch.dtype, shuffled: bool = False) -> float:
        coords = scenes.voxels[scene]
        other_coords = coords[torch.randperm(len(coords))] if shuffled else coords
        return max(
            worst(_convolution(coords, width), _convolution(other_coords, width, dtype))
            for width in (32, 128)
        )

    def time_of(make: Callable[[Tensor], Run], *others: Callable[[], Tensor]) -> float:
        return worst(make(cube), *(make(other()) for other in others))

    def memory_of(make: Callable[[Tensor], Run]) -> float:
        return peak_bytes(make(_cube(10 * POINTS, device)), device) / peak_bytes(make(cube), device)

    yield "PointNet2Segmenter memory for backward: fused / plain", partial(segmenter_memory, scenes)
    for scene in SCENES:
        for name, dtype in (("float16", torch.float16), ("bfloat16", torch.bfloat16)):
            yield f"Convolution time, {scene}: {name} / float32", partial(cost_of, scene, dtype)
        yield f"Convolution time, {scene}: shuffled / sorted", partial(cost_of, scene, torch.float32, True)
        yield f"Convolution memory, {scene}: peak / operands", partial(_convolution_memory, scenes, scene, 64)
    for name, make in OPS.items():
        yield f"{name} time: 1M / 100k points", partial(time_of, make, partial(_cube, 10 * POINTS, device))
        yield f"{name} memory: 1M / 100k points", partial(memory_of, make)
        others = (cloud.clone for cloud in _awkward(cube).values())
        yield f"{name} time: worst awkward cloud / cube", partial(time_of, make, *others)
