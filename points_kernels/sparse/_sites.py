"""A coordinate set, with the sets and kernel maps derived from it."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._core.checks import MAX_ROWS, Triple
from .._core.torch_internals import is_eager, is_transformed, outside_transforms, unwrapped
from ..ops.conv import KernelMap
from ..ops.sites import MAX_WINDOW_TAPS, kernel_map, reach_sites, site_box, sort_sites, window_map
from ._geometry import ONES, Geometry

_T = TypeVar("_T")
Key = tuple[Any, ...]
Maps = dict[Key, KernelMap]  # by geometry and direction
Box = tuple[int, ...]  # a lowest site and then a highest, or nothing where it is not known


def _reusable() -> AbstractContextManager[Any]:
    """Tensors made inside can serve any later call, even if inference mode or a transform is on now."""
    if is_transformed():
        return outside_transforms()
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)


def _with_plans(pairs: KernelMap) -> KernelMap:
    """Adds the plans that a layer needs now. A map built for evaluation may later serve training."""
    # In eager mode, a symmetric map's own plan serves its backward pass.
    backward = torch.is_grad_enabled() and (not pairs.symmetric or torch.compiler.is_compiling())
    if pairs.plan is not None and (pairs.reversed_plan is not None or not backward):
        return pairs
    with _reusable():
        return pairs.planned(backward=backward)


def _key_in(cache: Mapping[Key, Any], key: Key) -> Key:
    """Compiled code cannot leave inference mode, so training must not reuse what it makes in evaluation."""
    if key not in cache and torch.compiler.is_compiling() and not torch.is_grad_enabled():
        return (*key, "evaluation")
    return key


@contextmanager
def _room_to_grow(rows: int, geometry: Geometry, transposed: bool) -> Iterator[None]:
    """Refuses a map that is too large before its sites are made, which would take gigabytes already."""
    pairs = rows * geometry.taps() // (1 if transposed else math.prod(geometry.stride))
    need = f"growing {rows} voxels by a kernel of size {geometry.size} would take about {pairs} pairs"
    remedy = (
        "use a smaller kernel, or keep to existing sites (no expand=True, and target= for generative=True)"
    )
    if pairs > MAX_ROWS:
        raise ValueError(f"sparse convolution: {need}, over the limit of {MAX_ROWS}; {remedy}")
    try:
        yield
    except MemoryError:
        raise MemoryError(f"sparse convolution: out of memory, since {need}; {remedy}") from None


class Order(NamedTuple):
    sites: Tensor
    """The coordinates, sorted."""
    rows: Tensor
    """The row that each of them came from."""


class Sites:
    """Owns its `coords`, which nothing else may change.

    References run only from a set to those derived from it, so reference counting alone frees them all.
    """

    def __init__(self, coords: Tensor, *, sorted_and_distinct: bool = False, box: Box = ()) -> None:
        self.coords = unwrapped(coords)
        self._box = box
        self._sorted_and_distinct = sorted_and_distinct
        self._leaf: Tensor | None = None
        self._unreported_duplicates: Tensor | None = None
        self._distinct = True if sorted_and_distinct else None
        self._cache: dict[Key, Any] = {}
        self._derived: list[tuple[Sites, Maps]] = []  # the sets made from this one, with the maps onto them
        self._maps_onto_itself: Maps = {}
        self._maps_onto_others: weakref.WeakKeyDictionary[Sites, Maps] | None = None

    @staticmethod
    def copy_of(coords: Tensor, device: torch.device | None = None, non_blocking: bool = False) -> "Sites":
        coords = unwrapped(coords)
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
        return target, self.map_onto(target, geometry, transposed=transposed)

    def map_onto(self, target: "Sites", geometry: Geometry, *, transposed: bool) -> KernelMap:
        """A kernel map with its plans, kept for as long as both sets live."""
        # Without duplicates, a transposed map is the reverse of the plain one, which usually exists already.
        reverse = transposed and not geometry.is_pointwise() and self._is_distinct() and target._is_distinct()
        start, end = (target, self) if reverse else (self, target)
        transposed = transposed and not reverse
        maps = start._maps_onto(end)
        key = _key_in(maps, (geometry, transposed))
        pairs = maps.get(key) or start._build_map(end, geometry, transposed)
        pairs = _with_plans(pairs.reversed()).reversed() if reverse else _with_plans(pairs)
        maps[key] = pairs
        return pairs.reversed() if reverse else pairs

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
        maps = self._maps_onto_itself, [maps for _, maps in self._derived], maps_onto_others
        kept = self.coords, self._leaf, self._unreported_duplicates, self._cache, maps
        for part in tree_leaves(kept):
            if isinstance(part, Sites):
                yield from part.tensors()
            elif isinstance(part, Tensor):
                yield part

    def _cached(self, key: Key, build: Callable[[], _T]) -> _T:
        key = _key_in(self._cache, key)
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def _known_box(self) -> Box:
        """Eager code reads it once, and derives those of the coarser sets."""
        if not is_eager() or self.coords.is_meta:
            return ()
        if not self._box:
            self._box = tuple(site_box(self.coords).tolist())
        return self._box

    def _derive(self, coords: Tensor, box: Box = ()) -> "Sites":
        derived = Sites(coords, sorted_and_distinct=True, box=box)
        self._derived.append((derived, {}))
        return derived

    def _maps_onto(self, target: "Sites") -> Maps:
        if target is self:
            return self._maps_onto_itself
        for derived, maps in self._derived:
            if target is derived:
                return maps
        if torch.compiler.is_compiling():  # weak references do not trace
            return {}
        if self._maps_onto_others is None:
            self._maps_onto_others = weakref.WeakKeyDictionary()
        return self._maps_onto_others.setdefault(target, {})

    def _is_distinct(self) -> bool:
        """Whether it is known that no site repeats. Eager code finds out, with one sync."""
        if self._distinct is None and not (torch.compiler.is_compiling() or self.coords.is_meta):
            self.order()
            if self._unreported_duplicates is not None:
                self._distinct = int(self._unreported_duplicates) == 0
        return bool(self._distinct)

    def _sort(self) -> Order:
        with _reusable():
            if self._sorted_and_distinct:
                return Order(self.coords, self._row_numbers())
            sites, rows, self._unreported_duplicates = sort_sites(self.coords, self._known_box())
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
            box = tuple(edge // step for edge, step in zip(self._known_box(), (1, *stride) * 2, strict=False))
            with _reusable():
                no_offset = self.coords.new_zeros(1, 3)
                return self._derive(reach_sites(self.order().sites, no_offset, ONES, stride, False, box), box)

        return self._cached(("downsampled", stride), build)

    def _grown(self, geometry: Geometry, transposed: bool) -> "Sites":
        return self._cached(("grown", geometry, transposed), lambda: self._grow(geometry, transposed))

    def _grow(self, geometry: Geometry, transposed: bool) -> "Sites":
        coords = self.order().sites
        room = _room_to_grow(len(coords), geometry, transposed) if is_eager() else nullcontext()
        with room, _reusable():
            for axis in range(3):  # axis by axis, candidates number rows x size rather than rows x taps
                factor = geometry.along(axis)
                offsets = factor.offsets(coords.device)
                if transposed:
                    coords = reach_sites(coords, offsets, factor.stride, ONES, True)
                else:
                    coords = reach_sites(coords, -offsets, ONES, factor.stride, True)
        return self._derive(coords)

    def _build_map(self, target: "Sites", geometry: Geometry, transposed: bool) -> KernelMap:
        with _reusable():
            if self.coords.is_meta:  # which has no pairs to find, and only shapes to give
                none, rows = self.coords.new_empty(0), (self._row_numbers(), target._row_numbers())
                starts = none.new_empty(geometry.taps() + 1, dtype=torch.int64)
                return KernelMap(none, none, starts, *rows, none, none)
            if target is self and geometry.is_pointwise():  # row by row, duplicates or not
                return KernelMap.identity(
                    self.order().rows if self._sorted_and_distinct else self._row_numbers()
                )
            return self.pair_with(target, geometry, transposed, planned=True)

    def pair_with(
        self, target: "Sites", geometry: Geometry, transposed: bool, *, planned: bool = False
    ) -> KernelMap:
        """A fresh map. One that is to be `planned` may come with its plan, and with spare room."""
        fine, coarse = (target.order(), self.order()) if transposed else (self.order(), target.order())
        self._report_duplicates()
        if planned and not transposed and geometry.taps() <= MAX_WINDOW_TAPS:
            sources, targets, starts, plan = window_map(*fine, *coarse, *geometry)
        else:
            offsets, plan = geometry.offsets(self.coords.device), None
            sources, targets, starts = kernel_map(
                fine.sites, coarse.sites, offsets, geometry.stride, transposed
            )
        distinct = bool(target._distinct)
        symmetric = distinct and target is self and geometry.is_centred()
        pairs = KernelMap(sources, targets, starts, fine.rows, coarse.rows, plan, None, distinct, symmetric)
        return pairs.reversed() if transposed else pairs

    def _report_duplicates(self) -> None:
        if torch.compiler.is_compiling() or self._is_distinct():
            return
        duplicates, self._unreported_duplicates = self._unreported_duplicates, None
        if duplicates is not None and (count := int(duplicates)):
            warnings.warn(
                f"A sparse tensor has {count} duplicate coordinates; only the first row at each site is read."
                " Keep one row per voxel when making it, as voxelize() and sparse_quantize() do, or call"
                " coalesce() on a points_kernels.sparse.SparseTensor.",
                stacklevel=7,
            )
