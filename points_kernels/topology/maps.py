"""Builds a kernel map and its plans. Ask `Sites.kernel_map` for one, which caches them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.kernel_map import MAX_WINDOW_TAPS, KernelMap, kernel_map, window_map
from .caching import reusable
from .kernel import BoxKernel, Kernel


class Order(NamedTuple):
    sites: Tensor
    """The coordinates, sorted."""
    rows: Tensor
    """The row that each of them came from."""


def find_pairs(source: Order, target: Order, kernel: Kernel, *, transposed: bool, planned: bool) -> KernelMap:
    """A map that is to be `planned` may come with its plan, and with spare room at the end of its lists."""
    fine, coarse = (target, source) if transposed else (source, target)
    if planned and not transposed and isinstance(kernel, BoxKernel) and kernel.taps() <= MAX_WINDOW_TAPS:
        sources, targets, starts, plan = window_map(*fine, *coarse, *kernel)
    else:
        offsets, plan = kernel.offsets(fine.sites.device), None
        sources, targets, starts = kernel_map(fine.sites, coarse.sites, offsets, kernel.stride, transposed)
    pairs = KernelMap(sources, targets, starts, fine.rows, coarse.rows, plan)
    return pairs.reversed() if transposed else pairs


def shapes_only(source_rows: Tensor, target_rows: Tensor, kernel: Kernel) -> KernelMap:
    """For meta tensors, which have no pairs to find."""
    empty = source_rows.new_empty(0)
    starts = empty.new_empty(kernel.taps() + 1, dtype=torch.int64)
    return KernelMap(empty, empty, starts, source_rows, target_rows, plan=empty, reversed_plan=empty)


def with_plans(pairs: KernelMap) -> KernelMap:
    """Adds the plans that a layer needs now. A map built for evaluation may later serve training."""
    # In eager mode, a symmetric map's own plan serves its backward pass.
    backward = torch.is_grad_enabled() and (not pairs.symmetric or torch.compiler.is_compiling())
    if pairs.plan is not None and (pairs.reversed_plan is not None or not backward):
        return pairs
    with reusable():
        return pairs.planned(backward=backward)
