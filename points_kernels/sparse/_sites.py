"""A coordinate set, with the sets and kernel maps derived from it."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..ops._checks import Triple
from ..ops.conv import KernelMap
from ..ops.sites import kernel_map, reach_sites, sort_sites
from ._geometry import ONES, Geometry

_T = TypeVar("_T")


def _reusable() -> AbstractContextManager[Any]:
    """Tensors made inside can be saved for backward later, even if inference mode is on now."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)


def with_plans(pairs: KernelMap) -> KernelMap:
    """Adds the plans that a layer needs now. A map built for evaluation may later serve training."""
    backward = torch.is_grad_enabled()
    with _reusable():
        return pairs.planned(backward=backward)


class Order(NamedTuple):
    sites: Tensor
    """The coordinates, sorted."""
    rows: Tensor
    """The row that each of them came from."""


class Sites:
    """Owns its `coords`, which nothing else may change.

    References run only from a set to those derived from it, so reference counting alone frees them all.
    """

    def __init__(self, coords: Tensor, *, sorted_and_distinct: bool = False) -> None:
        self.coords = coords
        self._sorted_and_distinct = sorted_and_distinct
        self._leaf: Tensor | None = None
        self._unreported_duplicates: Tensor | None = None
        self._cache: dict[tuple[Any, ...], Any] = {}
        self._maps_onto_others: weakref.WeakKeyDictionary[Sites, dict[Geometry, KernelMap]] | None = None

    @staticmethod
    def copy_of(coords: Tensor, device: torch.device | None = None, non_blocking: bool = False) -> "Sites":
        with _reusable():
            return Sites(
                coords.to(device, torch.int32, non_blocking, copy=True, memory_format=torch.contiguous_format)
            )

    def leaf(self) -> Tensor:
        """A copy of `coords`: the same one until it is edited, since export tracks inputs by identity."""
        if torch.compiler.is_compiling():
            return self.coords.clone()
        if self._leaf is None or self._leaf._version:
            with _reusable():
                self._leaf = self.coords.clone()
        return self._leaf

    def order(self) -> Order:
        """Sorts the set, and so validates it, on first use."""
        return self._cached(("order",), self._sort)

    def convolve(self, geometry: Geometry, *, transposed: bool, grow: bool) -> tuple["Sites", KernelMap]:
        """The output sites and map of a convolution that makes its own sites."""
        if grow:
            target = self._grown(geometry, transposed)
        else:
            target = self if geometry.stride == ONES else self._downsampled(geometry.stride)
        key = ("map", geometry, transposed, grow)
        return target, self._cached(key, lambda: self._build_map(target, geometry, transposed), with_plans)

    def transposed_onto(self, target: "Sites", geometry: Geometry) -> KernelMap:
        """The map onto an existing set. It is kept for as long as both sets live."""
        if torch.compiler.is_compiling():  # weak references do not trace
            return self._build_map(target, geometry, True)
        if self._maps_onto_others is None:
            self._maps_onto_others = weakref.WeakKeyDictionary()
        maps = self._maps_onto_others.setdefault(target, {})
        if geometry not in maps:
            maps[geometry] = self._build_map(target, geometry, True)
        maps[geometry] = with_plans(maps[geometry])
        return maps[geometry]

    def merged(self) -> tuple["Sites", Tensor]:
        """The distinct sites, sorted, and each row's place among them."""
        return self._downsampled(ONES), self._by_row(self._run_starts().cumsum(0) - 1)

    def ranks(self) -> Tensor:
        """Each row's place in the sorted order."""
        return self._by_row(self._row_numbers())

    def first_at_site(self) -> Tensor:
        """Whether each row is the one that is read at its site."""
        firsts = self._by_row(self._run_starts())
        self._report_duplicates()
        return firsts

    def tensors(self) -> Iterator[Tensor]:
        """Every tensor that this set keeps, those of its maps and derived sets included."""
        maps_onto_others = list(self._maps_onto_others.values()) if self._maps_onto_others else []
        kept = self.coords, self._leaf, self._unreported_duplicates, self._cache, maps_onto_others
        for part in tree_leaves(kept):
            if isinstance(part, Sites):
                yield from part.tensors()
            elif part is not None:
                yield part

    def _cached(
        self, key: tuple[Any, ...], build: Callable[[], _T], complete: Callable[[_T], _T] | None = None
    ) -> _T:
        if key not in self._cache and torch.compiler.is_compiling() and not torch.is_grad_enabled():
            # Compiled code cannot leave inference mode, so training must not reuse what it makes.
            key = (*key, "evaluation")
        if key not in self._cache:
            self._cache[key] = build()
        elif complete is not None:
            self._cache[key] = complete(self._cache[key])
        return self._cache[key]

    def _sort(self) -> Order:
        with _reusable():
            if self._sorted_and_distinct:
                return Order(self.coords, self._row_numbers())
            sites, rows, self._unreported_duplicates = sort_sites(self.coords)
        return Order(sites, rows)

    def _run_starts(self) -> Tensor:
        sites, ranks = self.order().sites, self._row_numbers()
        # Slicing or rolling would branch on a row count that tracing may not know.
        return (sites != sites[ranks - 1]).any(1) | (ranks == 0)

    def _by_row(self, by_rank: Tensor) -> Tensor:
        return torch.empty_like(by_rank).index_put_((self.order().rows,), by_rank)

    def _row_numbers(self) -> Tensor:
        return torch.arange(self.coords.shape[0], dtype=torch.int32, device=self.coords.device)

    def _downsampled(self, stride: Triple) -> "Sites":
        def build() -> Sites:
            with _reusable():
                coords = reach_sites(self.order().sites, self.coords.new_zeros(1, 3), ONES, stride, False)
            return Sites(coords, sorted_and_distinct=True)

        return self._cached(("downsampled", stride), build)

    def _grown(self, geometry: Geometry, transposed: bool) -> "Sites":
        return self._cached(("grown", geometry, transposed), lambda: self._grow(geometry, transposed))

    def _grow(self, geometry: Geometry, transposed: bool) -> "Sites":
        coords = self.order().sites
        with _reusable():
            for axis in range(3):  # axis by axis, candidates number rows x size rather than rows x taps
                factor = geometry.along(axis)
                offsets = factor.offsets(coords.device)
                if transposed:
                    coords = reach_sites(coords, offsets, factor.stride, ONES, True)
                else:
                    coords = reach_sites(coords, -offsets, ONES, factor.stride, True)
        return Sites(coords, sorted_and_distinct=True)

    def _build_map(self, target: "Sites", geometry: Geometry, transposed: bool) -> KernelMap:
        with _reusable():
            pairs = self.pair_with(target, geometry, transposed)
        return with_plans(pairs)

    def pair_with(self, target: "Sites", geometry: Geometry, transposed: bool) -> KernelMap:
        """A fresh map, without plans."""
        if target is self and geometry.is_pointwise():  # row by row, duplicates or not
            rows = self._row_numbers()
            return KernelMap(rows, rows, torch.arange(2, device=rows.device) * rows.shape[0], rows, rows)
        fine, coarse = (target.order(), self.order()) if transposed else (self.order(), target.order())
        self._report_duplicates()
        offsets = geometry.offsets(self.coords.device)
        sources, targets, starts = kernel_map(fine.sites, coarse.sites, offsets, geometry.stride, transposed)
        pairs = KernelMap(sources, targets, starts, fine.rows, coarse.rows)
        return pairs.reversed() if transposed else pairs

    def _report_duplicates(self) -> None:
        if torch.compiler.is_compiling():
            return
        duplicates, self._unreported_duplicates = self._unreported_duplicates, None
        if duplicates is not None and (count := int(duplicates)):
            warnings.warn(
                f"A sparse tensor has {count} duplicate coordinates; only the first row at each site is read."
                " Keep one row per voxel when making it, as voxelize() and sparse_quantize() do, or call"
                " coalesce() on a points_kernels.sparse.SparseTensor.",
                stacklevel=6,
            )
