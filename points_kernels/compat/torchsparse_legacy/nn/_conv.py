"""Convolution, whose kernel is always centred."""

from typing import Any, NamedTuple

from torch import Tensor

from ...._core.checks import Checker
from ...._core.dtypes import INTEGERS
from ....topology.kernel import BoxKernel, Size
from ..._common.coords import CoordsBinding, centre
from ..._torchsparse.caches import Range
from ..._torchsparse.convolution import Conv3dBase, checked_kernel, convolve, steps_by_size
from ..._torchsparse.tensor import check_sparse
from ..tensor import DIALECT, SparseTensor


class _Rule(NamedTuple):
    kernel: BoxKernel

    def resample(self, source: CoordsBinding, spatial_range: Range | None) -> tuple[CoordsBinding, None]:
        size, stride, sites = self.kernel.size, self.kernel.stride, source.sites
        if steps_by_size(self.kernel) or not len(sites.coords):
            return source.after_stride(stride, sites.downsampled(stride)), None
        # The original takes each site plus each offset as a candidate, which mirrors an even kernel. It then
        # drops those below the lowest coordinate of the whole batch.
        mirrored = self.kernel._replace(padding=(size[0] // 2, size[1] // 2, size[2] // 2))
        lowest = sites.coords[:, 1:].amin(0).tolist()
        low = tuple(-(-least // step) for least, step in zip(lowest, stride, strict=True))
        return source.after_stride(stride, sites.expanded(mirrored).cropped(low, None)), None


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Size,
    bias: Tensor | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    transposed: bool = False,
    epsilon: float = 0.0,
    mm_thresh: int = 0,
    kmap_mode: str = "hashmap",
) -> SparseTensor:
    """Convolves with a `[K, Cin, Cout]` weight. The last three arguments are speed settings, and unused."""
    check = Checker("conv3d")
    check_sparse(check, input, SparseTensor)
    kernel = checked_kernel(check, kernel_size, stride, dilation=dilation)
    rule = _Rule(kernel._replace(padding=centre(kernel.size)))
    return convolve(check, input, weight, bias, rule, transposed=transposed)


def spdownsample(coords: Tensor, stride: Size = 2, kernel_size: Size = 2, tensor_stride: Size = 1) -> Tensor:
    """The output coordinates of a strided convolution."""
    check = Checker("spdownsample")
    coords_format = DIALECT.coords_format(check.integers("tensor_stride", tensor_stride, 1))
    source = CoordsBinding(check.tensor("coords", coords, INTEGERS, ("N", 4)), coords_format)
    return _Rule(checked_kernel(check, kernel_size, stride)).resample(source, None)[0].coords()


class Conv3d(Conv3dBase):
    """`conv3d` with its own `kernel` and `bias`. `config` holds speed settings, and is unused."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        dilation: Size = 1,
        bias: bool = False,
        transposed: bool = False,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, bias, transposed, DIALECT)
        self.config = config

    def forward(self, input: SparseTensor) -> SparseTensor:
        return conv3d(
            input, self.kernel, self.kernel_size, self.bias, self.stride, self.dilation, self.transposed
        )
