"""Merges the rows that fall on one site."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...ops.scatter import scatter
from ._enums import SparseTensorQuantizationMode as Mode

_REDUCTIONS = {Mode.UNWEIGHTED_AVERAGE: "mean", Mode.UNWEIGHTED_SUM: "sum", Mode.MAX_POOL: "max"}
MERGING_MODES = (Mode.RANDOM_SUBSAMPLE, *_REDUCTIONS)


def rows_or_zeros(features: Tensor, rows: Tensor) -> Tensor:
    """`features[rows]` in any dtype, with zeros for -1."""
    padded = torch.cat([features.new_zeros(1, features.shape[1]), features])
    return padded.index_select(0, rows + 1)


def merge(check: Checker, features: Tensor, places: Tensor, sites: int, mode: Mode) -> Tensor:
    """Row `i` goes to site `places[i]`, or nowhere if that is -1. A site that gets no row has zeros."""
    if mode in _REDUCTIONS:
        check.tensor(f"features to merge by {mode.name}", features, FLOATS, ("N", "C"))
        return scatter(features, places, sites, _REDUCTIONS[mode])
    numbers = torch.arange(len(places), device=places.device)
    firsts = places.new_full((1 + sites,), -1).scatter_reduce(
        0, places + 1, numbers, "amin", include_self=False
    )
    return rows_or_zeros(features, firsts[1:])
