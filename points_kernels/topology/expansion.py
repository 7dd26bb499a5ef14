"""Finds every site that a kernel reaches. Ask `Sites.expanded`, which caches them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch import Tensor

from .._core.checks import MAX_ROWS
from .._core.torch_internals import is_eager
from ..ops.sites import reach_sites
from .caching import reusable
from .kernel import ONES, BoxKernel, Kernel


def expand(sites: Tensor, kernel: Kernel, transposed: bool) -> Tensor:
    """From sorted sites, to sorted and distinct ones."""
    room = _room_to_expand(len(sites), kernel, transposed) if is_eager() else nullcontext()
    with room, reusable():
        for factor in kernel.factors():
            offsets = factor.offsets(sites.device)
            if transposed:
                sites = reach_sites(sites, offsets, factor.stride, ONES, True)
            else:
                sites = reach_sites(sites, -offsets, ONES, factor.stride, True)
    return sites


@contextmanager
def _room_to_expand(rows: int, kernel: Kernel, transposed: bool) -> Iterator[None]:
    """Refuses a map that is too large before its sites are made, which would take gigabytes already."""
    pairs = rows * kernel.taps() // (1 if transposed else math.prod(kernel.stride))
    size = kernel.size if isinstance(kernel, BoxKernel) else kernel.taps()
    need = f"growing {rows} voxels by a kernel of size {size} would take about {pairs} pairs"
    remedy = (
        "use a smaller kernel, or keep to existing sites (no expand=True, and target= for generative=True)"
    )
    if pairs > MAX_ROWS:
        raise ValueError(f"sparse convolution: {need}, over the limit of {MAX_ROWS}; {remedy}")
    try:
        yield
    except MemoryError:
        raise MemoryError(f"sparse convolution: out of memory, since {need}; {remedy}") from None
