"""Kernels, as the library describes them and as `topology` does."""

import math
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Checker, Triple
from ...topology.kernel import ONES, BoxKernel, Kernel, OffsetKernel
from ._axes import PerAxis, check_dimension, each_axis, native_axes, per_axis
from ._enums import RegionType


class KernelGenerator:
    """A kernel's size, stride, dilation and shape. Each of the three is an int, or one per axis."""

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: int | None = -1,
    ) -> None:
        check = Checker("KernelGenerator")
        self.dimension = check_dimension(check, "dimension", dimension)
        self.kernel_size = per_axis(check, "kernel_size", kernel_size, self.dimension)
        self.kernel_stride = per_axis(check, "stride", stride, self.dimension)
        self.kernel_dilation = per_axis(check, "dilation", dilation, self.dimension)
        self.region_type = RegionType(region_type)
        self.region_offsets = torch.empty(0, dtype=torch.int32)
        self.axis_types, self.expand_coordinates = axis_types, expand_coordinates
        cross = self.region_type == RegionType.HYPER_CROSS
        if self.region_type == RegionType.CUSTOM or (region_offsets is not None and len(region_offsets)):
            raise NotImplementedError(f"{check.op}: RegionType.CUSTOM and region_offsets are not supported")
        if axis_types is not None and not cross:
            raise NotImplementedError(f"{check.op}: axis_types cannot be used with a cube")
        if cross and not all(taps % 2 for taps in self.kernel_size):
            raise check.error(f"a cross's kernel_size must be odd, got {self.kernel_size}")
        # This also refuses an absurd kernel, before its weights are allocated.
        self.kernel_volume = Window.of(self).kernel(check, ONES, ONES).taps()
        # Despite its name, this says that the layer keeps its input's stride.
        self.requires_strided_coordinates = math.prod(self.kernel_stride) == 1

    def __repr__(self) -> str:
        return f"KernelGenerator({describe(self)})"


def describe(generator: KernelGenerator) -> str:
    return (
        f"kernel_size={generator.kernel_size}, stride={generator.kernel_stride},"
        f" dilation={generator.kernel_dilation}, region_type={generator.region_type.name}"
    )


def generator_for(
    check: Checker,
    given: KernelGenerator | None,
    kernel_size: PerAxis,
    stride: PerAxis,
    dilation: PerAxis,
    dimension: int | None,
) -> KernelGenerator:
    """A layer's generator. One that is `given` overrides the three sizes."""
    dimension = check_dimension(check, "dimension", dimension)
    if given is None:
        return KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
    if not isinstance(given, KernelGenerator):
        raise check.type_error("kernel_generator", "a KernelGenerator", given)
    if given.dimension != dimension:
        raise check.error(f"kernel_generator must have dimension {dimension}, got {given.dimension}")
    return given


class Window(NamedTuple):
    """What a generator says, on the native axes."""

    size: Triple
    stride: Triple
    dilation: Triple
    cross: bool = False
    whole_cell: bool = False
    """Whether it covers the cell that floors to its site instead, as pooling does when size equals stride."""

    @staticmethod
    def of(generator: KernelGenerator, *, pooling: bool = False) -> "Window":
        size, stride = native_axes(generator.kernel_size), native_axes(generator.kernel_stride)
        cross = generator.region_type == RegionType.HYPER_CROSS
        return Window(size, stride, native_axes(generator.kernel_dilation), cross, pooling and size == stride)

    def kernel(self, check: Checker, step: Triple, stride: Triple) -> Kernel:
        """For fine sites whose tensor stride is `step`, and coarse ones that lie `stride` apart."""
        spacing = each_axis(mul, self.dilation, step)
        if self.cross:
            return OffsetKernel(_cross(self.size, spacing), stride)
        padding = each_axis(lambda taps, gap: taps // 2 * gap if taps % 2 else 0, self.size, spacing)
        return BoxKernel.checked(check, self.size, stride, padding, spacing)


def _cross(size: Triple, spacing: Triple) -> tuple[Triple, ...]:
    """The centre, and then for each of the library's axes +1 to +r and -r to -1."""
    offsets = [(0, 0, 0)]
    for axis in (2, 1, 0):
        reach = size[axis] // 2
        for tap in (*range(1, reach + 1), *range(-reach, 0)):
            z, y, x = (tap * spacing[axis] if at == axis else 0 for at in range(3))
            offsets.append((z, y, x))
    return tuple(offsets)


def mirrored(kernel: Kernel) -> Kernel:
    """With every offset negated."""
    if isinstance(kernel, OffsetKernel):
        return kernel._replace(tap_offsets=tuple((-z, -y, -x) for z, y, x in kernel.tap_offsets))
    padding = each_axis(
        lambda taps, gap, pad: (taps - 1) * gap - pad, kernel.size, kernel.dilation, kernel.padding
    )
    return kernel._replace(padding=padding)
