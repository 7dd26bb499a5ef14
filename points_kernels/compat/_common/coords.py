"""Ties a caller's coordinate tensor, which may be edited at any time, to native sites."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker, Triple
from ..._core.dtypes import INTEGERS
from ..._core.torch_internals import assert_all, edit_count, unwrapped
from ...topology.kernel import ONES, BoxKernel
from ...topology.sites import Sites

_UNCOUNTED_EDIT = (
    "a sparse tensor's coordinates were edited through .data or outside torch; edit the tensor itself"
)


class CoordsFormat(NamedTuple):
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

    def coarser(self, stride: Triple) -> "CoordsFormat":
        return self if self.spacing is None else self._replace(spacing=times(self.spacing, stride))


def centre(size: Triple) -> Triple:
    return (size[0] - 1) // 2, (size[1] - 1) // 2, (size[2] - 1) // 2


def times(first: Triple, second: Triple) -> Triple:
    return first[0] * second[0], first[1] * second[1], first[2] * second[2]


def output_shape(shape: Sequence[int], kernel: BoxKernel) -> tuple[int, ...]:
    """The spatial shape that a dense convolution with this kernel gives."""
    return tuple(
        (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
        for length, size, stride, padding, dilation in zip(shape, *kernel, strict=True)
    )


class CoordsBinding:
    """Native `sites`, and a copy of the library's coordinates, against which later edits are detected."""

    def __init__(self, coords: Tensor, coords_format: CoordsFormat, sites: Sites | None = None) -> None:
        if sites is None:
            check = Checker("SparseTensor")
            native = check.tensor("coords", coords_format.to_native(coords), INTEGERS, ("N", 4))
            sites = Sites.from_coords(check, native)
        self.sites, self._format, self._copy = sites, coords_format, unwrapped(coords.clone())
        self._vouch_for(coords)

    def __reduce__(self) -> tuple[Any, ...]:
        return CoordsBinding, (self._copy, self._format)

    @staticmethod
    def of(coords: Tensor, coords_format: CoordsFormat, *known: "CoordsBinding | None") -> "CoordsBinding":
        """The first known binding that still matches `coords`, or else a new one."""
        for binding in known:
            if binding is not None and binding.matches(coords, coords_format):
                return binding
        return CoordsBinding(coords, coords_format)

    def matches(self, coords: Tensor, coords_format: CoordsFormat) -> bool:
        if coords_format != self._format or coords.device != self._copy.device:
            return False
        if torch.compiler.is_exporting():  # there are no values to compare
            return self._is_untouched(coords)
        # torch does not count edits through `.data` or another library. The host can look, and follow them.
        # Waiting for an accelerator's answer would stall it at every layer, so there they fail an assert.
        if not coords.is_cpu and self._is_untouched(coords) and coords.shape == self._copy.shape:
            assert_all(coords == self._copy, _UNCOUNTED_EDIT)
            return True
        equal = torch.equal(coords, self._copy)
        if equal:
            self._vouch_for(coords)
        return equal

    def coords(self) -> Tensor:
        """A new copy, which the caller is free to edit."""
        with torch.inference_mode(False):  # so that its edits are counted
            coords = self._copy.clone()
        self._vouch_for(coords)
        return coords

    def to(self, device: torch.device) -> "CoordsBinding":
        if device == self._copy.device:
            return self
        return CoordsBinding(self._copy.to(device, copy=True), self._format)

    def after_stride(self, stride: Triple, sites: Sites) -> "CoordsBinding":
        """The binding of the output `sites` of a layer with that stride."""
        coords_format = self._format.coarser(stride)
        return CoordsBinding(coords_format.from_native(sites.coords), coords_format, sites)

    def _vouch_for(self, coords: Tensor) -> None:
        """Notes that `coords` equals the copy, which holds until its count of edits changes."""
        self._vouched, self._edits = coords, edit_count(coords)

    def _is_untouched(self, coords: Tensor) -> bool:
        return coords is self._vouched and self._edits is not None and edit_count(coords) == self._edits
