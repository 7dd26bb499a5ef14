"""Pooling."""

from ...ops.pool import pool
from ...topology.kernel import Size
from .._common.spconv.core import SparseConvTensor
from .._common.spconv.windows import SlidingLayer, padded_by_half
from ._routes import route_onto_itself, route_within

__all__ = ["SparseMaxPool", "SparseMaxPool2d", "SparseMaxPool3d"]


class SparseMaxPool(SlidingLayer):
    """The maximum of the voxels present in each window. As in the original, it is never below zero."""

    def __init__(
        self,
        ndim: int,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        subm: bool = False,
    ) -> None:
        super().__init__(
            ndim, kernel_size, kernel_size if stride is None else stride, padding, dilation, None
        )
        self.subm = subm

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check = self._checker_for(input)
        if self.subm:
            shape = input.spatial_shape
            route = route_onto_itself(check, input, self.ndim, padded_by_half(self._kernel(check)))
        else:
            shape = self._regular_shape(input)
            route = route_within(check, input, self.ndim, self._kernel(check), shape)
        return route.output(input, pool(input.features, route.pairs(), maximum=True).clamp(min=0), shape)


class SparseMaxPool2d(SparseMaxPool):
    def __init__(
        self, kernel_size: Size, stride: Size | None = None, padding: Size = 0, dilation: Size = 1
    ) -> None:
        super().__init__(2, kernel_size, stride, padding, dilation)


class SparseMaxPool3d(SparseMaxPool):
    def __init__(
        self, kernel_size: Size, stride: Size | None = None, padding: Size = 0, dilation: Size = 1
    ) -> None:
        super().__init__(3, kernel_size, stride, padding, dilation)
