"""A sliding window in one to three dimensions, and the shapes and sites that it gives."""

from collections.abc import Sequence
from typing import Any

from ...._core.checks import Checker
from ....topology.kernel import ONES, BoxKernel, Size
from ....topology.sites import Sites
from ..axes import axis_values
from ..coords import centre, times
from .core import SparseConvTensor, check_sparse
from .modules import SparseModule

Axes = Sequence[int]


def per_axis(check: Checker, name: str, value: Any, ndim: int, least: int) -> list[int]:
    return [check.integer(name, item, least) for item in axis_values(check, name, value, ndim)]


def in_3d(values: Axes, neutral: int) -> tuple[int, ...]:
    return (*values, neutral, neutral)[:3]


def window_axes(
    check: Checker, ndim: int, size: Size, stride: Size, padding: Size, dilation: Size
) -> list[list[int]]:
    """The last four arguments, each with a value for every axis."""
    if ndim not in (1, 2, 3):
        raise NotImplementedError(f"{check.op}: only 1-D to 3-D layers are supported, got {ndim}-D")
    return [
        per_axis(check, "kernel_size", size, ndim, 1),
        per_axis(check, "stride", stride, ndim, 1),
        per_axis(check, "padding", padding, ndim, 0),
        per_axis(check, "dilation", dilation, ndim, 1),
    ]


def box_kernel(check: Checker, size: Axes, stride: Axes, padding: Axes, dilation: Axes) -> BoxKernel:
    return BoxKernel.checked(check, in_3d(size, 1), in_3d(stride, 1), in_3d(padding, 0), in_3d(dilation, 1))


def centred(kernel: BoxKernel) -> BoxKernel:
    """The kernel of a submanifold layer in spconv 2."""
    return BoxKernel(kernel.size, ONES, times(centre(kernel.size), kernel.dilation), kernel.dilation)


def padded_by_half(kernel: BoxKernel) -> BoxKernel:
    """The same in spconv 1.x, whose padding takes no account of dilation."""
    x, y, z = kernel.size
    return BoxKernel(kernel.size, ONES, (x // 2, y // 2, z // 2), kernel.dilation)


def get_conv_output_size(
    input_size: Axes, kernel_size: Axes, stride: Axes, padding: Axes, dilation: Axes
) -> list[int]:
    """A dense convolution's shape. A kernel of size -1 spans its axis."""
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=False)
    return [1 if k == -1 else (length + 2 * p - d * (k - 1) - 1) // s + 1 for length, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Axes, kernel_size: Axes, stride: Axes, padding: Axes, dilation: Axes, output_padding: Axes
) -> list[int]:
    """As in spconv, dilation spreads the taps but does not enlarge the shape."""
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=False)
    return [(length - 1) * s - 2 * p + k + extra for length, k, s, p, extra in axes]


def reached_sites(
    check: Checker, sites: Sites, kernel: BoxKernel, in_shape: Axes, out_shape: Axes, *, transposed: bool
) -> Sites:
    """Every site within `out_shape` that the kernel reaches."""
    if min(out_shape) < 1:
        raise check.error(f"spatial_shape {in_shape} is too small; the output's would be {out_shape}")
    return sites.expanded(kernel, transposed=transposed).cropped((0, 0, 0), in_3d(out_shape, 1))


class SlidingLayer(SparseModule):
    def __init__(
        self,
        ndim: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size,
        indice_key: str | None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        check = Checker(type(self).__name__)
        self.ndim, self.indice_key = ndim, indice_key
        axes = window_axes(check, ndim, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = axes
        self._kernel(check)  # refuses an absurd kernel before its weights are allocated

    def extra_repr(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding},"
            f" dilation={self.dilation}, indice_key={self.indice_key!r}"
        )

    def _checker_for(self, x: object) -> Checker:
        check = Checker(type(self).__name__)
        check_sparse(check, "input", x)
        return check

    def _kernel(self, check: Checker) -> BoxKernel:
        return box_kernel(check, self.kernel_size, self.stride, self.padding, self.dilation)

    def _regular_shape(self, x: SparseConvTensor) -> list[int]:
        return get_conv_output_size(
            x.spatial_shape, self.kernel_size, self.stride, self.padding, self.dilation
        )

    def _transposed_shape(self, x: SparseConvTensor, output_padding: Axes) -> list[int]:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return get_deconv_output_size(x.spatial_shape, *window, output_padding)
