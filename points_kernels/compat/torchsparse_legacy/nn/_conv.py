"""Convolution, whose kernel is always centred."""

from typing import Any, NamedTuple

from torch import Tensor

from ...._core.checks import Checker
from ...._core.dtypes import INTEGERS
from ....sparse._geometry import Geometry, Size
from ..._level import Level
from ..._torchsparse.conv import Conv3dBase, centre, checked_geometry, convolve, tiles
from ..._torchsparse.tensor import Range, check_sparse
from ..tensor import SparseTensor


class _Rule(NamedTuple):
    geometry: Geometry

    def resample(self, level: Level, spatial_range: Range | None) -> tuple[Level, None]:
        size, stride, _, _ = geometry = self.geometry
        sites = level.sites.coords
        if tiles(geometry) or not len(sites):
            return level.floored(stride), None
        # Candidates are site + offset, which mirrors an even kernel, and none lies below the whole batch.
        mirrored = geometry._replace(padding=(size[0] // 2, size[1] // 2, size[2] // 2))
        low = tuple(
            -(-least // step) for least, step in zip(sites[:, 1:].amin(0).tolist(), stride, strict=True)
        )
        return level.reached(mirrored, low, None), None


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
    geometry = checked_geometry(check, kernel_size, stride, dilation=dilation)
    rule = _Rule(geometry._replace(padding=centre(geometry.size)))
    return convolve(check, input, weight, bias, rule, transposed)


def spdownsample(coords: Tensor, stride: Size = 2, kernel_size: Size = 2, tensor_stride: Size = 1) -> Tensor:
    """The output coordinates of a strided convolution."""
    check = Checker("spdownsample")
    layout = SparseTensor._layout(check.integers("tensor_stride", tensor_stride, 1))
    level = Level(check.tensor("coords", coords, INTEGERS, ("N", 4)), layout)
    return _Rule(checked_geometry(check, kernel_size, stride)).resample(level, None)[0].coords()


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
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, bias, transposed, flat_if_strided=True
        )
        self.config = config

    def forward(self, input: SparseTensor) -> SparseTensor:
        return conv3d(
            input, self.kernel, self.kernel_size, self.bias, self.stride, self.dilation, self.transposed
        )
