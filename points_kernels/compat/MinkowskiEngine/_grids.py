"""From a sparse tensor's parts to torch's dense and COO tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.checks import Checker
from ._axes import PerAxis, per_axis
from ._coordinates import CoordinateSet

Converted = tuple[Tensor, Tensor, Tensor]  # the tensor, its least coordinate, and the tensor stride


class _Cells:
    """A set's coordinates, split up for indexing."""

    def __init__(self, check: Checker, found: CoordinateSet, contract: bool) -> None:
        coordinates = found.coordinates()
        self._check, self._contract = check, contract
        self.batch, self.positions = coordinates[:, :1].long(), coordinates[:, 1:]
        self.stride = torch.tensor(found.tensor_stride(), dtype=torch.int32)
        self._step = self.stride.clamp(min=1).to(coordinates.device)  # global pooling leaves a stride of 0

    def least(self) -> Tensor:
        if not len(self.positions):
            return self.positions.new_zeros(1, len(self.stride))
        return self.positions.amin(0, keepdim=True)

    def corner(self, name: str, value: PerAxis) -> Tensor:
        value = value.flatten() if isinstance(value, Tensor) else value
        corner = self.positions.new_tensor([per_axis(self._check, name, value, len(self.stride), -(2**31))])
        if (corner % self._step).any():
            raise self._check.error(
                f"{name} must be a multiple of the tensor stride, {self.stride.tolist()};"
                f" got {corner[0].tolist()}"
            )
        return corner

    def contracted(self, positions: Tensor) -> Tensor:
        return positions // self._step if self._contract else positions

    def indices(self, origin: Tensor | int, shape: Sequence[int] | None) -> tuple[Tensor, list[int]]:
        """int64 `[N, 1 + D]` from `origin` on, and the `shape`, by default the least that holds them."""
        indices = torch.cat([self.batch, self.contracted(self.positions.long() - origin)], 1)
        if (indices < 0).any():
            raise self._check.error(
                f"the least coordinate, {self.least()[0].tolist()}, is negative or lies before the grid's"
                " start; pass a min_coordinate that is not above it"
            )
        needed = (indices.amax(0) + 1).tolist() if len(indices) else [0] * indices.shape[1]
        shape = needed if shape is None else list(shape)
        if any(length < least for length, least in zip(shape, needed, strict=True)):
            raise self._check.error(f"the batch and spatial sizes must be at least {needed}, got {shape}")
        return indices, shape


def to_grid(
    check: Checker,
    features: Tensor,
    found: CoordinateSet,
    shape: Sequence[int] | None,
    min_coordinate: PerAxis | None,
    contract: bool,
) -> Converted:
    cells = _Cells(check, found, contract)
    if shape is not None:
        clouds, _, *lengths = check.sequence("shape", shape, 2 + found.ndim)
        shape = [check.integer("shape", length, 0) for length in (clouds, *lengths)]
    corner = cells.least() if min_coordinate is None else cells.corner("min_coordinate", min_coordinate)
    indices, (clouds, *lengths) = cells.indices(0 if min_coordinate is None else corner, shape)
    check.result_fits("the coordinates", clouds, features.shape[1], *lengths)
    grid = features.new_zeros(clouds, features.shape[1], *lengths)
    grid.movedim(1, -1).index_put_(indices.unbind(1), features)
    return grid, corner, cells.stride


def to_coo(
    check: Checker,
    features: Tensor,
    found: CoordinateSet,
    min_coords: PerAxis | None,
    max_coords: PerAxis | None,
    contract: bool,
) -> Converted:
    cells = _Cells(check, found, contract)
    corner = cells.least() if min_coords is None else cells.corner("min_coords", min_coords)
    indices, shape = cells.indices(corner, None)
    if max_coords is not None:
        lengths = cells.contracted(cells.corner("max_coords", max_coords) - corner)[0] + 1
        indices, shape = cells.indices(corner, [shape[0], *lengths.tolist()])
    coo = torch.sparse_coo_tensor(indices.T, features, (*shape, features.shape[1]), check_invariants=False)
    return coo, cells.contracted(corner), cells.stride
