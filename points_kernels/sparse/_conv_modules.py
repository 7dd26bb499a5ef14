"""Convolution layers."""

import math

import torch
from torch import nn

from .._core.checks import Checker
from ..ops.conv import NO_FUSION, Fusion, check_groups
from ..topology.kernel import ONES, BoxKernel, Size
from ._conv import convolve, convolve_transposed
from ._tensor import SparseTensor


class _Convolution(nn.Module):
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size | None,
        dilation: Size,
        groups: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check = Checker(type(self).__name__)
        self.in_channels = check.integer("in_channels", in_channels, 1)
        self.out_channels = check.integer("out_channels", out_channels, 1)
        self.groups = check.integer("groups", groups, 1)
        check_groups(check, groups, f"{in_channels} and {out_channels}", in_channels, out_channels)
        kernel = BoxKernel.checked(check, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = kernel
        shape = (*self.kernel_size, in_channels // groups, out_channels)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the parameters uniformly within `1 / sqrt(fan_in)` of zero, as `torch.nn.Conv3d` does."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[:4]))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def _keeps_sites(self) -> bool:
        """Whether the result is known to lie on the input's sites."""
        return False

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride},"
            f" padding={self.padding}, dilation={self.dilation}, groups={self.groups},"
            f" bias={self.bias is not None}"
        )


class Conv3d(_Convolution):
    """`conv3d` with its own `weight`, `[kx, ky, kz, in_channels / groups, out_channels]`, and `bias`.

    Args:
        in_channels, out_channels: The number of features in each row of the input, and of the output.
        kernel_size: The number of taps along an axis, as an int or one for each axis.
        stride, padding, dilation, groups, expand: These mean what they do in `conv3d`.
        bias: Whether the layer learns a bias.
        device, dtype: Where the parameters are made, and in which dtype.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size | None = None,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        expand: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device, dtype
        )
        self.expand = expand

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._convolve(x, NO_FUSION)

    def _convolve(self, x: SparseTensor, fusion: Fusion) -> SparseTensor:
        window = self.stride, self.padding, self.dilation
        return convolve(x, self.weight, self.bias, *window, self.groups, self.expand, fusion)

    def _keeps_sites(self) -> bool:
        return self.stride == ONES and not self.expand

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, expand={self.expand}"


class ConvTranspose3d(_Convolution):
    """`conv_transpose3d` with its own `weight` and `bias`, which are laid out as in `Conv3d`.

    Args:
        in_channels, out_channels: The number of features in each row of the input, and of the output.
        kernel_size: The number of taps along an axis, as an int or one for each axis.
        stride, padding, dilation, groups, generative: These mean what they do in `conv_transpose3d`.
        bias: Whether the layer learns a bias.
        device, dtype: Where the parameters are made, and in which dtype.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size | None = None,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        generative: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device, dtype
        )
        self.generative = generative

    def forward(self, x: SparseTensor, target: SparseTensor | None = None) -> SparseTensor:
        """Upsamples a tensor.

        Args:
            x: The input.
            target: A tensor whose sites the output is to have, in place of those that `x` came from.
        """
        return self._convolve(x, NO_FUSION, target)

    def _convolve(self, x: SparseTensor, fusion: Fusion, target: SparseTensor | None = None) -> SparseTensor:
        window = self.stride, self.padding, self.dilation
        return convolve_transposed(
            x, self.weight, self.bias, *window, self.groups, target, self.generative, fusion
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, generative={self.generative}"
