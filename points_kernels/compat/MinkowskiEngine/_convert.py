"""Between sparse tensors, dense grids and points."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import Checker
from ._axes import check_dimension
from ._base import MinkowskiModuleBase
from ._corners import corners_of, listed
from ._sparse_tensor import SparseTensor, TensorField, check_sparse
from ._tensor import Device, TensorBase, check_tensor


def _check_grid(check: Checker, grid: Tensor) -> Tensor:
    if not isinstance(grid, Tensor):
        raise check.type_error("the grid", "a Tensor", grid)
    check_dimension(check, "the grid's number of spatial axes", grid.dim() - 2)
    return grid


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """The int32 coordinates of every cell of a `[B, C, ...]` grid, in row-major order."""
    check_dimension(Checker("dense_coordinates"), "the shape's number of spatial axes", len(shape) - 2)
    return torch.cartesian_prod(
        *(torch.arange(length, dtype=torch.int32) for length in (shape[0], *shape[2:]))
    )


def to_sparse(
    x: Tensor, format: str | None = None, coordinates: Tensor | None = None, device: Device = None
) -> SparseTensor:
    """The cells that have a non-zero channel, in row-major order.

    `format` places the channels, as "BXXC" does; by default they follow the batch. `coordinates` is
    ignored, as it is in the original.
    """
    check = Checker("to_sparse")
    _check_grid(check, x)
    format = "BC".ljust(x.dim(), "X") if format is None else format
    if len(format) != x.dim() or format.rfind("B") != 0 or format.count("C") != 1:
        raise check.error(f"format must have {x.dim()} letters: B first, and one C; got {format!r}")
    cells = x.movedim(format.index("C"), -1)
    occupied = (cells != 0).any(-1)
    return SparseTensor(cells[occupied], occupied.nonzero().int(), device=device)


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    """Every cell of a `[B, C, ...]` grid, at `coordinates` if there are any."""
    features = _check_grid(Checker("to_sparse_all"), dense_tensor).movedim(1, -1).flatten(0, -2)
    coordinates = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    return SparseTensor(features, coordinates, device=features.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Takes a field or a grid. As in the original, zeros are removed only if `coordinates` is given too."""

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        return check_sparse(Checker("MinkowskiToDenseTensor"), "input", input).dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: TensorBase) -> Tensor:
        return check_tensor(Checker("MinkowskiToFeature"), "x", x).F


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`features_at_coordinates`. On request, also each corner's (input row, output row), and its weight."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        check = Checker("MinkowskiInterpolation")
        corners = corners_of(check, check_sparse(check, "input", input)._set(), tfield)
        features = input._interpolated(check, *corners)
        if not (self.return_kernel_map or self.return_weights):
            return features
        in_rows, out_rows, weights = listed(*corners, tfield.dtype)
        extras = ((in_rows, out_rows), self.return_kernel_map), (weights, self.return_weights)
        return features, *(extra for extra, wanted in extras if wanted)
