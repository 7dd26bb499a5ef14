"""What convolution and pooling share: a sliding window, and the sites that it moves features between."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops.kernel_map import KernelMap
from ._axes import library_axes
from ._base import MinkowskiModuleBase
from ._coordinates import CoordinateSet, floored
from ._kernels import KernelGenerator, Window, describe
from ._keys import CoordinateMapKey
from ._sparse_tensor import SparseTensor, check_sparse

OutputSites = Tensor | CoordinateMapKey | SparseTensor | None


class Route(NamedTuple):
    """Where a layer sends features."""

    key: CoordinateMapKey
    pairs: KernelMap


class SlidingLayer(MinkowskiModuleBase):
    def __init__(self, kernel_generator: KernelGenerator, is_transpose: bool) -> None:
        super().__init__()
        self.kernel_generator, self.is_transpose = kernel_generator, is_transpose
        self.dimension = kernel_generator.dimension

    def extra_repr(self) -> str:
        return describe(self.kernel_generator)

    def _input_features(self, check: Checker, x: SparseTensor) -> Tensor:
        if self.dimension != check_sparse(check, "input", x).D:
            raise check.error(f"the layer has {self.dimension} spatial axes, but the input has {x.D}")
        return x._checked(check)

    def _route(
        self, check: Checker, x: SparseTensor, window: Window, given: OutputSites, expand: bool
    ) -> Route:
        manager = x._manager
        if given is not None:
            key = self._key_of(check, x, window, given)
        elif self.is_transpose:
            key = manager._transposed(check, x._key, window, expand)
        else:
            key = manager._strided(check, x._key, window, expand)
        target = manager._set(key)
        check.tensor("the output coordinates", target.sites.coords, POSITIONS, ("M", 4))
        return Route(key, x._set().kernel_map(check, target, window, self.is_transpose))

    def _key_of(
        self, check: Checker, x: SparseTensor, window: Window, given: OutputSites
    ) -> CoordinateMapKey:
        if isinstance(given, CoordinateMapKey):
            return given
        if isinstance(given, SparseTensor):
            return given._key if given._manager is x._manager else _adopt(check, x, given)
        if not isinstance(given, Tensor):
            raise check.type_error("coordinates", "a Tensor, a CoordinateMapKey or a SparseTensor", given)
        check.tensor("coordinates", given, POSITIONS, ("M", 1 + x.D))
        stride_after = x._set().finer_stride if self.is_transpose else x._set().coarser_stride
        stride = library_axes(stride_after(check, window.stride), x.D)
        return x._manager._add(CoordinateSet.of(check, floored(check, given), stride)[0])


def _adopt(check: Checker, x: SparseTensor, other: SparseTensor) -> CoordinateMapKey:
    """A key in the manager of `x`, for the coordinates of a tensor that has another."""
    coordinates = check.tensor("coordinates", other._fetch_coordinates(), POSITIONS, ("M", 1 + x.D))
    own = x._manager._sets.get((tuple(other.tensor_stride), other._key.get_key()[1]))
    if own is not None and torch.equal(own.coordinates(), coordinates):
        return other._key
    return x._manager._add(other._set())
