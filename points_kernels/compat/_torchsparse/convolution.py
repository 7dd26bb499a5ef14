"""Convolution, for either dialect.

A dialect's `conv3d` turns its arguments into a `Rule`. Each kind of layer then has one function here that
picks its `_Route`, and `convolve` moves the features along that.
"""

import math
import warnings
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ..._core.checks import Checker, Triple
from ..._core.dtypes import FLOATS
from ...ops.conv import check_in_channels, sparse_conv
from ...topology.kernel import ONES, BoxKernel, Size
from .._common.coords import CoordsBinding, times
from .._common.pointwise import multiply_rows
from .._weights import stacked_taps, torchsparse_taps
from .caches import Caches, ForwardLayer, Grid, Range
from .dialect import Dialect
from .tensor import SparseBase, check_rows, with_feats

_Sparse = TypeVar("_Sparse", bound=SparseBase)


class Rule(Protocol):
    """Where a layer's taps and outputs lie."""

    @property
    def kernel(self) -> BoxKernel: ...

    def resample(
        self, source: CoordsBinding, spatial_range: Range | None
    ) -> tuple[CoordsBinding, Range | None]:
        """The output sites of a layer that makes its own, and their range."""


class _Route(NamedTuple):
    target: Grid
    kernel: BoxKernel


def steps_by_size(kernel: BoxKernel) -> bool:
    """Whether each axis is unstrided, or strided by the kernel's size."""
    return all(step in (1, taps) for step, taps in zip(kernel.stride, kernel.size, strict=True))


def checked_kernel(
    check: Checker, size: Size, stride: Size, padding: Size = (0, 0, 0), dilation: Size = 1
) -> BoxKernel:
    steps = (dilation,) * 3 if type(dilation) is int else dilation  # tuples are checked only once
    kernel = BoxKernel.checked(check, size, stride, padding, steps)
    if any(step > 1 and taps > 1 for step, taps in zip(kernel.dilation, kernel.size, strict=True)):
        warnings.warn(
            f"{check.op}: dilation={dilation} is ignored, as torchsparse ignores it, so that checkpoints give"
            " the same results. points_kernels.sparse.Conv3d dilates.",
            stacklevel=3,
        )
    return kernel._replace(dilation=ONES)


def convolve(
    check: Checker,
    x: _Sparse,
    weight: Tensor,
    bias: Tensor | None,
    rule: Rule,
    *,
    transposed: bool,
    generative: bool = False,
    tf32: bool = False,
) -> _Sparse:
    size = rule.kernel.size
    weight = _check_parameters(check, x.feats, weight, bias, size)
    if size == rule.kernel.stride == ONES:  # callers send features of any shape through these
        return with_feats(x, multiply_rows(x.feats, weight[0], bias))

    stride, caches = check_rows(check, x), Caches(x)
    source = Grid(caches.bind(x.coords, stride), stride, x.spatial_range)
    if generative:
        target, kernel = _generate(check, source, rule)
    elif transposed:
        target, kernel = _upsample(check, source, rule, caches)
    else:
        caches.store_layer(ForwardLayer(source, rule.kernel))
        target, kernel = (
            _Route(source, rule.kernel) if rule.kernel.stride == ONES else _downsample(source, rule)
        )

    pairs = source.binding.sites.kernel_map(target.binding.sites, kernel, transposed=transposed)
    taps = torchsparse_taps(weight, size).flatten(0, 2)
    out = with_feats(x, sparse_conv(x.feats, taps, bias, pairs, 1, tf32=tf32))
    if target is not source:
        out.coords = target.binding.coords()
        out.stride, out.spatial_range = target.stride, target.spatial_range
    caches.store_grid(source, x.coords)
    caches.store_grid(target, out.coords)
    return out


def _downsample(source: Grid, rule: Rule) -> _Route:
    binding, spatial_range = rule.resample(source.binding, source.spatial_range)
    return _Route(Grid(binding, times(source.stride, rule.kernel.stride), spatial_range), rule.kernel)


def _generate(check: Checker, source: Grid, rule: Rule) -> _Route:
    stride = _divided(check, source.stride, rule.kernel)
    binding, spatial_range = rule.resample(source.binding, source.spatial_range)
    return _Route(Grid(binding, stride, spatial_range), rule.kernel)


def _upsample(check: Checker, source: Grid, rule: Rule, caches: Caches) -> _Route:
    """Back through the forward layer of the same size and stride, or else onto the sites in `cmaps`."""
    stride, device = _divided(check, source.stride, rule.kernel), source.binding.sites.coords.device
    undone = caches.layer_from(stride, rule.kernel)
    kernel = rule.kernel if undone is None else undone.kernel
    if kernel.stride == ONES:
        return _Route(source, kernel)
    if undone is None:
        return _Route(caches.grid_at(check, stride, device), kernel)
    return _Route(undone.input._replace(binding=undone.input.binding.to(device)), kernel)


def _check_parameters(
    check: Checker, feats: Any, weight: Tensor, bias: Tensor | None, size: Triple
) -> Tensor:
    leading = ("N",) * max(getattr(feats, "ndim", 2) - 1, 0)
    check.tensor("feats", feats, FLOATS, (*leading, "C"))
    weight = stacked_taps(check, "weight", weight, size)
    check_in_channels(check, "the kernel", weight.shape[1], "the input", feats.shape[-1])
    if bias is not None:
        check.tensor("bias", bias, FLOATS, weight.shape[2:])
    return weight


def _divided(check: Checker, stride: Triple, kernel: BoxKernel) -> Triple:
    steps = list(zip(stride, kernel.stride, strict=True))
    if any(own % step for own, step in steps):
        raise check.error(f"a transposed stride must divide the tensor's, {stride}, got {kernel.stride}")
    return check.integers("stride", [own // step for own, step in steps], 1)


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
        dialect: Dialect,
    ) -> None:
        super().__init__()
        check = Checker("Conv3d")
        self.in_channels = check.integer("in_channels", in_channels, 1)
        self.out_channels = check.integer("out_channels", out_channels, 1)
        self.kernel_size, self.stride, _, _ = BoxKernel.checked(check, kernel_size, stride, 0, dilation)
        self.dilation, self.transposed = dilation, transposed
        self.kernel_volume = math.prod(self.kernel_size)
        flat = self.kernel_volume == 1 and (dialect.flat_strided_kernel or self.stride == ONES)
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
