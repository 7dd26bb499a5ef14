"""The finer sites that a tensor came from, to which a transposed convolution returns."""

import torch
from torch import Tensor

from .._core.checks import Triple
from .._core.torch_internals import is_eager, is_transformed
from ..topology.sites import Sites

Ancestors = dict[Triple, Sites]  # the latest set at each finer stride


def joined(first: Ancestors, second: Ancestors) -> Ancestors:
    """Those of a tensor that is made from two. Sets that differ give their union, sorted."""
    if not second:
        return first
    both = {stride: _union(sites, second[stride]) for stride, sites in first.items() if stride in second}
    return {**first, **second, **both}


def _union(first: Sites, second: Sites) -> Sites:
    if first is second:
        return first
    if (is_eager() or is_transformed()) and not first.coords.is_meta:
        return first if torch.equal(first.coords, second.coords) else _distinct(first, second)
    # A traced program cannot branch on their values, so it picks rows from both answers.
    same, distinct = _are_equal(first.coords, second.coords), _distinct(first, second).coords
    keep = torch.cat([same.expand(first.coords.shape[0]), ~same.expand(distinct.shape[0])])
    return Sites.copy_of(torch.cat([first.coords, distinct])[keep])


def _distinct(first: Sites, second: Sites) -> Sites:
    return Sites.copy_of(torch.cat([first.coords, second.coords])).merged()[0]


def _are_equal(first: Tensor, second: Tensor) -> Tensor:
    """`torch.equal` as a tensor, for row counts that need not be known."""
    surplus = first.new_full((), first.shape[0] - second.shape[0])
    return (surplus == 0) & (torch.cat([first, second]) == torch.cat([second, first])).all()
