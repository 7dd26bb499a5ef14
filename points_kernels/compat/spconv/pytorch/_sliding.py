"""What convolution and pooling share: a sliding window, and the sites that it moves features between."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core.checks import Checker
from ....ops.kernel_map import KernelMap
from ....topology.kernel import BoxKernel
from ..._common.coords import CoordsBinding
from ..._common.spconv.core import SparseConvTensor, bind, on_binding
from ..._common.spconv.windows import SlidingLayer, centred, in_3d, reached_sites


class IndiceData(NamedTuple):
    """What a layer leaves in `indice_dict`: its input's sites and shape, and its window."""

    binding: CoordsBinding
    spatial_shape: list[int]
    kernel: BoxKernel
    subm: bool = False
    transposed: bool = False


class Route(NamedTuple):
    """Where a layer sends features."""

    pairs: KernelMap
    binding: CoordsBinding
    spatial_shape: list[int]
    indice_dict: dict[Any, Any]

    def output(self, x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        out = on_binding(x, features, self.binding)
        out.spatial_shape, out.indice_dict = list(self.spatial_shape), self.indice_dict
        return out


class Window(SlidingLayer):
    record_voxel_count = False
    max_num_voxels_during_training: Tensor

    def get_max_num_voxels(self) -> Tensor | None:
        """With `record_voxel_count`, the most rows that the layer has given."""
        return self.max_num_voxels_during_training if self.record_voxel_count else None

    def _count_voxels(self) -> None:
        self.record_voxel_count = True
        self.register_buffer("max_num_voxels_during_training", torch.zeros(1, dtype=torch.int32))

    def _with_entry(self, x: SparseConvTensor, entry: IndiceData) -> dict[Any, Any]:
        """The input's dictionary is left alone, so that it can be sent through the layer again."""
        return x.indice_dict if self.indice_key is None else {**x.indice_dict, self.indice_key: entry}

    def _route_regular(self, check: Checker, x: SparseConvTensor) -> Route:
        """To every site that the window reaches."""
        return self._route_within(check, x, self._regular_shape(x), transposed=False)

    def _route_transposed(self, check: Checker, x: SparseConvTensor, output_padding: list[int]) -> Route:
        return self._route_within(check, x, self._transposed_shape(x, output_padding), transposed=True)

    def _route_within(
        self, check: Checker, x: SparseConvTensor, shape: list[int], *, transposed: bool
    ) -> Route:
        binding, kernel = bind(check, x, self.ndim), self._kernel(check)
        if self.indice_key in x.indice_dict:
            raise check.error(f"indice_key {self.indice_key!r} is taken; only submanifold layers share a key")
        sites = reached_sites(check, binding.sites, kernel, x.spatial_shape, shape, transposed=transposed)
        if self.record_voxel_count and not torch.compiler.is_exporting():
            self.max_num_voxels_during_training.clamp_(min=len(sites.coords))
        keys = self._with_entry(x, IndiceData(binding, list(x.spatial_shape), kernel, transposed=transposed))
        pairs = binding.sites.kernel_map(sites, kernel, transposed=transposed)
        return Route(pairs, binding.after_stride(kernel.stride, sites), shape, keys)

    def _route_subm(self, check: Checker, x: SparseConvTensor) -> Route:
        """To the input's own rows."""
        kernel = centred(self._kernel(check))
        shared = x.indice_dict.get(self.indice_key)
        if shared is not None and not (shared.subm and shared.kernel == kernel):
            raise check.error(
                f"layers that share indice_key {self.indice_key!r} must be submanifold, with one kernel_size"
                f" and dilation; got {shared.kernel}, then {kernel}"
            )
        binding = bind(check, x, self.ndim, shared and shared.binding)
        entry = IndiceData(binding, list(x.spatial_shape), kernel, subm=True)
        pairs = binding.sites.kernel_map(binding.sites, kernel)
        return Route(pairs, binding, x.spatial_shape, self._with_entry(x, entry))

    def _route_inverse(self, check: Checker, x: SparseConvTensor) -> Route:
        """Back to the input of the layer with the same key."""
        undone = x.indice_dict.get(self.indice_key)
        if undone is None or undone.subm:
            keys = [key for key, entry in x.indice_dict.items() if not entry.subm]
            raise check.error(
                f"indice_key must name an earlier regular layer, one of {keys}; got {self.indice_key!r}"
            )
        if undone.kernel.size != in_3d(self.kernel_size, 1):
            size = list(undone.kernel.size[: self.ndim])
            raise check.error(
                f"kernel_size must be that of layer {self.indice_key!r}, {size}, got {self.kernel_size}"
            )
        target = undone.binding.to(x.indices.device)
        sites = bind(check, x, self.ndim).sites
        pairs = sites.kernel_map(target.sites, undone.kernel, transposed=not undone.transposed)
        return Route(pairs, target, undone.spatial_shape, x.indice_dict)
