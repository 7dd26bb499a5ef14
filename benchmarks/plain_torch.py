"""Each job in plain torch: the baseline on a GPU, and for sparse convolution the fastest peer on a CPU."""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from points_kernels.sparse import BatchNorm, Conv3d, ConvTranspose3d, ReLU

Pairs = list[tuple[Tensor, Tensor] | None]  # input and output rows per tap; None is the identity


def furthest_point_sample(clouds: Tensor, npoint: int) -> Tensor:
    gaps, picks = (
        torch.full_like(clouds[..., 0], math.inf),
        [clouds.new_zeros(len(clouds), 1, dtype=torch.int64)],
    )
    while len(picks) < npoint:
        gaps = gaps.minimum((clouds - clouds.take_along_dim(picks[-1][..., None], 1)).square().sum(2))
        picks.append(gaps.argmax(1, keepdim=True))
    return torch.cat(picks, 1)


def nearest_dist2(x: Tensor, y: Tensor, k: int) -> Tensor:
    """In pieces that fit in memory."""
    pieces = y.split(max(1, 2**27 // x.numel()), 1)
    return torch.cat(
        [(part[:, :, None] - x[:, None]).square().sum(3).topk(k, largest=False).values for part in pieces], 1
    )


def ball_query(radius: float, nsample: int, x: Tensor, y: Tensor) -> tuple[Tensor, None]:
    """The lowest indices, padded with the first. Every ball must hold a point."""
    points = x.shape[1]
    inside = torch.cdist(y, x) <= radius
    idx = torch.arange(points, device=x.device).where(inside, points).topk(nsample, largest=False).values
    return idx.where(idx < points, idx[..., :1]), None


def three_nn(fine: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cdist(fine, coarse).topk(3, largest=False)


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    columns = idx.flatten(1)[:, None].expand(-1, features.shape[1], -1)
    return features.gather(2, columns).unflatten(2, idx.shape[1:])


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    return (grouping_operation(features, idx) * weight[:, None]).sum(3)


def _keys(coords: Tensor) -> Tensor:
    cells = coords.long() + 2**15
    return (cells[:, 0] - 2**15) << 48 | cells[:, 1] << 32 | cells[:, 2] << 16 | cells[:, 3]


def submanifold_pairs(coords: Tensor) -> Pairs:
    """The 3x3x3 map. Half of the offsets are searched, and the others mirrored."""
    keys, rows = _keys(coords).sort()
    found = []
    for x, y, z in list(product((-1, 0, 1), repeat=3))[:13]:
        wanted = keys + ((x << 32) + (y << 16) + z)
        at = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        hits = (keys[at] == wanted).nonzero()[:, 0]
        found.append((rows[at[hits]], rows[hits]))
    return [*found, None, *((outputs, inputs) for inputs, outputs in reversed(found))]


def _downsample(coords: Tensor) -> tuple[Tensor, Pairs]:
    """The sites and map of size 2, stride 2."""
    parents = torch.cat([coords[:, :1], coords[:, 1:] >> 1], 1)
    keys, outputs = _keys(parents).unique(return_inverse=True)
    taps = (coords[:, 1] & 1) * 4 + (coords[:, 2] & 1) * 2 + (coords[:, 3] & 1)
    inputs = taps.argsort(stable=True).split(taps.bincount(minlength=8).tolist())
    return coords.new_empty(len(keys), 4).index_copy_(0, outputs, parents), [
        (rows, outputs[rows]) for rows in inputs
    ]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, pairs: Pairs, rows: int) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.pairs = pairs
        out = (
            features @ weight[pairs.index(None)]
            if None in pairs
            else features.new_zeros(rows, weight.shape[2])
        )
        for tap, pair in enumerate(pairs):
            if pair:
                out.index_add_(0, pair[1], features.index_select(0, pair[0]) @ weight[tap])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        grad_features = (
            grad @ weight[ctx.pairs.index(None)].T if None in ctx.pairs else torch.zeros_like(features)
        )
        grad_weight = torch.empty_like(weight)
        for tap, pair in enumerate(ctx.pairs):
            inputs, grads = (
                (features.index_select(0, pair[0]), grad.index_select(0, pair[1]))
                if pair
                else (features, grad)
            )
            torch.mm(inputs.T, grads, out=grad_weight[tap])
            if pair:
                grad_features.index_add_(0, pair[0], grads @ weight[tap].T)
        return grad_features, grad_weight, None, None


def convolve(features: Tensor, weight: Tensor, pairs: Pairs, rows: int) -> Tensor:
    """Gather, `mm` and `index_add_`, tap by tap."""
    if torch.is_autocast_enabled(device := features.device.type):
        features, weight = (each.to(torch.get_autocast_dtype(device)) for each in (features, weight))
    return _Convolution.apply(features, weight.flatten(0, 2), pairs, rows)


def unet(model: Any, feats: Tensor, coords: Tensor) -> Tensor:
    """A `SparseUNet`'s forward pass, with its weights and these maps and convolutions."""
    rows, cubes = [len(coords)], [submanifold_pairs(coords)]
    downs: list[Pairs] = []
    for _ in model.encoders:
        coords, pairs = _downsample(coords)
        rows, cubes, downs = [*rows, len(coords)], [*cubes, submanifold_pairs(coords)], [*downs, pairs]

    def run(layer: Any, x: Tensor, level: int) -> Tensor:
        """`level` is that of the result."""
        if isinstance(layer, nn.Sequential):
            for part in layer:
                x = run(part, x, level)
            return x
        if isinstance(layer, ConvTranspose3d):
            return convolve(
                x, layer.weight, [pair and (pair[1], pair[0]) for pair in downs[level]], rows[level]
            )
        if isinstance(layer, Conv3d):
            if layer.kernel_size[0] == 1:
                return nn.functional.linear(x, layer.weight[0, 0, 0].T, layer.bias)
            return convolve(
                x, layer.weight, cubes[level] if layer.stride[0] == 1 else downs[level - 1], rows[level]
            )
        if isinstance(layer, BatchNorm | ReLU | nn.Identity):
            return x.relu_() if isinstance(layer, ReLU) else getattr(layer, "norm", layer)(x)
        return (run(layer.main, x, level) + run(layer.shortcut, x, level)).relu_()

    skips = [run(model.stem, feats, 0)]
    for encoder in model.encoders:
        skips.append(run(encoder, skips[-1], len(skips)))
    x = skips.pop()
    for upsample, decoder in zip(model.upsamplers, model.decoders, strict=True):
        level = len(skips) - 1
        x = run(decoder, torch.cat([run(upsample, x, level), skips.pop()], 1), level)
    return run(model.head, x, 0)
