"""Pooling over windows. When size equals stride, the window is the cell that floors to its site."""

from contextlib import nullcontext

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import autocast_dtype
from ...ops.conv import sparse_conv
from ...ops.kernel_map import KernelMap
from ...ops.pool import pool
from ._axes import PerAxis
from ._kernels import KernelGenerator, Window, generator_for
from ._sliding import OutputSites, SlidingLayer
from ._sparse_tensor import SparseTensor, assemble


def _sum(features: Tensor, pairs: KernelMap) -> Tensor:
    """A channelwise convolution with weights of 1. Like any pooling, it keeps its dtype under autocast."""
    channels = features.shape[1]
    ones = features.new_ones(pairs.tap_starts.shape[0] - 1, 1, channels)
    narrows = autocast_dtype(features) != features.dtype
    with torch.autocast(features.device.type, enabled=False) if narrows else nullcontext():
        return sparse_conv(features, ones, None, pairs, channels)


class _Pooling(SlidingLayer):
    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        check = Checker(type(self).__name__)
        generator = generator_for(check, kernel_generator, kernel_size, stride, dilation, dimension)
        super().__init__(generator, is_transpose=False)

    def forward(self, input: SparseTensor, coordinates: OutputSites = None) -> SparseTensor:
        check, generator = Checker(type(self).__name__), self.kernel_generator
        features = self._input_features(check, input)
        expand = self.is_transpose and generator.expand_coordinates
        key, pairs = self._route(check, input, Window.of(generator, pooling=True), coordinates, expand)
        return assemble(self._reduce(features, pairs), key, input._manager)

    def _reduce(self, features: Tensor, pairs: KernelMap) -> Tensor:
        return _sum(features, pairs)


class MinkowskiSumPooling(_Pooling):
    """The sum of the voxels present, at the sites of the same convolution."""


class MinkowskiAvgPooling(_Pooling):
    """The mean of the voxels present, or zero if there are none."""

    def _reduce(self, features: Tensor, pairs: KernelMap) -> Tensor:
        return pool(features, pairs, maximum=False)


class MinkowskiMaxPooling(_Pooling):
    """The maximum of the voxels present, or the dtype's lowest finite value if there are none."""

    def _reduce(self, features: Tensor, pairs: KernelMap) -> Tensor:
        occupied = pool(features.new_ones(features.shape[0], 1), pairs, maximum=True)
        return pool(features, pairs, maximum=True).masked_fill(occupied == 0, torch.finfo(features.dtype).min)


class MinkowskiPoolingTranspose(_Pooling):
    """The sum over the transposed window. When size equals stride, that is a copy of the parent."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        self.is_transpose = True
        if kernel_generator is None:
            self.kernel_generator.expand_coordinates = expand_coordinates
