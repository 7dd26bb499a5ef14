"""Pooling."""

from typing import ClassVar

from torch import Tensor

from .... import sparse
from ...._core.checks import Checker
from ....ops.pool import pool
from ....topology.kernel import Size
from ..._common.spconv.core import SparseConvTensor, as_native, check_sparse
from ..._common.spconv.modules import SparseModule
from ..core import ConvAlgo
from ._sliding import Window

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
    _maximum: ClassVar[bool]
    subm = False

    def __init__(
        self,
        ndim: int,
        kernel_size: Size = 3,
        stride: Size | None = 1,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(ndim, kernel_size, stride, padding, dilation, indice_key, name)
        self.subm, self.algo = subm, algo
        if subm and not all(taps % 2 for taps in self.kernel_size):
            raise Checker(type(self).__name__).error(
                f"a submanifold kernel_size must be odd, got {kernel_size}"
            )
        if record_voxel_count and not subm:
            self._count_voxels()

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        route = (self._route_subm if self.subm else self._route_regular)(self._checker_for(input), input)
        return route.output(input, pool(input.features, route.pairs, maximum=self._maximum))


class SparseMaxPool(_Pool):
    _maximum = True


class SparseAvgPool(_Pool):
    _maximum = False


class _FixedAxes(_Pool):
    _ndim: ClassVar[int]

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
        window = kernel_size, stride, padding, dilation
        super().__init__(self._ndim, *window, indice_key, False, algo, record_voxel_count, name)


class _MaxPool(_FixedAxes, SparseMaxPool): ...


class _AvgPool(_FixedAxes, SparseAvgPool): ...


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
