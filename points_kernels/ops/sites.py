"""The ops that sort, derive and pair voxel sites. `sparse` checks their arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.library import define, dynamic_size

MAX_WINDOW_TAPS = 31


@define("site_box(Tensor coords) -> Tensor")
def site_box(coords: Tensor) -> Tensor:
    """The lowest value of each column, and then the highest."""
    return coords.new_empty(8)


@define("sort_sites(Tensor coords, int[] box=[]) -> (Tensor, Tensor, Tensor)")
def sort_sites(coords: Tensor, box: Sequence[int] = ()) -> tuple[Tensor, Tensor, Tensor]:
    """Validates a set. Gives its sites in stable order, the row of each, and how many are repeats.

    Knowing their `box` spares a sync.
    """
    return (
        coords.new_empty(coords.shape),
        coords.new_empty(coords.shape[0]),
        coords.new_empty((), dtype=torch.int64),
    )


@define(
    "reach_sites(Tensor coords, Tensor offsets, int[] up, int[] down, bool exact, int[] box=[]) -> Tensor"
)
def reach_sites(coords: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    """Every distinct `floor((site * up + offset) / down)`, sorted; if `exact`, only those that divide.

    Knowing a `box` that holds them spares a sync.
    """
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


@define(
    "window_map(Tensor fine, Tensor fine_rows, Tensor coarse, Tensor coarse_rows, int[] size, int[] stride,"
    " int[] padding, int[] dilation) -> (Tensor, Tensor, Tensor, Tensor)"
)
def window_map(
    fine: Tensor, fine_rows: Tensor, coarse: Tensor, coarse_rows: Tensor, size: list[int], *window: list[int]
) -> tuple[Tensor, ...]:
    """As `kernel_map`, for up to `MAX_WINDOW_TAPS` taps, and then the plan from fine to coarse.

    The lists of pairs may end with spare room, which spares a sync.
    """
    room = dynamic_size()
    starts = fine.new_empty(size[0] * size[1] * size[2] + 1, dtype=torch.int64)
    return fine.new_empty(room), fine.new_empty(room), starts, fine.new_empty(dynamic_size())
