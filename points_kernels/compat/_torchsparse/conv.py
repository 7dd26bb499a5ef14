"""Convolution. A dialect supplies only its `Rule`."""

import math
import warnings
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..._core.checks import Checker, Triple
from ..._core.dtypes import FLOATS, INTEGERS
from ...ops.conv import sparse_conv
from ...sparse._geometry import ONES, Geometry, Size
from .._level import Level, times
from .._pointwise import multiply_rows
from .._weights import stacked_taps, torchsparse_taps
from .tensor import Range, SparseBase, check_rows, locate


class Rule(Protocol):
    """Where a layer's taps and outputs lie."""

    @property
    def geometry(self) -> Geometry: ...

    def resample(self, level: Level, spatial_range: Range | None) -> tuple[Level, Range | None]:
        """The output sites of a layer that makes its own, and their range."""


class Placement(NamedTuple):
    level: Level
    stride: Triple
    spatial_range: Range | None


class Origin(NamedTuple):
    """What a forward layer leaves in `kmaps` for the transposed layer that undoes it."""

    input: Placement
    geometry: Geometry


def centre(size: Triple) -> Triple:
    return (size[0] - 1) // 2, (size[1] - 1) // 2, (size[2] - 1) // 2


def tiles(geometry: Geometry) -> bool:
    return all(step in (1, taps) for step, taps in zip(geometry.stride, geometry.size, strict=True))


def checked_geometry(
    check: Checker, size: Size, stride: Size, padding: Size = 0, dilation: Size = 1
) -> Geometry:
    geometry = Geometry.checked(check, size, stride, padding, dilation)
    if any(step > 1 and taps > 1 for step, taps in zip(geometry.dilation, geometry.size, strict=True)):
        warnings.warn(
            f"{check.op}: dilation={dilation} is ignored, as torchsparse ignores it, so that checkpoints give"
            " the same results. points_kernels.sparse.Conv3d dilates.",
            stacklevel=3,
        )
    return geometry._replace(dilation=ONES)


def convolve(
    check: Checker,
    x: SparseBase,
    weight: Tensor,
    bias: Tensor | None,
    rule: Rule,
    transposed: bool,
    generative: bool = False,
) -> Any:
    geometry = rule.geometry
    pointwise = geometry.size == geometry.stride == ONES
    weight = _check_parameters(check, x.feats, weight, bias, geometry.size)
    if pointwise:  # callers send features of any shape through these, whatever the coordinates
        return x._like(multiply_rows(x.feats, weight[0], bias))

    own_stride = check_rows(check, x)
    source = Placement(locate(x, x.coords, own_stride), own_stride, x.spatial_range)
    _, kmaps = x._maps()
    stride = _divided(check, own_stride, geometry) if transposed else times(own_stride, geometry.stride)
    key = (stride if transposed else own_stride, geometry.size, geometry.stride)
    origin = kmaps.get(key) if transposed and not generative else None
    if origin is not None:
        geometry = origin.geometry
    elif not transposed:
        kmaps[key] = Origin(source, geometry)

    if geometry.stride == ONES and not generative:
        target = source
    elif generative or not transposed:
        level, spatial_range = rule.resample(source.level, x.spatial_range)
        target = Placement(level, stride, spatial_range)
    elif origin is not None:
        target = origin.input._replace(level=origin.input.level.to(x.coords.device))
    else:
        target = _recall(check, x, stride)

    pairs = source.level.pairs(target.level, geometry, transposed=transposed)
    out = x._like(sparse_conv(x.feats, torchsparse_taps(weight, geometry.size).flatten(0, 2), bias, pairs, 1))
    if target is not source:
        out.coords, out.stride, out.spatial_range = target.level.coords(), stride, target.spatial_range
    _remember(x, source)
    _remember(out, target)
    return out


def _check_parameters(
    check: Checker, feats: Any, weight: Tensor, bias: Tensor | None, size: Triple
) -> Tensor:
    leading = ("N",) * max(getattr(feats, "ndim", 2) - 1, 0)
    check.tensor("feats", feats, FLOATS, (*leading, "C"))
    weight = stacked_taps(check, "weight", weight, size)
    if weight.shape[1] != feats.shape[-1]:
        raise check.error(
            f"the kernel expects {weight.shape[1]} input channels, but the input has {feats.shape[-1]}"
        )
    if bias is not None:
        check.tensor("bias", bias, FLOATS, weight.shape[2:])
    return weight


def _divided(check: Checker, stride: Triple, geometry: Geometry) -> Triple:
    steps = list(zip(stride, geometry.stride, strict=True))
    if any(own % step for own, step in steps):
        raise check.error(f"a transposed stride must divide the tensor's, {stride}, got {geometry.stride}")
    return check.integers("stride", [own // step for own, step in steps], 1)


def _remember(x: SparseBase, placement: Placement) -> None:
    cmaps, kmaps = x._maps()
    cmaps[placement.stride], kmaps[placement.stride] = x._cmaps_entry(), placement.level


def _recall(check: Checker, x: SparseBase, stride: Triple) -> Placement:
    cmaps, _ = x._maps()
    if stride not in cmaps:
        raise check.error(
            f"a transposed layer needs the coordinates at stride {stride}, but the input's cmaps hold only"
            f" {sorted(cmaps)}. Give it the caches of a tensor that was downsampled from there"
        )
    coords, spatial_range = cmaps[stride] if isinstance(cmaps[stride], tuple) else (cmaps[stride], None)
    coords = Checker(check.op).tensor(f"cmaps[{stride}]", coords, INTEGERS, ("N", 4))
    return Placement(locate(x, coords.to(x.coords.device), stride), stride, spatial_range)


class Conv3dBase(nn.Module):
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        dilation: Size,
        bias: bool,
        transposed: bool,
        *,
        flat_if_strided: bool,
    ) -> None:
        super().__init__()
        check = Checker("Conv3d")
        self.in_channels = check.integer("in_channels", in_channels, 1)
        self.out_channels = check.integer("out_channels", out_channels, 1)
        self.kernel_size, self.stride, _, _ = Geometry.checked(check, kernel_size, stride, 0, dilation)
        self.dilation, self.transposed = dilation, transposed
        self.kernel_volume = math.prod(self.kernel_size)
        flat = self.kernel_volume == 1 and (flat_if_strided or self.stride == ONES)
        taps = () if flat else (self.kernel_volume,)
        self.kernel = nn.Parameter(torch.empty(*taps, in_channels, out_channels))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(
            self.kernel_volume * (self.out_channels if self.transposed else self.in_channels)
        )
        nn.init.uniform_(self.kernel, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride},"
            f" bias={self.bias is not None}, transposed={self.transposed}"
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """The dialects disagree on whether a strided size-1 kernel has an axis of taps, so either loads."""
        key, matrix = f"{prefix}kernel", (self.in_channels, self.out_channels)
        if self.kernel_volume == 1 and getattr(state_dict.get(key), "shape", None) in (matrix, (1, *matrix)):
            state_dict[key] = state_dict[key].reshape(self.kernel.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
