"""What layers leave in a tensor's `cmaps` and `kmaps`.

Callers graft those two dictionaries onto new tensors, so they carry all that upsampling needs. The kernel
maps themselves stay with the native sites.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Checker, Triple
from ..._core.dtypes import INTEGERS
from ...topology.kernel import BoxKernel
from .._common.coords import CoordsBinding
from .dialect import dialect_of

Range = tuple[int, ...]


class Grid(NamedTuple):
    """Where a tensor's rows lie."""

    binding: CoordsBinding
    stride: Triple
    spatial_range: Range | None


class ForwardLayer(NamedTuple):
    """What a transposed layer needs of the layer that it undoes."""

    input: Grid
    kernel: BoxKernel


class Caches:
    """Typed access to the dictionaries of one tensor."""

    def __init__(self, x: object) -> None:
        self._dialect = dialect_of(x)
        self._cmaps, self._kmaps = self._dialect.caches(x)

    def bind(self, coords: Tensor, stride: Triple) -> CoordsBinding:
        """The binding that is cached for that stride, unless `coords` have changed."""
        binding = CoordsBinding.of(coords, self._dialect.coords_format(stride), self._kmaps.get(stride))
        self._kmaps[stride] = binding
        return binding

    def store_grid(self, grid: Grid, coords: Tensor) -> None:
        self._cmaps[grid.stride] = (coords, grid.spatial_range) if self._dialect.ranges_in_cmaps else coords
        self._kmaps[grid.stride] = grid.binding

    def grid_at(self, check: Checker, stride: Triple, device: torch.device) -> Grid:
        """The grid at that stride in `cmaps`, which the caller may have filled."""
        if stride not in self._cmaps:
            raise check.error(
                f"a transposed layer needs the coordinates at stride {stride}, but the input's cmaps hold"
                f" only {sorted(self._cmaps)}. Give it the caches of a tensor that was downsampled from there"
            )
        entry = self._cmaps[stride]
        coords, spatial_range = entry if isinstance(entry, tuple) else (entry, None)
        # A new checker, since the cached coordinates may be on another device than the features.
        coords = Checker(check.op).tensor(f"cmaps[{stride}]", coords, INTEGERS, ("N", 4))
        return Grid(self.bind(coords.to(device), stride), stride, spatial_range)

    def store_layer(self, layer: ForwardLayer) -> None:
        self._kmaps[layer.input.stride, layer.kernel.size, layer.kernel.stride] = layer

    def layer_from(self, stride: Triple, kernel: BoxKernel) -> ForwardLayer | None:
        """The latest layer of that kernel's size and stride, whose input had `stride`."""
        return self._kmaps.get((stride, kernel.size, kernel.stride))
