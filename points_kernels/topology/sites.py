"""A coordinate set, with the sets and kernel maps derived from it."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.checks import Checker, Triple, frames_to_caller
from .._core.torch_internals import edit_count, is_eager, tree_leaves, unwrapped
from ..ops.kernel_map import KernelMap
from ..ops.sites import reach_sites, site_box, sort_sites
from .caching import Key, key_in, reusable
from .expansion import expand
from .kernel import ONES, BoxKernel, Kernel
from .maps import Order, find_pairs, shapes_only, with_plans

_T = TypeVar("_T")
Maps = dict[Key, KernelMap]
Bounds = tuple[int, ...]  # a lowest site and then a highest, or nothing where they are not known
Corner = tuple[int, ...] | None


class Sites:
    """Owns its int32 `[N, 4]` `coords`, which nothing else may change.

    References run only from a set to those derived from it, so reference counting alone frees them all.
    """

    def __init__(self, coords: Tensor, *, sorted_and_distinct: bool = False, bounds: Bounds = ()) -> None:
        self.coords = unwrapped(coords)
        self._bounds = bounds
        self._sorted_and_distinct = sorted_and_distinct
        self._leaf: Tensor | None = None
        self._unreported_duplicates: Tensor | None = None
        self._distinct = True if sorted_and_distinct else None
        self._cache: dict[Key, Any] = {}
        self._derived: list[tuple[Sites, Maps]] = []  # the sets made from this one, with the maps onto them
        self._maps_onto_itself: Maps = {}
        self._maps_onto_others: weakref.WeakKeyDictionary[Sites, Maps] | None = None

    @staticmethod
    def from_coords(check: Checker, coords: Tensor) -> "Sites":
        """Copies and validates a caller's integer `[N, 4]` coordinates."""
        if coords.dtype == torch.int64:
            fits = coords.int() == coords
            check.contents(fits, "coords must fit int32", lambda: int(coords[~fits][0]))
        sites = Sites.copy_of(coords)
        sites.order()
        return sites

    @staticmethod
    def copy_of(coords: Tensor, device: torch.device | None = None, non_blocking: bool = False) -> "Sites":
        coords = unwrapped(coords)
        with reusable():
            return Sites(
                coords.to(device, torch.int32, non_blocking, copy=True, memory_format=torch.contiguous_format)
            )

    def order(self) -> Order:
        """Sorts the set, and so validates it, on first use."""
        return self._cached(("order",), self._sort)

    def downsampled(self, stride: Triple) -> "Sites":
        """The distinct `floor(site / stride)`, sorted."""
        return self._cached(("downsampled", stride), lambda: self._downsample(stride))

    def expanded(self, kernel: Kernel, *, transposed: bool = False) -> "Sites":
        """Every site that the kernel reaches, sorted."""
        if not transposed and isinstance(kernel, BoxKernel) and kernel.is_partition():
            return self.downsampled(kernel.stride)
        key = "expanded", kernel, transposed
        return self._cached(key, lambda: self._derive(expand(self.order().sites, kernel, transposed)))

    def cropped(self, low: Corner, end: Corner) -> "Sites":
        """The distinct sites from `low` up to but not including `end`, sorted. Either may be None."""
        if not self._sorted_and_distinct:
            return self.downsampled(ONES).cropped(low, end)
        return self._cached(("cropped", low, end), lambda: self._crop(low, end)) or self

    def scaled(self, factor: Triple) -> "Sites":
        """The same rows, at `site * factor`. The caller knows that those fit int32."""
        if factor == ONES:
            return self
        return self._cached(("scaled", factor), lambda: self._scale(factor))

    def kernel_map(
        self, target: "Sites", kernel: Kernel, *, transposed: bool = False, planned: bool = True
    ) -> KernelMap:
        """The map from these sites onto `target`, kept for as long as both sets live.

        Convolution and pooling read its plans. One that is not `planned` has none, and no spare room.
        """
        # Without duplicates, a transposed map is the reverse of the plain one, which usually exists already.
        reverse = transposed and not kernel.is_pointwise() and self._is_distinct() and target._is_distinct()
        start, end = (target, self) if reverse else (self, target)
        transposed = transposed and not reverse
        maps = start._maps_onto(end)
        key = key_in(maps, (kernel, transposed, planned))
        known = maps.get(key)
        pairs = known or start._build_map(end, kernel, transposed, planned)
        if planned:
            pairs = with_plans(pairs.reversed()).reversed() if reverse else with_plans(pairs)
        if pairs is not known and not start._is_captured():
            maps[key] = pairs
        return pairs.reversed() if reverse else pairs

    def rows_under(self, target: "Sites", kernel: Kernel) -> Tensor:
        """int64 `[M, taps]`: the row that lies under each tap of each of `target`'s rows, or -1."""
        pairs = self.kernel_map(target, kernel, planned=False)
        numbers = torch.arange(pairs.sources.shape[0], device=self.coords.device)
        taps = torch.searchsorted(pairs.tap_starts, numbers, right=True) - 1
        table = taps.new_full((target.coords.shape[0], kernel.taps()), -1)
        places = pairs.target_rows.index_select(0, pairs.targets).long(), taps
        return table.index_put_(places, pairs.source_rows.index_select(0, pairs.sources).long())

    def first_occurrences(self) -> tuple[Tensor, Tensor]:
        """The first row at each site, ascending, and each row's place among those. Both are int64."""
        if self._is_distinct():
            return self._row_numbers().long(), self._row_numbers().long()
        starts = self._run_starts()
        firsts, by_first_row = self.order().rows[starts].long().sort()
        return firsts, self._by_row(by_first_row.argsort()[starts.cumsum(0) - 1])

    def merged(self) -> tuple["Sites", Tensor]:
        """The distinct sites, sorted, and each row's place among them."""
        return self.downsampled(ONES), self._by_row(self._run_starts().cumsum(0) - 1)

    def ranks(self) -> Tensor:
        """Each row's place in the sorted order."""
        return self._by_row(self._row_numbers())

    def first_at_site(self) -> Tensor:
        """Whether each row is the one that is read at its site."""
        firsts = self._by_row(self._run_starts())
        self._report_duplicates()
        return firsts

    def leaf(self) -> Tensor:
        """A copy of `coords`: the same one until it is edited, since export tracks inputs by identity."""
        if torch.compiler.is_compiling():
            return self.coords.clone()
        if self._leaf is None or edit_count(self._leaf):
            with reusable():
                self._leaf = self.coords.clone()
        return self._leaf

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

    def _is_captured(self) -> bool:
        """Whether export is tracing a model that holds this set, which must not keep the trace's fakes."""
        exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        return exporting and type(self.coords) is Tensor

    def _cached(self, key: Key, build: Callable[[], _T]) -> _T:
        key = key_in(self._cache, key)
        if key not in self._cache:
            if self._is_captured():
                return build()
            self._cache[key] = build()
        return self._cache[key]

    def _derive(self, coords: Tensor, bounds: Bounds = ()) -> "Sites":
        derived = Sites(coords, sorted_and_distinct=True, bounds=bounds)
        if not self._is_captured():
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

    def _known_bounds(self) -> Bounds:
        """Eager code reads them once, and derives those of the coarser sets."""
        if not is_eager() or self.coords.is_meta:
            return ()
        if not self._bounds:
            self._bounds = tuple(site_box(self.coords).tolist())
        return self._bounds

    def _is_distinct(self) -> bool:
        """Whether it is known that no site repeats. Eager code finds out, with one sync."""
        if self._distinct is None and not (torch.compiler.is_compiling() or self.coords.is_meta):
            self.order()
            if self._unreported_duplicates is not None:
                self._distinct = int(self._unreported_duplicates) == 0
        return bool(self._distinct)

    def _sort(self) -> Order:
        with reusable():
            if self._sorted_and_distinct:
                return Order(self.coords, self._row_numbers())
            sites, rows, duplicates = sort_sites(self.coords, self._known_bounds() or None)
        if not self._is_captured():
            self._unreported_duplicates = duplicates
        return Order(sites, rows)

    def _run_starts(self) -> Tensor:
        sites, ranks = self.order().sites, self._row_numbers().long()
        # Slicing or rolling would branch on a row count that tracing may not know.
        return (sites != sites[ranks - 1]).any(1) | (ranks == 0)

    def _by_row(self, by_rank: Tensor) -> Tensor:
        return torch.empty_like(by_rank).index_put_((self.order().rows.long(),), by_rank)

    def _row_numbers(self) -> Tensor:
        return torch.arange(self.coords.shape[0], dtype=torch.int32, device=self.coords.device)

    def _downsample(self, stride: Triple) -> "Sites":
        steps = (1, *stride) * 2
        bounds = tuple(edge // step for edge, step in zip(self._known_bounds(), steps, strict=False))
        with reusable():
            no_offset = self.coords.new_zeros(1, 3)
            coords = reach_sites(self.order().sites, no_offset, ONES, stride, False, bounds or None)
            return self._derive(coords, bounds)

    def _scale(self, factor: Triple) -> "Sites":
        with reusable():
            coords = self.coords * self.coords.new_tensor((1, *factor))
        return Sites(coords, sorted_and_distinct=self._sorted_and_distinct)

    def _crop(self, low: Corner, end: Corner) -> "Sites | None":
        """None if every site stays, since a set that cached itself would form a cycle."""
        coords = self.coords
        with reusable():
            for corner, compare in ((low, torch.ge), (end, torch.lt)):
                if corner is not None:
                    coords = coords[compare(coords[:, 1:], coords.new_tensor(corner)).all(1)]
            all_stay = not torch.compiler.is_exporting() and len(coords) == len(self.coords)
            return None if all_stay else self._derive(coords)

    def _build_map(self, target: "Sites", kernel: Kernel, transposed: bool, planned: bool) -> KernelMap:
        with reusable():
            if self.coords.is_meta:
                return shapes_only(self._row_numbers(), target._row_numbers(), kernel)
            if target is self and kernel.is_pointwise():  # row by row, duplicates or not
                rows = self.order().rows if self._sorted_and_distinct else self._row_numbers()
                return KernelMap.identity(rows)
            orders = self.order(), target.order()
            self._report_duplicates()
            pairs = find_pairs(*orders, kernel, transposed=transposed, planned=planned)
        distinct = bool(target._distinct)
        symmetric = distinct and target is self and kernel.is_centred()
        return pairs._replace(distinct=distinct, symmetric=symmetric)

    def _report_duplicates(self) -> None:
        if torch.compiler.is_compiling() or self._is_distinct():
            return
        duplicates, self._unreported_duplicates = self._unreported_duplicates, None
        if duplicates is not None and (count := int(duplicates)):
            warnings.warn(
                f"A sparse tensor has {count} duplicate coordinates; only the first row at each site is read."
                " Keep one row per voxel when making it, as voxelize() and sparse_quantize() do, or call"
                " coalesce() on a points_kernels.sparse.SparseTensor.",
                stacklevel=frames_to_caller(),
            )
