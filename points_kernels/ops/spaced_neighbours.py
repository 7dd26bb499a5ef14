"""Thins whole balls to a table, from their nearest point to their edge."""

import torch
from torch import Tensor

from .._core.library import define
from .search import NeighbourLists, Neighbours


@define("spaced_neighbours(Tensor offsets, Tensor idx, Tensor dist2, SymInt nsample) -> (Tensor, Tensor)")
def _spaced_neighbours(offsets: Tensor, idx: Tensor, dist2: Tensor, nsample: int) -> tuple[Tensor, Tensor]:
    shape = offsets.shape[0] - 1, nsample
    return idx.new_empty(shape), dist2.new_empty(shape)


def spaced_neighbours(lists: NeighbourLists, nsample: int) -> Neighbours:
    """`[M, nsample]` of a radius search's hits, nearest first, and then -1. Distances are ranked as float32.

    Of `n > nsample` hits, slot `j` gets the one of rank `int(j * (n / nsample))`. A tie goes to the earlier.
    """
    dist2 = lists.dist2.detach().to(torch.float32)
    return Neighbours(*_spaced_neighbours(lists.offsets, lists.idx, dist2, nsample))
