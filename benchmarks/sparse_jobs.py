"""Kernel maps and sparse convolution."""

from functools import partial

import torch
from torch import Tensor

from points_kernels.ops.kernel_map import KernelMap
from points_kernels.sparse import SparseTensor, conv3d
from points_kernels.topology.kernel import ONES, BoxKernel
from points_kernels.topology.sites import Sites

from . import plain_torch, spconv_peer
from .harness import Job, Jobs, Run, agree_within_rounding, with_backward
from .scenes import SCENES, Scenes

WIDTHS = (32, 64, 128)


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

    peers: dict[str, Run] = {"plain torch": lambda: plain_torch.submanifold_pairs(coords)}
    peers |= spconv_peer.peers(coords.device, partial(spconv_peer.neighbour_table, coords))
    return Job(lambda: submanifold_map(coords), peers, agree)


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
        {"plain torch": lambda: (plain(),)},
        agree_within_rounding,
    )


def _convolution(scenes: Scenes, scene: str, channels: int, precision: str) -> Job:
    coords, dtype = scenes.voxels[scene], torch.float16 if precision == "float16" else torch.float32
    shapes = (len(coords), channels), (3, 3, 3, channels, channels)
    feats, weight = (
        torch.randn(shape, dtype=dtype, device=coords.device, requires_grad=True) for shape in shapes
    )
    x, pairs = SparseTensor(feats, coords), plain_torch.submanifold_pairs(coords)
    ours = with_backward(lambda: conv3d(x, weight).feats, feats, weight)
    peers: dict[str, Run] = {
        "plain torch": with_backward(
            lambda: plain_torch.convolve(feats, weight, pairs, len(coords)), feats, weight
        )
    }
    with_spconv = partial(spconv_peer.convolution, feats, coords, weight)
    peers |= spconv_peer.peers(coords.device, with_spconv, float32=dtype == torch.float32)
    # TF32 has the digits of float16.
    rounded_to = torch.float32 if precision == "float32" else torch.float16
    return Job(ours, peers, partial(agree_within_rounding, rounded_to=rounded_to), tf32=precision == "TF32")


def jobs(scenes: Scenes) -> Jobs:
    for scene in SCENES:
        yield f"3x3x3 kernel map, {scene}", partial(_kernel_map, scenes, scene)
        yield (
            f"Fresh coordinates to a 1-channel convolution, {scene}",
            partial(_first_convolution, scenes, scene),
        )
        for precision in ("float32", "TF32", "float16") if scenes.device.type == "cuda" else ("float32",):
            for channels in WIDTHS:
                name = f"Convolution with backward, {scene}, {channels} channels, {precision}"
                yield name, partial(_convolution, scenes, scene, channels, precision)
