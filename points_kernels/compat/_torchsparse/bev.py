"""Layers that flatten one spatial axis, `dim`, into a bird's-eye view."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import sparse
from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...ops.conv import sparse_conv
from ...ops.kernel_map import KernelMap
from .._common.coords import times
from .dialect import dialect_of
from .tensor import SparseBase, as_native


class _Flattening(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        if dim not in (0, 1, 2):
            raise ValueError(f"{type(self).__name__}: dim must be a spatial axis, 0, 1 or 2, got {dim}")
        self.dim = dim

    def _flattened(self, feats: Tensor, coords: Tensor, reduce: str) -> sparse.SparseTensor:
        flat = coords.index_fill(1, coords.new_tensor(1 + self.dim, dtype=torch.int64), 0)
        return sparse.SparseTensor(feats, flat).coalesce(reduce)


class _Multiplying(_Flattening):
    """Has a matrix for each height."""

    bias: nn.Parameter | None

    def _add_parameters(self, in_channels: int, out_channels: int, n_kernels: int, bias: bool) -> None:
        self.in_channels, self.out_channels, self.n_kernels = in_channels, out_channels, n_kernels
        self.kernel = nn.Parameter(torch.empty(n_kernels, in_channels, out_channels))
        self.register_parameter("bias", nn.Parameter(torch.zeros(1, out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels)
        nn.init.uniform_(self.kernel, -bound, bound)

    def _multiply(self, check: Checker, feats: Tensor, coords: Tensor) -> Tensor:
        """A convolution that pairs each row with itself, through the tap of its height."""
        check.tensor("feats", feats, FLOATS, ("N", self.in_channels))
        check.tensor("kernel", self.kernel, FLOATS, ("n", "Cin", "Cout"))
        heights, rows = coords[:, 1 + self.dim].long().sort(stable=True)
        if len(rows) and not 0 <= heights[0] <= heights[-1] < self.n_kernels:
            raise check.error(
                f"heights must be from 0 to {self.n_kernels - 1}, got {int(heights[0])} to {int(heights[-1])}"
            )
        starts = torch.searchsorted(heights, torch.arange(self.n_kernels + 1, device=rows.device))
        every_row = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        pairs = KernelMap(rows.int(), rows.int(), starts, every_row, every_row)
        return sparse_conv(feats, self.kernel, None if self.bias is None else self.bias[0], pairs, 1)


class _OnGrid(_Flattening):
    """Has a dense output."""

    offset: Tensor
    shape: Tensor

    def _add_grid(self, shape: Sequence[int] | Tensor, offset: Sequence[int]) -> None:
        check = Checker(type(self).__name__)
        corner = check.integers("offset", offset, -(2**31))
        self.register_buffer("offset", torch.tensor([[*corner, 0]], dtype=torch.int32))
        self.register_buffer("shape", torch.tensor(check.integers("shape", shape, 1), dtype=torch.int32))

    def _cells(self, coords: Tensor, stride: Sequence[int]) -> Tensor:
        """`offset` counts the finest voxels, in either dialect."""
        return coords + -self.offset.roll(1, 1) // coords.new_tensor((1, *stride))

    def _dense(self, voxels: sparse.SparseTensor, heights: int) -> Tensor:
        """`[B, heights * C, H, W]`."""
        shape = self.shape.tolist()
        shape[self.dim] = heights
        return sparse.to_dense(voxels, shape).movedim(2 + self.dim, 1).flatten(1, 2).contiguous()


def _in_dialect_of(x: SparseBase, voxels: sparse.SparseTensor, stride: Any) -> SparseBase:
    dialect = dialect_of(x)
    return dialect.tensor_class(
        voxels.feats, dialect.coords_format(stride).from_native(voxels.coords), stride
    )


class ToBEVReduction(_Flattening):
    """Zeroes the height, and averages the rows that then coincide."""

    def __init__(self, dim: int = 1) -> None:
        super().__init__(dim)

    def forward(self, input: SparseBase) -> SparseBase:
        coords = as_native(Checker("ToBEVReduction"), input).coords
        return _in_dialect_of(input, self._flattened(input.feats, coords, "mean"), input.stride)


class ToBEVConvolution(_Multiplying):
    """Multiplies each row by its height's matrix, zeroes the height, coarsens by `stride` and sums."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        n_kernels: int,
        stride: int = 1,
        dim: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__(dim)
        self.stride = Checker("ToBEVConvolution").integer("stride", stride, 1)
        self._add_parameters(in_channels, out_channels, n_kernels, bias)

    def forward(self, input: SparseBase) -> SparseBase:
        check, step = Checker("ToBEVConvolution"), (self.stride, self.stride, self.stride)
        coords = as_native(check, input).coords
        feats = self._multiply(check, input.feats, coords)
        voxels = self._flattened(feats, coords // coords.new_tensor((1, *step)), "sum")
        return _in_dialect_of(input, voxels, times(input.s, step))


class ToDenseBEVConvolution(_Multiplying, _OnGrid):
    """Multiplies each row by its height's matrix, and sums into `[B, Cout, H, W]`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shape: Sequence[int] | Tensor,
        offset: Sequence[int] = (0, 0, 0),
        dim: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__(dim)
        self._add_grid(shape, offset)
        self._add_parameters(in_channels, out_channels, int(self.shape[dim]), bias)

    def forward(self, input: SparseBase) -> Tensor:
        check = Checker("ToDenseBEVConvolution")
        coords = as_native(check, input).coords
        feats = self._multiply(check, input.feats, coords)
        return self._dense(self._flattened(feats, self._cells(coords, input.stride), "sum"), 1)


class ToBEVHeightCompression(_OnGrid):
    """Sums into `[B, D * C, H, W]`, at channel `height * C + c`. Heights are clamped into the grid."""

    def __init__(
        self, channels: int, shape: Sequence[int] | Tensor, offset: Sequence[int] = (0, 0, 0), dim: int = 1
    ) -> None:
        super().__init__(dim)
        self.channels = channels
        self._add_grid(shape, offset)

    def forward(self, input: SparseBase) -> Tensor:
        check, heights = Checker("ToBEVHeightCompression"), int(self.shape[self.dim])
        cells = self._cells(as_native(check, input).coords, input.stride)
        cells[:, 1 + self.dim].clamp_(0, heights - 1)
        feats = check.tensor("feats", input.feats, FLOATS, ("N", self.channels))
        return self._dense(sparse.SparseTensor(feats, cells).coalesce("sum"), heights)
