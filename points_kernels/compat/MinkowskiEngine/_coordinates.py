"""A set of coordinates, as a view of native sites."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import gcd
from operator import floordiv, mod, mul
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker, Triple
from ...ops.kernel_map import KernelMap
from ...topology.kernel import ONES, BoxKernel, Kernel
from ...topology.sites import Sites
from ._axes import each_axis, library_axes, library_columns, native_axes, native_columns
from ._kernels import Window, mirrored

_INT32 = torch.iinfo(torch.int32)


def floored(check: Checker, coordinates: Tensor) -> Tensor:
    """Rounds the coordinates down to int32, which they must fit."""
    if coordinates.dtype == torch.int32:
        return coordinates
    cells = coordinates.detach().double().floor()
    fits = (cells >= _INT32.min) & (cells <= _INT32.max)
    check.contents(fits, "coordinates must be finite and fit int32", lambda: float(cells[~fits][0]))
    return cells.int()


def in_cells(points: Tensor, stride: Triple) -> Tensor:
    """The library's `[N, 1 + D]` points, as float64 `[N, 4]` in units of `stride`, with whole batch ids."""
    points = native_columns(points.detach().double())
    return torch.cat([points[:, :1].round(), points[:, 1:] / points.new_tensor(stride)], 1)


@dataclass(frozen=True, eq=False)
class CoordinateSet:
    """Distinct coordinates, which are `sites` times `unit`. The triples are on the native axes."""

    sites: Sites
    unit: Triple
    """A divisor of `stride`: all of it, unless a caller gave coordinates between its multiples."""
    stride: Triple
    ndim: int

    @staticmethod
    def of(check: Checker, coordinates: Tensor, tensor_stride: Sequence[int]) -> "Merge":
        """The distinct rows of a caller's int32 `[N, 1 + D]` coordinates."""
        coords, stride = native_columns(coordinates), native_axes(tensor_stride)
        unit = ONES
        if stride != ONES and 0 not in stride:
            spacing = coords.new_tensor((1, *stride))
            if not (coords % spacing).any():
                coords, unit = coords // spacing, stride
        return _merge(check, coords, unit, stride, len(tensor_stride))

    @staticmethod
    def of_points(check: Checker, points: Tensor, tensor_stride: Sequence[int]) -> "Merge":
        """The cells that hold float `[N, 1 + D]` points."""
        stride = native_axes(tensor_stride)
        return _merge(check, floored(check, in_cells(points, stride)), stride, stride, len(tensor_stride))

    @staticmethod
    def union(check: Checker, parts: Sequence["CoordinateSet"]) -> "Merge":
        """The distinct coordinates among the rows of all `parts`, taken one after another."""
        unit = reduce(lambda a, b: each_axis(gcd, a, b), (part.unit for part in parts))
        stride = reduce(lambda a, b: each_axis(min, a, b), (part.stride for part in parts))
        coords = torch.cat([part.sites_in(unit).coords for part in parts])
        return _merge(check, coords, unit, stride, parts[0].ndim)

    def __len__(self) -> int:
        return self.sites.coords.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the maps, which are built again on demand."""
        return _restored, (self.sites.coords, self.unit, self.stride, self.ndim)

    def tensor_stride(self) -> tuple[int, ...]:
        return library_axes(self.stride, self.ndim)

    def coordinates(self) -> Tensor:
        """A new int32 `[N, 1 + D]`."""
        coords = self.sites.coords
        if self.unit != ONES:
            coords = coords * coords.new_tensor((1, *self.unit))
        return library_columns(coords, self.ndim)

    def sites_in(self, unit: Triple) -> Sites:
        return self.sites.scaled(each_axis(floordiv, self.unit, unit))

    def selected(self, rows: Tensor) -> "CoordinateSet":
        return CoordinateSet(Sites.copy_of(self.sites.coords[rows]), self.unit, self.stride, self.ndim)

    def coarser_stride(self, check: Checker, factor: Triple) -> Triple:
        return check.integers("tensor_stride * stride", each_axis(mul, self._step(check), factor), 1)

    def finer_stride(self, check: Checker, factor: Triple) -> Triple:
        if any(each_axis(mod, self._step(check), factor)):
            raise RuntimeError(
                f"{check.op}: stride must divide the input's tensor stride, {list(self.tensor_stride())};"
                f" got {list(library_axes(factor, self.ndim))}"
            )
        return each_axis(floordiv, self.stride, factor)

    def downsampled(self, stride: Triple) -> "CoordinateSet":
        """Floored to a coarser tensor stride."""
        sites = self.sites.downsampled(each_axis(floordiv, stride, self.unit))
        return CoordinateSet(sites, stride, stride, self.ndim)

    def expanded(self, check: Checker, window: Window, stride: Triple) -> "CoordinateSet":
        """Every coordinate plus an offset that is a multiple of the coarser `stride`."""
        kernel = _kernel(check, window, self.unit, self.stride, stride, stride)
        # A native kernel reaches the sites that would read an input, which lie at minus each offset.
        return self._grown(check, self.sites.expanded(mirrored(kernel)), stride, stride)

    def generated(self, check: Checker, window: Window, stride: Triple) -> "CoordinateSet":
        """Every coordinate plus an offset, at the finer `stride`."""
        unit = each_axis(gcd, self.unit, stride)
        kernel = _kernel(check, window, unit, stride, self.unit, self.stride)
        return self._grown(check, self.sites.expanded(kernel, transposed=True), unit, stride)

    def kernel_map(
        self, check: Checker, target: "CoordinateSet", window: Window, transposed: bool, planned: bool = True
    ) -> KernelMap:
        fine, coarse = (target, self) if transposed else (self, target)
        unit = each_axis(gcd, fine.unit, coarse.unit)
        kernel = _kernel(check, window, unit, fine._step(check), coarse.unit, coarse.stride)
        sets = fine.sites_in(unit), coarse.sites
        start, end = sets[::-1] if transposed else sets
        return start.kernel_map(end, kernel, transposed=transposed, planned=planned)

    def rows_around(self, check: Checker, points: Tensor, reach: int) -> Tensor:
        """`[M, reach ** 3]`: the rows at each point's cell and those after it, last native axis fastest.

        An absent row is -1, and so is every row of a point that lies in no cell.
        """
        cells = in_cells(points, self._step(check)).floor()
        if not len(self):
            return cells.new_full((len(cells), reach**3), -1, dtype=torch.int64)
        # Far points are set aside, since they would stretch the queries' bounding box beyond its limit.
        step = each_axis(floordiv, self.stride, self.unit)
        own = self.sites.coords.div(cells.new_tensor((1, *step)), rounding_mode="floor")
        least = own.amin(0) - own.new_tensor((0, 1, 1, 1))
        valid = ((cells >= least) & (cells <= own.amax(0))).all(1, keepdim=True)
        kernel = BoxKernel((reach, reach, reach), step, (0, 0, 0), step)
        rows = self.sites.rows_under(Sites.copy_of(torch.where(valid, cells, own[0])), kernel)
        return torch.where(valid, rows, -1)

    def rows_of_clouds(self, batch: Tensor) -> Tensor:
        """For a set with one row for each cloud: the row of each batch id, or -1."""
        sites, rows = self.sites.order()
        ids, batch = pad(sites[:, 0], (0, 1), value=-1), batch.round().int().contiguous()
        ranks = torch.searchsorted(ids[:-1], batch)
        return torch.where(ids[ranks] == batch, pad(rows, (0, 1), value=-1)[ranks], -1).long()

    def _grown(self, check: Checker, sites: Sites, unit: Triple, stride: Triple) -> "CoordinateSet":
        if unit != ONES:  # the sites fit int32, but their multiples may not
            floored(check, sites.coords[:, 1:].double() * sites.coords.new_tensor(unit))
        return CoordinateSet(sites, unit, stride, self.ndim)

    def _step(self, check: Checker) -> Triple:
        if 0 in self.stride:
            raise check.error("a globally pooled tensor has tensor stride 0, and so no neighbouring sites")
        return self.stride


# The distinct coordinates in first-row order, those first rows, and each given row's place among them.
Merge = tuple[CoordinateSet, Tensor, Tensor]


def _merge(check: Checker, coords: Tensor, unit: Triple, stride: Triple, ndim: int) -> Merge:
    sites = Sites.from_coords(check, coords)
    firsts, inverse = sites.first_occurrences()
    if len(firsts) < len(coords):
        sites = Sites.copy_of(coords[firsts])
    return CoordinateSet(sites, unit, stride, ndim), firsts, inverse


def _restored(coords: Tensor, unit: Triple, stride: Triple, ndim: int) -> CoordinateSet:
    return CoordinateSet(Sites.copy_of(coords), unit, stride, ndim)


def _kernel(
    check: Checker, window: Window, unit: Triple, stride: Triple, coarse_unit: Triple, coarse_stride: Triple
) -> Kernel:
    """The native kernel that leads from fine sites of that `unit` and tensor `stride` to coarse ones."""
    spacing = each_axis(floordiv, coarse_unit, unit)
    if window.whole_cell:
        return BoxKernel.checked(check, each_axis(floordiv, coarse_stride, unit), spacing, (0, 0, 0), ONES)
    return window.kernel(check, each_axis(floordiv, stride, unit), spacing)
