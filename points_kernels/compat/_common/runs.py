"""Runs of equal values."""

import torch
from torch import Tensor


def places_in_runs(ascending: Tensor) -> Tensor:
    """How many equal values come before each one."""
    return torch.arange(len(ascending), device=ascending.device) - torch.searchsorted(ascending, ascending)


def distinct_points(points: Tensor, batch: Tensor | None) -> tuple[Tensor, Tensor]:
    """The first row at each position in each cloud, ascending, and each row's place among those."""
    order = torch.arange(len(points), device=points.device)
    for column in points.T:  # stable, so the rows at one position stay in the order of their clouds
        order = order[column[order].argsort(stable=True)]
    ranked, starts = points[order], torch.ones_like(order, dtype=torch.bool)
    starts[1:] = (ranked[1:] != ranked[:-1]).any(1)
    if batch is not None:
        starts[1:] |= batch[order].diff() != 0
    firsts, by_row = order[starts].sort()
    return firsts, torch.empty_like(order).scatter_(0, order, by_row.argsort()[starts.cumsum(0) - 1])
