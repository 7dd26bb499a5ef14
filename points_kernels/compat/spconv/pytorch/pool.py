"""Pooling."""

from typing import ClassVar

from ....ops.pool import pool
from ....topology.kernel import Size
from ..core import ConvAlgo
from ._sliding import Window
from .core import SparseConvTensor

__all__ = ["SparseMaxPool2d", "SparseMaxPool3d"]


class _MaxPool(Window):
    _ndim: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        *,
        name: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(self._ndim, kernel_size, stride, padding, dilation, indice_key, name)
        self.algo = algo

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        route = self._route_regular(self._checker_for(input), input)
        return route.output(input, pool(input.features, route.pairs, maximum=True))


class SparseMaxPool3d(_MaxPool):
    """The maximum of the voxels present in each window, at the sites of the same `SparseConv3d`."""

    _ndim = 3


class SparseMaxPool2d(_MaxPool):
    _ndim = 2
