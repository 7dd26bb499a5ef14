"""Kernel maps and sparse convolution."""

from collections.abc import Iterator

import torch
from torch import Tensor

import points_kernels as pk
from points_kernels.ops.conv import KernelMap
from points_kernels.sparse import SparseTensor, conv3d
from points_kernels.sparse._geometry import ONES, Geometry

from . import plain_torch
from .harness import Job
from .point_jobs import agree_within_rounding, with_backward
from .scenes import Scenes


def _kernel_map(scene: str, coords: Tensor) -> Job:
    feats, geometry = torch.empty(len(coords), 1), Geometry((3, 3, 3), ONES, ONES, ONES)

    def ours() -> KernelMap:  # from unchecked coordinates, so validating and sorting count too
        return SparseTensor(feats, coords)._sites.convolve(geometry, transposed=False, grow=False)[1]

    def agree(built: KernelMap, pairs: plain_torch.Pairs) -> None:
        assert built.tap_starts.diff().tolist() == [len(pair[0] if pair else coords) for pair in pairs]

    return Job(
        f"3x3x3 kernel map, {scene}",
        ours,
        {"plain torch": lambda: plain_torch.submanifold_pairs(coords)},
        agree,
    )


def _convolution(scene: str, coords: Tensor, channels: int) -> Job:
    feats = torch.randn(len(coords), channels, requires_grad=True)
    weight = torch.randn(3, 3, 3, channels, channels, requires_grad=True)
    x, pairs = SparseTensor(feats, coords), plain_torch.submanifold_pairs(coords)
    ours = with_backward(lambda: conv3d(x, weight).feats, feats, weight)
    peer = with_backward(
        lambda: plain_torch.Convolution.apply(feats, weight.flatten(0, 2), pairs, len(coords)), feats, weight
    )
    name = f"3x3x3 convolution with backward, {scene}, {channels} channels"
    return Job(name, ours, {"plain torch": peer}, agree_within_rounding)


def jobs(scenes: Scenes) -> Iterator[Job]:
    for scene, xyz, size in (("sweep at 5 cm", scenes.sweep, 0.05), ("room at 2 cm", scenes.room, 0.02)):
        coords = pk.voxelize(xyz, size).coords
        yield _kernel_map(scene, coords)
        for channels in (32, 64, 128):
            yield _convolution(scene, coords, channels)
