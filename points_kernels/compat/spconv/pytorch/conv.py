"""Convolutions. `algo`, `fp32_accum` and `large_kernel_fast_algo` are speed settings, and unused."""

import math
from typing import ClassVar

import torch
from torch import nn

from ...._core.checks import Checker
from ...._core.dtypes import FLOATS
from ....ops.conv import check_in_channels, sparse_conv
from ....topology.kernel import Size
from ..._common.pointwise import multiply_rows
from ..._common.spconv.core import SparseConvTensor
from ..._common.spconv.windows import per_axis
from ..._weights import spconv_matrix
from .. import constants
from ..core import ConvAlgo
from ._sliding import Window

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]


class SparseConvolution(Window):
    """The base of every convolution. `weight` is `[Cout, *kernel_size, Cin]`."""

    bias: nn.Parameter | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Size = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        *,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(ndim, kernel_size, stride, padding, dilation, indice_key, name)
        check = Checker(type(self).__name__)
        self.in_channels = check.integer("in_channels", in_channels, 1)
        self.out_channels = check.integer("out_channels", out_channels, 1)
        self.output_padding = per_axis(check, "output_padding", output_padding, ndim, 0)
        self.groups, self.subm, self.transposed, self.inverse = groups, subm, transposed, inverse
        self.algo, self.fp32_accum = algo, fp32_accum
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        if groups != 1:
            raise AssertionError(f"{check.op}: groups must be 1, got {groups}")
        if subm and not all(taps % 2 for taps in self.kernel_size):
            raise check.error(f"a submanifold kernel_size must be odd, got {self.kernel_size}")
        if self.conv1x1 and not subm and any(self.padding):
            raise check.error(f"an unstrided size-1 layer must have no padding, got {self.padding}")
        self.weight = nn.Parameter(torch.empty(out_channels, *self.kernel_size, in_channels))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()
        if record_voxel_count and not (subm or inverse):
            self._count_voxels()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"
        )

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check = self._checker_for(input)
        features = check.tensor("features", input.features, FLOATS, ("N", "C"))
        check_in_channels(
            check, "the layer", self.in_channels, "the input", features.shape[1], AssertionError
        )
        weight = check.tensor(
            "weight", self.weight, FLOATS, (self.out_channels, *self.kernel_size, self.in_channels)
        )
        if self.conv1x1:
            return input.replace_feature(multiply_rows(features, spconv_matrix(weight), self.bias))
        if self.subm:
            route = self._route_subm(check, input)
        elif self.inverse:
            route = self._route_inverse(check, input)
        elif self.transposed:
            route = self._route_transposed(check, input, self.output_padding)
        else:
            route = self._route_regular(check, input)
        taps = weight.movedim(0, -1).flatten(0, -3)
        out = sparse_conv(features, taps, self.bias, route.pairs, 1, tf32=bool(constants.SPCONV_ALLOW_TF32))
        return route.output(input, out)


class _Forward(SparseConvolution):
    _ndim: ClassVar[int]
    _subm = _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        *,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(
            self._ndim,
            *shape,
            subm=self._subm,
            transposed=self._transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _Inverse(SparseConvolution):
    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._ndim,
            in_channels,
            out_channels,
            kernel_size,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class SparseConv3d(_Forward):
    """A dense convolution, kept wherever a tap touches an input."""

    _ndim = 3


class SubMConv3d(_Forward):
    """A centred convolution at the input's own rows. It ignores `stride` and `padding`, as spconv does."""

    _ndim, _subm = 3, True


class SparseConvTranspose3d(_Forward):
    """A dense transposed convolution, kept at every site that it reaches."""

    _ndim, _transposed = 3, True


class SparseInverseConv3d(_Inverse):
    """Returns to the rows, order and shape that the layer with the same `indice_key` was given."""

    _ndim = 3


class SparseConv2d(_Forward):
    _ndim = 2


class SubMConv2d(_Forward):
    _ndim, _subm = 2, True


class SparseConvTranspose2d(_Forward):
    _ndim, _transposed = 2, True


class SparseInverseConv2d(_Inverse):
    _ndim = 2


class SparseConv1d(_Forward):
    _ndim = 1


class SubMConv1d(_Forward):
    _ndim, _subm = 1, True


class SparseConvTranspose1d(_Forward):
    _ndim, _transposed = 1, True


class SparseInverseConv1d(_Inverse):
    _ndim = 1


# Detection frameworks import these only to register them. Constructing one raises.
class SparseConv4d(_Forward):
    _ndim = 4


class SubMConv4d(_Forward):
    _ndim, _subm = 4, True


class SparseConvTranspose4d(_Forward):
    _ndim, _transposed = 4, True


class SparseInverseConv4d(_Inverse):
    _ndim = 4
