"""Convolutions. `fused_bn`, `use_hash` and `algo` are speed settings, and unused."""

import math
from typing import ClassVar

import torch
from torch import nn

from ..._core.checks import Checker
from ...ops.conv import sparse_conv
from ...topology.kernel import ONES, BoxKernel, Kernel, OffsetKernel, Size
from .._common.pointwise import multiply_rows
from .._common.spconv.core import SparseConvTensor
from .._common.spconv.pairs import conv_taps
from .._common.spconv.windows import SlidingLayer, padded_by_half, per_axis
from ._routes import Route, route_onto_itself, route_within
from .ops import ConvAlgo

__all__ = [
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvolution",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]


def _submanifold(kernel: BoxKernel) -> Kernel:
    """Dilation moves the kernel off centre, but the original's middle tap still reads the row itself."""
    kernel = padded_by_half(kernel)
    if kernel.is_centred() or kernel.taps() % 2 == 0:
        return kernel
    offsets = [(x, y, z) for x, y, z in kernel.offsets(torch.device("cpu")).tolist()]
    offsets[kernel.taps() // 2] = 0, 0, 0
    return OffsetKernel(tuple(offsets), ONES)


class SparseConvolution(SlidingLayer):
    """The base of every convolution. `weight` is `[*kernel_size, Cin, Cout]`."""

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
        fused_bn: bool = False,
        use_hash: bool = False,
        algo: ConvAlgo = ConvAlgo.Native,
    ) -> None:
        super().__init__(ndim, kernel_size, stride, padding, dilation, indice_key)
        check = Checker(type(self).__name__)
        if groups != 1:
            raise AssertionError(f"{check.op}: groups must be 1, got {groups}")
        self.in_channels = check.integer("in_channels", in_channels, 1)
        self.out_channels = check.integer("out_channels", out_channels, 1)
        self.output_padding = per_axis(check, "output_padding", output_padding, ndim, 0)
        self.groups, self.subm, self.transposed, self.inverse = groups, subm, transposed, inverse
        self.fused_bn, self.use_hash, self.algo = fused_bn, use_hash, ConvAlgo(algo).value
        self.conv1x1 = max(self.kernel_size) == 1
        self.weight = nn.Parameter(torch.empty(*self.kernel_size, in_channels, out_channels))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As in the original, the weight's fan-in is that of torch's own layout, although it has another."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(math.prod(self.weight.shape[:-1]))
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"
        )

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check, features = self._checker_for(input), input.features
        if self.conv1x1:
            [matrix] = conv_taps(check, features, self.weight, 1)
            return input.replace_feature(multiply_rows(features, matrix, self.bias))
        route, shape = self._undone(check, input) if self.inverse else self._found(check, input)
        taps = conv_taps(check, features, self.weight, route.kernel.taps())
        if len(features) != len(route.source.sites.coords):
            raise check.error(
                f"the pairs of indice_key {self.indice_key!r} are for {len(route.source.sites.coords)} rows,"
                f" but the input has {len(features)}"
            )
        route = route.to(features.device)
        return route.output(input, sparse_conv(features, taps, self.bias, route.pairs(), 1), shape)

    def _found(self, check: Checker, x: SparseConvTensor) -> tuple[Route, list[int]]:
        """Its key's route, whatever kernel that was made for, or else a new one; and the output's shape."""
        if self.subm:
            shape = x.spatial_shape
        else:
            shape = (
                self._transposed_shape(x, self.output_padding) if self.transposed else self._regular_shape(x)
            )
        route = x.find_indice_pair(self.indice_key)
        if route is None:
            if self.subm:
                route = route_onto_itself(check, x, self.ndim, _submanifold(self._kernel(check)))
            else:
                route = route_within(
                    check, x, self.ndim, self._kernel(check), shape, transposed=self.transposed
                )
            if self.indice_key is not None:
                x.indice_dict[self.indice_key] = route
        elif self.subm and route.source is not route.target:
            raise check.error(f"indice_key {self.indice_key!r} is that of a layer which is not submanifold")
        return route, shape

    def _undone(self, check: Checker, x: SparseConvTensor) -> tuple[Route, list[int]]:
        """Back to the rows and shape that the layer with the same key was given."""
        route = x.find_indice_pair(self.indice_key)
        if route is None:
            raise check.error(
                f"indice_key must name an earlier layer, one of {list(x.indice_dict)};"
                f" got {self.indice_key!r}"
            )
        if route.kernel.taps() != math.prod(self.kernel_size):
            raise check.error(
                f"kernel_size must give the {route.kernel.taps()} taps of layer {self.indice_key!r},"
                f" got {self.kernel_size}"
            )
        return route.reversed(), route.spatial_shape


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
        use_hash: bool = False,
        algo: ConvAlgo = ConvAlgo.Native,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(
            self._ndim,
            *shape,
            subm=self._subm,
            transposed=self._transposed,
            indice_key=indice_key,
            use_hash=use_hash,
            algo=algo,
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
        algo: ConvAlgo = ConvAlgo.Native,
    ) -> None:
        shape = in_channels, out_channels, kernel_size
        super().__init__(self._ndim, *shape, bias=bias, inverse=True, indice_key=indice_key, algo=algo)


class SparseConv3d(_Forward):
    """A dense convolution, kept wherever a tap touches an input."""

    _ndim = 3


class SubMConv3d(_Forward):
    """A convolution at the input's own rows. It ignores `stride` and `padding`, as spconv does."""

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


# Detection frameworks import these only to register them. Constructing one raises.
class SparseConv4d(_Forward):
    _ndim = 4


class SubMConv4d(_Forward):
    _ndim, _subm = 4, True
