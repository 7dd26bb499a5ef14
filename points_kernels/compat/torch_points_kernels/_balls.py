"""Balls of unknown size, as a list of hits."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops._checks import POSITIONS, Checker
from ...ops.search import radius_search


class Hits(NamedTuple):
    """Ball after ball."""

    counts: Tensor
    idx: Tensor
    dist2: Tensor

    def width(self) -> int:
        """The size of the fullest ball, but at least 1."""
        return max(int(self.counts.max()), 1) if len(self.counts) else 1

    def balls(self) -> Tensor:
        return torch.repeat_interleave(self.counts)

    def first(self, limit: int, keys: Tensor) -> "Hits":
        """Up to `limit` hits of each ball, by ascending key."""
        order = keys.argsort(stable=True)
        balls, places = self.balls()[order].sort(stable=True)
        kept = order[places][
            torch.arange(len(balls), device=balls.device) - torch.searchsorted(balls, balls) < limit
        ]
        return Hits(self.counts.clamp(max=limit), self.idx[kept], self.dist2[kept])

    def table(self, width: int) -> tuple[Tensor, Tensor]:
        """`[balls, width]`, padded with -1."""
        filled = torch.arange(width, device=self.counts.device) < self.counts[:, None]
        idx, dist2 = (hits.new_full(filled.shape, -1).masked_scatter_(filled, hits) for hits in self[1:])
        return idx, dist2


def find_hits(x: Tensor, y: Tensor, radius: float, batch_x: Tensor | None, batch_y: Tensor | None) -> Hits:
    """Dense clouds are searched one after another, with indices local to each."""
    check = Checker("ball_query")
    dense = check.tensor("support", x, POSITIONS, ("B", "N", 3), ("N", 3)).dim() == 3
    check.tensor("queries", y, POSITIONS, (*x.shape[:-2], "M", 3))
    if dense:
        batch_x, batch_y = (
            torch.arange(len(x), device=x.device).repeat_interleave(p.shape[1]) for p in (x, y)
        )
    offsets, idx, dist2 = radius_search(
        x.flatten(0, -2), y.flatten(0, -2), radius, batch_x=batch_x, batch_y=batch_y
    )
    return Hits(offsets.diff(), idx % x.shape[1] if dense else idx, dist2.float())
