"""Convolution, whose anchor and output sites depend on the config."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...._core.checks import Checker
from ...._core.dtypes import INTEGERS
from ....sparse._geometry import ONES, Geometry, Size
from ..._level import Layout, Level, output_shape, times
from ..._torchsparse.conv import Conv3dBase, centre, checked_geometry, convolve, tiles
from ..._torchsparse.tensor import Range, check_sparse
from ..tensor import SparseTensor, get_allow_negative_coordinates
from ._config import DOWNSAMPLE_MODES, Modes, get_downsample_mode, get_global_conv_config, get_kmap_mode


class _Rule(NamedTuple):
    geometry: Geometry
    declared: Geometry
    """With the caller's padding, which sets the sites and the range even where it is not the anchor."""
    floors: bool

    @staticmethod
    def of(declared: Geometry, modes: Modes) -> "_Rule":
        size, strided = declared.size, declared.stride != ONES
        if modes.kmap_mode == "hashmap":
            floors = strided and (tiles(declared) or modes.downsample_mode == "minkowski")
            return _Rule(declared._replace(padding=centre(size)), declared, floors)
        if strided:
            return _Rule(declared, declared, False)
        return _Rule(
            declared._replace(padding=centre(size) if math.prod(size) % 2 else (0, 0, 0)), declared, False
        )

    def resample(self, level: Level, spatial_range: Range | None) -> tuple[Level, Range | None]:
        if spatial_range is not None:
            shape = output_shape(spatial_range[1:], self.declared)
            if min(shape) < 1:
                raise ValueError(
                    f"conv3d: spatial_range {spatial_range} is too small; the output's is {shape}"
                )
            spatial_range = (spatial_range[0], *shape)
        return self.sites(level, spatial_range), spatial_range

    def sites(self, level: Level, out_range: Range | None) -> Level:
        if self.floors:
            return level.floored(self.declared.stride)
        return _reached(level, self.declared, out_range, transposed=False)


class _GenerativeRule(NamedTuple):
    geometry: Geometry

    def resample(self, level: Level, spatial_range: Range | None) -> tuple[Level, Range]:
        if spatial_range is None:
            raise AssertionError("conv3d: a generative layer needs an input with a spatial_range")
        clouds, x, y, z = spatial_range
        spatial_range = (clouds, *times((x, y, z), self.geometry.stride))
        return _reached(level, self.geometry, spatial_range, transposed=True), spatial_range


def _reached(level: Level, geometry: Geometry, out_range: Range | None, *, transposed: bool) -> Level:
    low = None if out_range is None or get_allow_negative_coordinates() else (0, 0, 0)
    return level.reached(geometry, low, None if out_range is None else out_range[1:], transposed=transposed)


def _check_range(check: Checker, spatial_range: Sequence[int] | None) -> None:
    if spatial_range is not None and len(spatial_range) != 4:
        raise check.error(f"spatial_range must be (batch, X, Y, Z), got {spatial_range}")


def _warn_of_stored_modes(declared: Geometry) -> None:
    stored = _Rule.of(declared, Modes(get_kmap_mode(), get_downsample_mode()))
    used = _Rule.of(declared, Modes())
    same_sites = stored.floors == used.floors or declared.size == declared.stride
    if stored.geometry != used.geometry or not same_sites:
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
    declared = checked_geometry(check, kernel_size, stride, padding, dilation)
    config = get_global_conv_config() if config is None else config
    modes = Modes() if config is None else Modes.of(check, config)
    rule = _Rule.of(declared, modes)
    if not generative:
        if config is None:
            _warn_of_stored_modes(declared)
        return convolve(check, input, weight, bias, rule, transposed)
    if not transposed or modes.kmap_mode != "hashmap":
        raise check.error(
            "generative=True needs transposed=True and a config with kmap_mode='hashmap', got"
            f" transposed={transposed} and kmap_mode={modes.kmap_mode!r}"
        )
    return convolve(check, input, weight, bias, _GenerativeRule(rule.geometry), True, True)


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
    rule = _Rule.of(checked_geometry(check, kernel_size, stride, padding), modes)
    level = Level(check.tensor("coords", coords, INTEGERS, ("N", 4)), Layout())
    return rule.sites(level, None if spatial_range is None else tuple(spatial_range)).coords()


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
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, bias, transposed, flat_if_strided=False
        )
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
