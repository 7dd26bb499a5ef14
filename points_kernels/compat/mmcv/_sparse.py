"""The calls beneath mmcv's copy of spconv 1.0. Its table of pairs is `[taps, 2, N]`."""

from typing import Any

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES
from ...ops.scatter import scatter
from .._common.spconv.pairs import RowPairs, conv_taps, find_pairs
from .._common.spconv.windows import Axes, padded_by_half

__all__ = [
    "get_indice_pairs_2d_backward",
    "get_indice_pairs_2d_forward",
    "get_indice_pairs_3d_backward",
    "get_indice_pairs_3d_forward",
    "indice_conv_backward",
    "indice_conv_forward",
    "indice_maxpool_backward",
    "indice_maxpool_forward",
]


def get_indice_pairs_3d_forward(
    indices: Tensor,
    batch_size: int,
    out_shape: Axes,
    spatial_shape: Axes,
    ksize: Axes,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    out_padding: Axes,
    subm: int,
    transpose: int,
) -> list[Tensor]:
    """The output's indices, the table, and each tap's number of pairs. `out_shape` follows from the rest."""
    window, placing = (ksize, stride, padding, dilation), padded_by_half if subm else None
    indices, table, counts = find_pairs(indices, spatial_shape, window, out_padding, placing, bool(transpose))
    return [indices, table.transpose(0, 1), counts]


def get_indice_pairs_3d_backward(indices: Tensor, grid: Tensor, *arguments: Any) -> list[Tensor]:
    """Despite its name it is the same call, with a scratch grid that we do not need."""
    return get_indice_pairs_3d_forward(indices, *arguments)


get_indice_pairs_2d_forward = get_indice_pairs_3d_forward
get_indice_pairs_2d_backward = get_indice_pairs_3d_backward


def _read(
    check: Checker,
    features: Tensor,
    table: Tensor,
    counts: Tensor,
    outputs: int,
    inverse: int = 0,
    subm: int = 0,
) -> RowPairs:
    """A submanifold layer takes its fullest tap to join each row to itself, even if dilation has moved it."""
    check.tensor("features", features, FLOATS, ("N", "C"))
    table = check.tensor("indice_pairs", table, INDICES, ("K", 2, "N")).transpose(0, 1)
    own_tap = int(counts.argmax()) if subm else None
    return RowPairs.read(check, table, counts, len(features), outputs, inverse=bool(inverse), own_tap=own_tap)


@torch.no_grad()
def indice_conv_forward(
    features: Tensor, filters: Tensor, table: Tensor, counts: Tensor, outputs: int, inverse: int, subm: int
) -> Tensor:
    check = Checker("indice_conv_forward")
    pairs = _read(check, features, table, counts, outputs, inverse, subm)
    return pairs.convolve(features, conv_taps(check, features, filters, len(table)))


@torch.no_grad()
def indice_conv_backward(
    features: Tensor, filters: Tensor, grad: Tensor, table: Tensor, counts: Tensor, inverse: int, subm: int
) -> list[Tensor]:
    """The gradients of the features and of the filters."""
    check = Checker("indice_conv_backward")
    taps = conv_taps(check, features, filters, len(table))
    grad = check.tensor("grad", grad, FLOATS, ("M", taps.shape[2])).contiguous()
    pairs = _read(check, features, table, counts, len(grad), inverse, subm)
    grad_filters = filters.new_zeros(filters.shape)
    grad_filters.flatten(0, -3)[: len(taps)] = pairs.weight_grad(features, grad)
    return [pairs.reversed().convolve(grad, taps.mT).to(features.dtype), grad_filters]


@torch.no_grad()
def indice_maxpool_forward(features: Tensor, table: Tensor, counts: Tensor, outputs: int) -> Tensor:
    return _read(Checker("indice_maxpool_forward"), features, table, counts, outputs).max_pool(features)


@torch.no_grad()
def indice_maxpool_backward(
    features: Tensor, out: Tensor, grad: Tensor, table: Tensor, counts: Tensor
) -> Tensor:
    """Every input that equals its window's maximum gets the whole of that gradient."""
    check = Checker("indice_maxpool_backward")
    pairs = _read(check, features, table, counts, len(out))
    check.tensor("out", out, FLOATS, ("M", features.shape[1]))
    check.tensor("grad", grad, FLOATS, out.shape)
    at_targets = pairs.reversed().at_sources
    shares = torch.where(pairs.at_sources(features) == at_targets(out), at_targets(grad), 0)
    return scatter(shares, pairs.sources, len(features), "sum")
