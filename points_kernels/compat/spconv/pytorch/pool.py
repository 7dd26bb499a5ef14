"""Pooling."""

from typing import ClassVar

from torch import Tensor

from .... import sparse
from ...._core.checks import Checker
from ....ops.pool import pool
from ....topology.kernel import Size
from ..core import ConvAlgo
from ._sliding import Window
from .core import SparseConvTensor, as_native, check_sparse
from .modules import SparseModule

__all__ = [
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class _Pool(Window):
    _ndim: ClassVar[int]
    _maximum: ClassVar[bool]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(self._ndim, kernel_size, stride, padding, dilation, indice_key, name)
        self.algo = algo
        if record_voxel_count:
            self._count_voxels()

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        route = self._route_regular(self._checker_for(input), input)
        return route.output(input, pool(input.features, route.pairs, maximum=self._maximum))


class _MaxPool(_Pool):
    _maximum = True


class _AvgPool(_Pool):
    _maximum = False


class SparseMaxPool3d(_MaxPool):
    """The maximum of the voxels present in each window, at the sites of the same `SparseConv3d`."""

    _ndim = 3


class SparseMaxPool2d(_MaxPool):
    _ndim = 2


class SparseMaxPool1d(_MaxPool):
    _ndim = 1


class SparseMaxPool4d(_MaxPool):
    """It imports, and raises when constructed."""

    _ndim = 4


class SparseAvgPool3d(_AvgPool):
    """The mean of the voxels present in each window, at the sites of the same `SparseConv3d`."""

    _ndim = 3


class SparseAvgPool2d(_AvgPool):
    _ndim = 2


class SparseAvgPool1d(_AvgPool):
    _ndim = 1


class _GlobalPool(SparseModule):
    _reduce: ClassVar[str]

    def forward(self, input: SparseConvTensor) -> Tensor:
        check = Checker(type(self).__name__)
        native = as_native(check, check_sparse(check, "input", input))
        return sparse.global_pool(native, self._reduce, input.batch_size)


class SparseGlobalMaxPool(_GlobalPool):
    """Each cloud's maximum, as a plain `[B, C]`, with zeros for an empty cloud."""

    _reduce = "max"


class SparseGlobalAvgPool(_GlobalPool):
    """Each cloud's mean, as a plain `[B, C]`, with zeros for an empty cloud."""

    _reduce = "mean"
