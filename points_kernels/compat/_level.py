"""Ties a caller's coordinate tensor, which may be edited at any time, to native sites and kernel maps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.checks import Triple
from .._core.torch_internals import unwrapped
from ..ops.conv import KernelMap
from ..sparse import SparseTensor
from ..sparse._geometry import ONES, Geometry
from ..sparse._sites import Sites

Corner = tuple[int, ...] | None


class Layout(NamedTuple):
    """How a library writes coordinates. The default is the native way."""

    batch_first: bool = True
    ndim: int = 3
    spacing: Triple | None = None
    """The tensor stride, if coordinates stay multiples of it rather than being divided by it."""

    def to_native(self, coords: Tensor) -> Tensor:
        coords = pad(coords if self.batch_first else coords.roll(1, 1), (0, 3 - self.ndim))
        if self.spacing is None or self.spacing == ONES:
            return coords
        spacing = coords.new_tensor((1, *self.spacing))
        if (coords % spacing).any():
            raise ValueError(f"SparseTensor: coords must be multiples of the stride, {self.spacing}")
        return coords // spacing

    def from_native(self, coords: Tensor) -> Tensor:
        columns = zip(coords.unbind(1), (1, *(self.spacing or ONES)[: self.ndim]), strict=False)
        coords = torch.stack([column * step for column, step in columns], 1)
        return coords if self.batch_first else coords.roll(-1, 1)

    def coarser(self, stride: Triple) -> "Layout":
        return self if self.spacing is None else self._replace(spacing=times(self.spacing, stride))


def times(first: Triple, second: Triple) -> Triple:
    return first[0] * second[0], first[1] * second[1], first[2] * second[2]


def output_shape(shape: Sequence[int], geometry: Geometry) -> tuple[int, ...]:
    """That of a dense convolution."""
    return tuple(
        (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
        for length, size, stride, padding, dilation in zip(shape, *geometry, strict=True)
    )


class Level:
    """One coordinate set. As among `Sites`, references run only to derived sets, so none forms a cycle."""

    def __init__(self, coords: Tensor, layout: Layout, sites: Sites | None = None) -> None:
        if sites is None:
            no_features = coords.new_empty(coords.shape[0], 0, dtype=torch.float32)
            sites = SparseTensor(no_features, layout.to_native(coords))._sites
        self.sites, self._layout, self._copy = sites, layout, unwrapped(coords.clone())
        self._derived: dict[tuple[Any, ...], Level] = {}
        self._see(coords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Level, (self._copy, self._layout)

    @staticmethod
    def of(coords: Tensor, layout: Layout, *known: "Level | None") -> "Level":
        """The first known level that `coords` still equal, or else a new one."""
        for level in known:
            if level is not None and level._layout == layout and level._equals(coords):
                return level
        return Level(coords, layout)

    def coords(self) -> Tensor:
        """A new copy, which the caller is free to edit."""
        with torch.inference_mode(False):  # inference tensors have no version counter
            coords = self._copy.clone()
        self._see(coords)
        return coords

    def to(self, device: torch.device) -> "Level":
        return self if device == self._copy.device else Level(self._copy.to(device, copy=True), self._layout)

    def floored(self, stride: Triple) -> "Level":
        """The distinct `floor(site / stride)`, sorted."""
        return self._derive((stride,), stride, lambda: self.sites._downsampled(stride))

    def reached(self, geometry: Geometry, low: Corner, end: Corner, *, transposed: bool = False) -> "Level":
        """Every site that the kernel reaches, from `low` up to but not including `end`, sorted."""

        def find() -> Sites:
            tiles = geometry == (geometry.stride, geometry.stride, (0, 0, 0), ONES) and not transposed
            sites = (
                self.sites._downsampled(geometry.stride) if tiles else self.sites._grown(geometry, transposed)
            )
            coords = sites.coords
            for corner, compare in ((low, torch.ge), (end, torch.lt)):
                if corner is not None:
                    coords = coords[compare(coords[:, 1:], coords.new_tensor(corner)).all(1)]
            return sites if len(coords) == len(sites.coords) else Sites(coords, sorted_and_distinct=True)

        return self._derive((geometry, low, end, transposed), geometry.stride, find)

    def pairs(self, target: "Level", geometry: Geometry, *, transposed: bool = False) -> KernelMap:
        return self.sites.map_onto(target.sites, geometry, transposed=transposed)

    def _derive(self, key: tuple[Any, ...], stride: Triple, find: Callable[[], Sites]) -> "Level":
        if key not in self._derived:
            sites, layout = find(), self._layout.coarser(stride)
            self._derived[key] = Level(layout.from_native(sites.coords), layout, sites)
        return self._derived[key]

    def _see(self, coords: Tensor) -> None:
        self._seen, self._seen_version = coords, None if coords.is_inference() else coords._version

    def _is_untouched(self, coords: Tensor) -> bool:
        return coords is self._seen and not coords.is_inference() and coords._version == self._seen_version

    def _equals(self, coords: Tensor) -> bool:
        if coords.device != self._copy.device:
            return False
        # Comparing would stall an accelerator at every layer. On the host it is cheap, and it also catches
        # edits through NumPy, which the version counter misses.
        if not coords.is_cpu and self._is_untouched(coords):
            return True
        if equal := torch.equal(coords, self._copy):
            self._see(coords)
        return equal
