"""Kernel maps, and the ops that build and plan them. `topology` checks their arguments and caches them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.library import define, dynamic_size

MAX_WINDOW_TAPS = 125
LISTS_SCHEMA = "Tensor sources, Tensor targets, Tensor tap_starts, Tensor source_rows, Tensor target_rows"
OPERANDS_SCHEMA = f"{LISTS_SCHEMA}, Tensor? plan, Tensor? reversed_plan"
OPERAND_COUNT = OPERANDS_SCHEMA.count("Tensor")


class KernelMap(NamedTuple):
    """Which input feeds which output, tap by tap.

    Tap `t` owns pairs `tap_starts[t]` to `tap_starts[t + 1]`. A pair holds two ranks: positions among the
    sorted sites, which `source_rows` and `target_rows` turn into feature rows. Both ranks ascend within a
    tap, so the same lists serve the backward pass. Those from `window_map` may end with spare room.

    A plan is the same pairs, arranged as the device's kernel walks them. A call without one makes its own.
    """

    sources: Tensor
    targets: Tensor
    tap_starts: Tensor
    source_rows: Tensor
    target_rows: Tensor
    plan: Tensor | None = None
    reversed_plan: Tensor | None = None
    distinct: bool = False
    """Whether it is known that no source feeds two targets at one tap, as one at duplicate sites may."""
    symmetric: bool = False
    """Whether it is known to equal its reverse, with the taps in the opposite order."""

    @staticmethod
    def identity(rows: Tensor) -> "KernelMap":
        """Joins each of `rows`, which count up from 0, to itself. Its plan is empty, and takes no work."""
        starts = torch.arange(2, device=rows.device) * rows.shape[0]
        pairs = KernelMap(rows, rows, starts, rows, rows, distinct=True, symmetric=True)
        plan = _planned(pairs, one_per_tap=True, identity=True)
        return pairs._replace(plan=plan, reversed_plan=plan)

    def lists(self) -> tuple[Tensor, ...]:
        """The arguments of `LISTS_SCHEMA`."""
        return self.sources, self.targets, self.tap_starts, self.source_rows, self.target_rows

    def operands(self) -> tuple[Tensor | None, ...]:
        """The arguments of `OPERANDS_SCHEMA`, from which `KernelMap(*operands)` makes a map again."""
        sources, targets, tap_starts, source_rows, target_rows, plan, reversed_plan, _, _ = self
        return sources, targets, tap_starts, source_rows, target_rows, plan, reversed_plan

    def reversed(self) -> "KernelMap":
        sources, targets, tap_starts, source_rows, target_rows, plan, reversed_plan, *known = self
        return KernelMap(targets, sources, tap_starts, target_rows, source_rows, reversed_plan, plan, *known)

    def planned(self, *, backward: bool) -> "KernelMap":
        """With the plans that all layers on this map can share. Those that it has are kept."""
        pairs = self
        if pairs.plan is None:
            pairs = pairs._replace(plan=_planned(pairs, one_per_tap=True))
        if backward and pairs.reversed_plan is None:
            pairs = pairs._replace(reversed_plan=_planned(pairs.reversed(), one_per_tap=pairs.distinct))
        return pairs


@define(f"plan_conv({LISTS_SCHEMA}, bool one_per_tap=False, bool identity=False) -> Tensor")
def _plan(sources: Tensor, *rest: Any) -> Tensor:
    return sources.new_empty(dynamic_size())


def _planned(pairs: KernelMap, *, one_per_tap: bool, identity: bool = False) -> Tensor:
    return _plan(*pairs.lists(), one_per_tap, identity)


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
