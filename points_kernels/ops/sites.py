"""The ops that sort and derive voxel sites. `topology` checks their arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.library import define, dynamic_size


@define("site_box(Tensor coords) -> Tensor")
def site_box(coords: Tensor) -> Tensor:
    """The lowest value of each column, and then the highest."""
    return coords.new_empty(8)


@define("sort_sites(Tensor coords, int[]? box=None) -> (Tensor, Tensor, Tensor)")
def sort_sites(coords: Tensor, box: Sequence[int] | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Validates a set. Gives its sites in stable order, the row of each, and how many are repeats.

    Knowing their `box` spares a sync.
    """
    return (
        coords.new_empty(coords.shape),
        coords.new_empty(coords.shape[0]),
        coords.new_empty((), dtype=torch.int64),
    )


@define(
    "reach_sites(Tensor coords, Tensor offsets, int[] up, int[] down, bool exact, int[]? box=None) -> Tensor"
)
def reach_sites(coords: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    """Every distinct `floor((site * up + offset) / down)`, sorted; if `exact`, only those that divide.

    Knowing a `box` that holds them spares a sync.
    """
    return coords.new_empty(dynamic_size(), 4)
