"""Convolution, whose anchor and output sites depend on the config."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...._core.checks import Checker
from ...._core.dtypes import INTEGERS
from ....topology.kernel import ONES, BoxKernel, Size
from ..._common.coords import CoordsBinding, centre, output_shape, times
from ..._torchsparse.caches import Range
from ..._torchsparse.convolution import Conv3dBase, checked_kernel, convolve, steps_by_size
from ..._torchsparse.tensor import check_sparse
from .. import backends
from ..tensor import DIALECT, SparseTensor, get_allow_negative_coordinates
from ._config import DOWNSAMPLE_MODES, Modes, get_downsample_mode, get_global_conv_config, get_kmap_mode


class _Rule(NamedTuple):
    kernel: BoxKernel
    declared: BoxKernel
    """With the caller's padding, which sets the sites and the range even where it is not the anchor."""
    floors: bool
    """Whether the output sites are the input's divided by the stride, rather than all that a tap reaches."""

    @staticmethod
    def of(declared: BoxKernel, modes: Modes) -> "_Rule":
        size, strided = declared.size, declared.stride != ONES
        if modes.kmap_mode == "hashmap":
            floors = strided and (steps_by_size(declared) or modes.downsample_mode == "minkowski")
            return _Rule(declared._replace(padding=centre(size)), declared, floors)
        if strided:
            return _Rule(declared, declared, False)
        return _Rule(
            declared._replace(padding=centre(size) if math.prod(size) % 2 else (0, 0, 0)), declared, False
        )

    def resample(
        self, source: CoordsBinding, spatial_range: Range | None
    ) -> tuple[CoordsBinding, Range | None]:
        if spatial_range is not None:
            shape = output_shape(spatial_range[1:], self.declared)
            if min(shape) < 1:
                raise ValueError(
                    f"conv3d: spatial_range {spatial_range} is too small; the output's is {shape}"
                )
            spatial_range = (spatial_range[0], *shape)
        return self.sites(source, spatial_range), spatial_range

    def sites(self, source: CoordsBinding, out_range: Range | None) -> CoordsBinding:
        if self.floors:
            return source.after_stride(self.declared.stride, source.sites.downsampled(self.declared.stride))
        return _reached(source, self.declared, out_range, transposed=False)


class _GenerativeRule(NamedTuple):
    kernel: BoxKernel

    def resample(self, source: CoordsBinding, spatial_range: Range | None) -> tuple[CoordsBinding, Range]:
        if spatial_range is None:
            raise AssertionError("conv3d: a generative layer needs an input with a spatial_range")
        clouds, x, y, z = spatial_range
        spatial_range = (clouds, *times((x, y, z), self.kernel.stride))
        return _reached(source, self.kernel, spatial_range, transposed=True), spatial_range


def _reached(
    source: CoordsBinding, kernel: BoxKernel, out_range: Range | None, *, transposed: bool
) -> CoordsBinding:
    low = None if out_range is None or get_allow_negative_coordinates() else (0, 0, 0)
    end = None if out_range is None else tuple(out_range[1:])
    sites = source.sites.expanded(kernel, transposed=transposed).cropped(low, end)
    return source.after_stride(kernel.stride, sites)


def _check_range(check: Checker, spatial_range: Sequence[int] | None) -> None:
    if spatial_range is not None and len(spatial_range) != 4:
        raise check.error(f"spatial_range must be (batch, X, Y, Z), got {spatial_range}")


def _warn_of_stored_modes(declared: BoxKernel) -> None:
    stored = _Rule.of(declared, Modes(get_kmap_mode(), get_downsample_mode()))
    used = _Rule.of(declared, Modes())
    same_sites = stored.floors == used.floors or declared.size == declared.stride
    if stored.kernel != used.kernel or not same_sites:
        warnings.warn(
            "conv3d: set_kmap_mode and set_downsample_mode have no effect, as in torchsparse's source, but"
            f" would change this layer of size {declared.size} and stride {declared.stride}. To apply them,"
            " set the same fields of a config and pass it to set_global_conv_config.",
            stacklevel=3,
        )


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Size,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    config: Mapping[str, Any] | None = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
) -> SparseTensor:
    """Convolves with a `[K, Cin, Cout]` weight. `training` is a speed setting, and unused."""
    check = Checker("conv3d")
    check_sparse(check, input, SparseTensor)
    _check_range(check, input.spatial_range)
    declared = checked_kernel(check, kernel_size, stride, padding, dilation)
    config = get_global_conv_config() if config is None else config
    modes = Modes() if config is None else Modes.of(check, config)
    rule, tf32 = _Rule.of(declared, modes), bool(backends.allow_tf32)
    if not generative:
        if config is None:
            _warn_of_stored_modes(declared)
        return convolve(check, input, weight, bias, rule, transposed=transposed, tf32=tf32)
    if not transposed or modes.kmap_mode != "hashmap":
        raise check.error(
            "generative=True needs transposed=True and a config with kmap_mode='hashmap', got"
            f" transposed={transposed} and kmap_mode={modes.kmap_mode!r}"
        )
    return convolve(
        check, input, weight, bias, _GenerativeRule(rule.kernel), transposed=True, generative=True, tf32=tf32
    )


def spdownsample(
    coords: Tensor,
    stride: Size = 2,
    kernel_size: Size = 2,
    padding: Size = 0,
    spatial_range: Sequence[int] | None = None,
    downsample_mode: str = "spconv",
) -> Tensor:
    """The output coordinates of a strided convolution in hashmap mode. `spatial_range` is the output's."""
    check = Checker("spdownsample")
    _check_range(check, spatial_range)
    modes = Modes("hashmap", check.choice("downsample_mode", downsample_mode, DOWNSAMPLE_MODES))
    rule = _Rule.of(checked_kernel(check, kernel_size, stride, padding), modes)
    source = CoordsBinding(check.tensor("coords", coords, INTEGERS, ("N", 4)), DIALECT.coords_format(ONES))
    return rule.sites(source, None if spatial_range is None else tuple(spatial_range)).coords()


class Conv3d(Conv3dBase):
    """`conv3d` with its own `kernel` and `bias`. An odd, unstrided axis is padded to keep its length."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(dilation, bool):
            raise TypeError(
                "Conv3d: dilation must be an int, got bool. In torchsparse 1.4 the sixth argument is bias;"
                " code for that version needs `run --with torchsparse_legacy`"
            )
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, bias, transposed, DIALECT)
        axes = zip(
            self.kernel_size, self.stride, Checker("Conv3d").integers("padding", padding, 0), strict=True
        )
        self.padding = tuple(taps // 2 if taps % 2 and step == 1 else pad for taps, step, pad in axes)
        self.generative, self._config = generative, config

    def forward(self, input: SparseTensor) -> SparseTensor:
        return conv3d(
            input,
            self.kernel,
            self.kernel_size,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self._config,
            self.transposed,
            self.generative,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, padding={self.padding}, generative={self.generative}"
