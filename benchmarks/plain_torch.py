"""Sparse convolution in plain torch, the fastest CPU peer: sorted keys, gather, `mm` and `index_add_`."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

Pairs = list[tuple[Tensor, Tensor] | None]  # input and output rows per tap; None is the identity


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


class Convolution(torch.autograd.Function):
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
