"""Kernel maps and sparse convolution."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from points_kernels.ops.kernel_map import KernelMap
from points_kernels.sparse import SparseTensor, conv3d
from points_kernels.topology.kernel import ONES, BoxKernel
from points_kernels.topology.sites import Sites

from . import plain_torch, spconv_peer
from .harness import Job, Jobs, Peer, Run, agree_within_rounding, in_torch, with_backward
from .scenes import SCENES, SWEEPS, Scenes

WIDTHS = (32, 64, 128)
DEEP_LAYERS = (("sweep at 0.8 m", 256), ("sweep at 2.4 m", 512))


def submanifold_map(coords: Tensor) -> KernelMap:
    """From unchecked coordinates, so validating and sorting count too."""
    sites = Sites.copy_of(coords)
    return sites.kernel_map(sites, BoxKernel((3, 3, 3), ONES, ONES, ONES))


def _kernel_map(scenes: Scenes, scene: str) -> Job:
    coords = scenes.voxels[scene]

    def agree(built: KernelMap, theirs: plain_torch.Pairs | Tensor) -> None:
        if isinstance(theirs, Tensor):
            counts = (theirs >= 0).sum(1).tolist()
        else:
            counts = [len(pair[0] if pair else coords) for pair in theirs]
        assert built.tap_starts.diff().tolist() == counts, "the taps have different numbers of pairs"

    peers = {"plain torch": in_torch(lambda: plain_torch.submanifold_pairs(coords))}
    peers |= spconv_peer.peers(partial(spconv_peer.neighbour_table, coords))
    return Job(lambda: submanifold_map(coords), peers, agree)


def _agreement(coords: Tensor, precision: str) -> Callable[[Any, Any], None]:
    """TF32 has the digits of float16."""
    is_narrow = precision == "float16" or (precision == "float32" and coords.is_cuda)
    return partial(agree_within_rounding, rounded_to=torch.float16 if is_narrow else torch.float32)


def _first_convolution(scenes: Scenes, scene: str) -> Job:
    """With one channel, nearly all the work is in getting from coordinates to a map that can be used."""
    coords = scenes.voxels[scene]
    feats, weight = (
        torch.randn(shape, device=coords.device) for shape in ((len(coords), 1), (3, 3, 3, 1, 1))
    )

    def plain() -> Tensor:
        return plain_torch.convolve(feats, weight, plain_torch.submanifold_pairs(coords), len(coords))

    return Job(
        lambda: (conv3d(SparseTensor(feats, coords), weight).feats,),
        {"plain torch": in_torch(lambda: (plain(),), convolves_by_products=True)},
        _agreement(coords, "float32"),
    )


def convolution(scenes: Scenes, scene: str, channels: int, precision: str) -> Job:
    coords, dtype = scenes.coords(scene), torch.float16 if precision == "float16" else torch.float32
    shapes = (len(coords), channels), (3, 3, 3, channels, channels)
    feats, weight = (
        torch.randn(shape, dtype=dtype, device=coords.device, requires_grad=True) for shape in shapes
    )
    x = SparseTensor(feats, coords)

    def with_torch(_: ModuleType) -> Run:
        pairs = plain_torch.submanifold_pairs(coords)
        return with_backward(lambda: plain_torch.convolve(feats, weight, pairs, len(coords)), feats, weight)

    ours = with_backward(lambda: conv3d(x, weight).feats, feats, weight)
    peers = {"plain torch": Peer("torch", with_torch, convolves_by_products=True)}
    peers |= spconv_peer.peers(partial(spconv_peer.convolution, feats, coords, weight), precision)
    return Job(ours, peers, _agreement(coords, precision), tf32=precision != "full float32")


def jobs(scenes: Scenes) -> Jobs:
    def convolutions(scene: str, *widths: int) -> Jobs:
        for channels in widths:
            for precision in scenes.precisions(full=(scene, channels) == ("sweep", 64)):
                name = f"Convolution with backward, {scene}, {channels} channels, {precision}"
                yield name, partial(convolution, scenes, scene, channels, precision)

    for scene in SCENES:
        yield f"3x3x3 kernel map, {scene}", partial(_kernel_map, scenes, scene)
        yield (
            f"Fresh coordinates to a 1-channel convolution, {scene}",
            partial(_first_convolution, scenes, scene),
        )
        yield from convolutions(scene, *WIDTHS)
    if scenes.rows_for == "cuda":
        for scene, channels in (*DEEP_LAYERS, (SWEEPS, 64)):
            yield from convolutions(scene, channels)
