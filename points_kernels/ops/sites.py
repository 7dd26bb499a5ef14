"""The ops that sort, derive and pair voxel sites. `sparse` checks their arguments."""

import torch
from torch import Tensor

from ._library import define, dynamic_size


@define("sort_sites(Tensor coords) -> (Tensor, Tensor, Tensor)")
def sort_sites(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Validates a set. Gives its sites in stable order, the row of each, and how many are repeats."""
    return (
        coords.new_empty(coords.shape),
        coords.new_empty(coords.shape[0]),
        coords.new_empty((), dtype=torch.int64),
    )


@define("reach_sites(Tensor coords, Tensor offsets, int[] up, int[] down, bool exact) -> Tensor")
def reach_sites(coords: Tensor, offsets: Tensor, up: list[int], down: list[int], exact: bool) -> Tensor:
    """Every distinct `floor((site * up + offset) / down)`, sorted; if `exact`, only those that divide."""
    return coords.new_empty(dynamic_size(), 4)


@define(
    "kernel_map(Tensor fine, Tensor coarse, Tensor offsets, int[] stride, bool transposed)"
    " -> (Tensor, Tensor, Tensor)"
)
def kernel_map(
    fine: Tensor, coarse: Tensor, offsets: Tensor, stride: list[int], transposed: bool
) -> tuple[Tensor, ...]:
    """Pairs sorted sites where `fine == coarse * stride + offset`.

    Gives the pairs' ranks in `fine`, their ranks in `coarse`, and where each offset's pairs start.
    """
    pairs = dynamic_size()
    return (
        fine.new_empty(pairs),
        fine.new_empty(pairs),
        fine.new_empty(offsets.shape[0] + 1, dtype=torch.int64),
    )
