"""What convolution and pooling share: the sites that a window moves features between."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Checker
from ...ops.kernel_map import KernelMap
from ...topology.kernel import BoxKernel, Kernel
from .._common.coords import CoordsBinding
from .._common.spconv.core import SparseConvTensor, bind, on_binding
from .._common.spconv.windows import reached_sites


class Route(NamedTuple):
    """What a layer leaves in `indice_dict`. A later layer with its key sends the same rows the same way."""

    source: CoordsBinding
    target: CoordsBinding
    spatial_shape: list[int]
    """That of the source."""
    kernel: Kernel
    transposed: bool = False

    def reversed(self) -> "Route":
        return self._replace(source=self.target, target=self.source, transposed=not self.transposed)

    def to(self, device: torch.device) -> "Route":
        return self._replace(source=self.source.to(device), target=self.target.to(device))

    def pairs(self) -> KernelMap:
        return self.source.sites.kernel_map(self.target.sites, self.kernel, transposed=self.transposed)

    def output(self, x: SparseConvTensor, features: Tensor, shape: list[int]) -> SparseConvTensor:
        out = on_binding(x, features, self.target)
        out.spatial_shape = list(shape)
        return out


def route_onto_itself(check: Checker, x: SparseConvTensor, ndim: int, kernel: Kernel) -> Route:
    binding = bind(check, x, ndim)
    return Route(binding, binding, list(x.spatial_shape), kernel)


def route_within(
    check: Checker,
    x: SparseConvTensor,
    ndim: int,
    kernel: BoxKernel,
    shape: list[int],
    *,
    transposed: bool = False,
) -> Route:
    """To every site within `shape` that the kernel reaches."""
    binding = bind(check, x, ndim)
    sites = reached_sites(check, binding.sites, kernel, x.spatial_shape, shape, transposed=transposed)
    return Route(
        binding, binding.after_stride(kernel.stride, sites), list(x.spatial_shape), kernel, transposed
    )
