"""Convolutions. `convolution_mode` is a speed setting, and unused."""

import math

import torch
from torch import Tensor, nn

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...ops.conv import Fusion, check_in_channels, sparse_conv
from ...topology.kernel import ONES, BoxKernel
from ._axes import PerAxis
from ._enums import ConvolutionMode
from ._fusion import recall
from ._kernels import KernelGenerator, Window, generator_for
from ._sliding import OutputSites, Route, SlidingLayer
from ._sparse_tensor import SparseTensor, assemble

_POINTWISE = BoxKernel(ONES, ONES, (0, 0, 0), ONES)


class _Weighted(SlidingLayer):
    bias: nn.Parameter | None
    in_channels: int
    out_channels: int

    def _make_parameters(self, kernel_shape: tuple[int, ...], bias: bool) -> None:
        self.kernel = nn.Parameter(torch.empty(kernel_shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, self.out_channels)) if bias else None)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        channels = self.out_channels if is_transpose else self.in_channels
        bound = 1 / math.sqrt(channels * self.kernel_generator.kernel_volume)
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"
        )

    def _convolve(
        self, check: Checker, x: SparseTensor, taps: Tensor, route: Route, groups: int
    ) -> SparseTensor:
        """Convolves along `route`. `taps` is `[volume, Cin / groups, Cout]`."""
        check_in_channels(check, "the layer", taps.shape[1] * groups, "the input", x.shape[1])
        bias: Tensor | None = self.bias
        if bias is not None:
            bias = check.tensor("bias", bias, FLOATS, (1, taps.shape[2]), (taps.shape[2],)).flatten()
        features = sparse_conv(x._features, taps, bias, route.pairs, groups, Fusion(recall(x._provenance)))
        return assemble(features, route.key, x._manager)


class MinkowskiConvolutionBase(_Weighted):
    """`kernel` is `[volume, Cin, Cout]`, or `[Cin, Cout]` at volume and stride 1. `bias` is `[1, Cout]`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = -1,
    ) -> None:
        check = Checker(type(self).__name__)
        generator = generator_for(check, kernel_generator, kernel_size, stride, dilation, dimension)
        generator.expand_coordinates = expand_coordinates
        super().__init__(generator, is_transpose)
        self.in_channels = check.integer("in_channels", in_channels, 1)
        self.out_channels = check.integer("out_channels", out_channels, 1)
        self.convolution_mode = convolution_mode
        self.use_mm = generator.kernel_volume == 1 and generator.requires_strided_coordinates
        matrix = self.in_channels, self.out_channels
        self._make_parameters(matrix if self.use_mm else (generator.kernel_volume, *matrix), bias)
        self.reset_parameters(is_transpose)

    def forward(self, input: SparseTensor, coordinates: OutputSites = None) -> SparseTensor:
        """`coordinates` fixes the output sites, except at volume and stride 1."""
        check, generator = Checker(type(self).__name__), self.kernel_generator
        self._input_features(check, input)
        if self.use_mm:
            taps = check.tensor("kernel", self.kernel, FLOATS, ("Cin", "Cout"))[None]
            sites = input._set().sites
            route = Route(input._key, sites.kernel_map(sites, _POINTWISE))
        else:
            taps = check.tensor("kernel", self.kernel, FLOATS, (generator.kernel_volume, "Cin", "Cout"))
            route = self._route(check, input, Window.of(generator), coordinates, generator.expand_coordinates)
        return self._convolve(check, input, taps, route, 1)


class _Directed(MinkowskiConvolutionBase):
    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(*shape, self._transposed, expand_coordinates, convolution_mode, dimension)


class MinkowskiConvolution(_Directed):
    """`out[u] = sum over taps t of input[u + offset[t]] @ kernel[t]`, with the first axis fastest."""


class MinkowskiConvolutionTranspose(_Directed):
    """`out[v + offset[t]] += input[v] @ kernel[t]`, onto the manager's finer set if it has one."""

    _transposed = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution onto every site that it reaches."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(
            *shape,
            is_transpose=True,
            expand_coordinates=True,
            convolution_mode=convolution_mode,
            dimension=dimension,
        )


class MinkowskiChannelwiseConvolution(_Weighted):
    """Convolves each channel alone. `kernel` is `[volume, C]`."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        check = Checker(type(self).__name__)
        generator = generator_for(check, kernel_generator, kernel_size, stride, dilation, dimension)
        super().__init__(generator, is_transpose=False)
        self.in_channels = self.out_channels = check.integer("in_channels", in_channels, 1)
        self.kernel_shape = generator.kernel_volume, self.in_channels
        self._make_parameters(self.kernel_shape, bias)
        self.reset_parameters()

    def forward(self, input: SparseTensor, coords: OutputSites = None) -> SparseTensor:
        """`coords` is ignored, as it is in the original."""
        check = Checker(type(self).__name__)
        self._input_features(check, input)
        taps = check.tensor("kernel", self.kernel, FLOATS, self.kernel_shape)[:, None]
        route = self._route(check, input, Window.of(self.kernel_generator), None, expand=False)
        return self._convolve(check, input, taps, route, self.in_channels)
