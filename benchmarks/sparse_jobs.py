"""Kernel maps and sparse convolution."""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from points_kernels.ops.conv import KernelMap
from points_kernels.sparse import SparseTensor, conv3d
from points_kernels.sparse._geometry import ONES, Geometry

from . import plain_torch
from .harness import Job, Run, agree_within_rounding, optional, with_backward
from .scenes import Scenes

GPU_PEERS = {"spconv": "spconv.pytorch", "spconv-triton": "spconv_triton.pytorch"}


def submanifold_map(coords: Tensor) -> KernelMap:
    """From unchecked coordinates, so validating and sorting count too."""
    sites = SparseTensor(torch.empty(len(coords), 1, device=coords.device), coords)._sites
    return sites.convolve(Geometry((3, 3, 3), ONES, ONES, ONES), transposed=False, grow=False)[1]


def _kernel_map(scene: str, coords: Tensor) -> Job:
    def agree(built: KernelMap, pairs: plain_torch.Pairs) -> None:
        assert built.tap_starts.diff().tolist() == [len(pair[0] if pair else coords) for pair in pairs]

    peers: dict[str, Run] = {"plain torch": lambda: plain_torch.submanifold_pairs(coords)}
    return Job(f"3x3x3 kernel map, {scene}", lambda: submanifold_map(coords), peers, agree)


def _with_spconv(spconv: ModuleType, feats: Tensor, coords: Tensor, weight: Tensor) -> Run:
    layer = spconv.SubMConv3d(*weight.shape[3:], 3, bias=False, indice_key="shared").to(feats)
    layer.weight.data.copy_(weight.permute(4, 0, 1, 2, 3))
    coords = coords - coords.amin(0)
    mapped = layer(spconv.SparseConvTensor(feats, coords, (coords.amax(0)[1:] + 1).tolist(), 1))
    run = with_backward(lambda: layer(mapped.replace_feature(feats)).features, feats, layer.weight)

    def in_our_layout() -> tuple[Tensor, ...]:
        *rows, weight_grad = run()
        return *rows, weight_grad.permute(1, 2, 3, 4, 0)

    return in_our_layout


def _convolution(scene: str, coords: Tensor, channels: int, dtype: torch.dtype) -> Job:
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
    for peer, module in GPU_PEERS.items():
        if coords.is_cuda and (spconv := optional(module)):
            peers[peer] = _with_spconv(spconv, feats, coords, weight)
    name = f"Convolution with backward, {scene}, {channels} channels" + ", float16" * (dtype == torch.float16)
    return Job(name, ours, peers, agree_within_rounding)


def jobs(scenes: Scenes) -> Iterator[Job]:
    for scene, coords in scenes.voxels.items():
        yield _kernel_map(scene, coords)
        for dtype in (torch.float32, torch.float16) if coords.is_cuda else (torch.float32,):
            for channels in (32, 64, 128):
                yield _convolution(scene, coords, channels, dtype)
