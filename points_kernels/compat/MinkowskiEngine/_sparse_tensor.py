"""The sparse tensor and the field, each of which makes the other."""

import warnings
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import Checker, frames_to_caller
from ..._core.dtypes import POSITIONS, acc_dtype
from ...ops.interpolate import interpolate, spread
from ._axes import PerAxis, per_axis
from ._coordinates import CoordinateSet, floored
from ._corners import corners_of
from ._enums import GPUMemoryAllocatorType, MinkowskiAlgorithm
from ._enums import SparseTensorQuantizationMode as Mode
from ._grids import to_coo, to_grid
from ._keys import CoordinateMapKey
from ._manager import CoordinateManager
from ._merging import MERGING_MODES, merge, rows_or_zeros
from ._tensor import Device, Operation, TensorBase, check_same_manager, check_tensor


class SparseTensor(TensorBase):
    """`[N, C]` features at int32 `[N, 1 + D]` coordinates: the batch id, then multiples of the tensor stride.

    Give either `coordinates`, or a key and its manager. Rows at one coordinate are merged as
    `quantization_mode` says, and keep the order in which the coordinates first occur.
    """

    unique_index: Tensor
    """Of a tensor that was given coordinates: the first of the given rows at each site."""
    inverse_mapping: Tensor
    """Likewise: the site of each given row."""

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: Device = None,
    ) -> None:
        check = Checker("SparseTensor")
        coordinates = self._accept(
            check, features, coordinates, coordinate_map_key, coordinate_manager, quantization_mode, device
        )
        if coordinates is not None:
            self._insert(check, coordinates, per_axis(check, "tensor_stride", tensor_stride, self.D, 0))
        if requires_grad is not None:
            self.requires_grad_(requires_grad)

    def _insert(self, check: Checker, coordinates: Tensor, stride: list[int]) -> None:
        if coordinates.dtype != torch.int32:
            message = (
                f"SparseTensor: coordinates of {coordinates.dtype} are floored to int32; pass them as that"
            )
            warnings.warn(message, stacklevel=frames_to_caller())
        found, self.unique_index, self.inverse_mapping = CoordinateSet.of(
            check, floored(check, coordinates), stride
        )
        mode, repeats = self.quantization_mode, len(coordinates) - len(found)
        if not repeats:
            self._features = self._features.clone()  # so that in-place layers spare the caller's tensor
        elif mode in MERGING_MODES:
            self._features = merge(check, self._features, self.inverse_mapping, len(found), mode)
        else:
            raise check.error(f"{repeats} coordinates are duplicates, which {mode.name} does not merge")
        self._key = self._manager._add(found, "")

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        return self._key

    @coordinate_map_key.setter
    def coordinate_map_key(self, key: CoordinateMapKey) -> None:
        self._key, self._C = key, None

    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: PerAxis | None = None,
        contract_stride: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The `[B, C, ...]` grid, the `[1, D]` least coordinate, and the tensor stride.

        The grid starts at `min_coordinate` if there is one, and otherwise at zero.
        """
        check = Checker("SparseTensor.dense")
        features = self._checked(check, (self.dtype,))
        return to_grid(check, features, self._set(), shape, min_coordinate, contract_stride)

    def sparse(
        self,
        min_coords: PerAxis | None = None,
        max_coords: PerAxis | None = None,
        contract_coords: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """torch's `[B, ..., C]` COO tensor from the least coordinate on, that coordinate, and the stride."""
        check = Checker("SparseTensor.sparse")
        self._checked(check, (self.dtype,))
        return to_coo(check, self.F, self._set(), min_coords, max_coords, contract_coords)

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Interpolates at `[M, 1 + D]` points. Absent corners count as zeros."""
        check = Checker("features_at_coordinates")
        return self._interpolated(check, *corners_of(check, self._set(), query_coordinates))

    def interpolate(self, X: "TensorField") -> "TensorField":
        check = Checker("SparseTensor.interpolate")
        if not isinstance(X, TensorField):
            raise check.type_error("X", "a TensorField", X)
        return X._like(self.features_at_coordinates(X._stored_coordinates()))

    def slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """Gives each point the features of its voxel, or zeros if that is absent.

        The points of a `SparseTensor` are the rows that it was made from, before they were merged.
        """
        check = Checker("SparseTensor.slice")
        field = check_tensor(check, "X", X)._as_field()
        return field._like(self._at_points(check, field))

    def cat_slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """As `slice`, followed by each point's own features."""
        check = Checker("SparseTensor.cat_slice")
        field = check_tensor(check, "X", X)._as_field()
        return field._like(torch.cat([self._at_points(check, field), field.F], 1))

    def _as_field(self) -> "TensorField":
        rows = getattr(self, "inverse_mapping", ...)
        return TensorField(self.F[rows], self._fetch_coordinates()[rows], coordinate_manager=self._manager)

    def _at_points(self, check: Checker, field: "TensorField") -> Tensor:
        return rows_or_zeros(self._checked(check, (self.dtype,)), field._rows_in(check, self._set()))

    def _interpolated(self, check: Checker, rows: Tensor, weights: Tensor) -> Tensor:
        return interpolate(self._checked(check), rows, weights.to(acc_dtype(self.dtype)))

    def _set(self) -> CoordinateSet:
        return self._manager._set(self._key)

    def _stored_coordinates(self) -> Tensor:
        return self._set().sites.coords

    def _fetch_coordinates(self) -> Tensor:
        return self._set().coordinates()

    def _like(self, features: Tensor) -> "SparseTensor":
        return assemble(features, self._key, self._manager)

    def _combined(self, symbol: str, operation: Operation, other: Any) -> "SparseTensor":
        if not isinstance(other, SparseTensor) or other._key == self._key:
            return super()._combined(symbol, operation, other)
        check = Checker(f"SparseTensor {symbol}")
        check_same_manager(check, self, other)
        left, right = (x._checked(check, (x.dtype,)) for x in (self, other))
        key, places = self._manager._union(check, [self._key, other._key])
        # The union begins with the left operand's rows. Those that the right one lacks stay as they are.
        left = torch.cat([left, left.new_zeros(self._manager.size(key) - len(left), left.shape[1])])
        rows = places[len(self) :]
        combined = operation(left[rows], right)
        return assemble(left.to(combined.dtype).index_copy(0, rows, combined), key, self._manager)


def assemble(features: Tensor, key: CoordinateMapKey, manager: CoordinateManager) -> SparseTensor:
    """A tensor from parts that are known to fit."""
    x = object.__new__(SparseTensor)
    x._features, x._key, x._manager, x.quantization_mode = features, key, manager, Mode.RANDOM_SUBSAMPLE
    return x


def check_sparse(check: Checker, name: str, value: object) -> SparseTensor:
    if not isinstance(value, SparseTensor):
        raise check.type_error(name, "a SparseTensor", value)
    return value


def _check_mode(check: Checker, mode: Mode) -> Mode:
    if mode not in MERGING_MODES:
        names = ", ".join(option.name for option in MERGING_MODES)
        raise check.error(f"quantization_mode must be one of {names}; got {mode}")
    return mode


class TensorField(TensorBase):
    """`[N, C]` features at float `[N, 1 + D]` points, batch id first. Nothing is merged until `sparse`."""

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: Device = None,
    ) -> None:
        check = Checker("TensorField")
        mode = _check_mode(check, quantization_mode)
        self._C = self._accept(
            check, features, coordinates, coordinate_field_map_key, coordinate_manager, mode, device
        )
        if self._C is not None:
            self._key = self._manager.insert_field(self._C, tensor_stride)
        if requires_grad is not None:
            self.requires_grad_(requires_grad)

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        return self._key

    def sparse(
        self,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """Merges the points in each cell of a new set, in first-point order, or of the key's set."""
        check, manager, key = Checker("TensorField.sparse"), self._manager, coordinate_map_key
        mode = _check_mode(check, self.quantization_mode if quantization_mode is None else quantization_mode)
        features = self._checked(check, (self.dtype,))
        if key is None:
            key, (_, places) = manager.field_to_sparse_insert_and_map(self._key, tensor_stride)
        else:
            places = self._rows_in(check, manager._set(key))
        return assemble(merge(check, features, places, manager.size(key), mode), key, manager)

    def splat(self) -> SparseTensor:
        """Spreads each point's features over the corners of its cell. It is the adjoint of `interpolate`."""
        check, points = Checker("TensorField.splat"), self._stored_coordinates()
        features, cells = self._checked(check), floored(check, points)
        steps = cells.new_tensor([(0, *step) for step in product((0, 1), repeat=self.D)])
        key, _ = self._manager.insert_and_map((cells[:, None] + steps).flatten(0, 1))
        found = self._manager._set(key)
        rows, weights = corners_of(check, found, points)
        return assemble(
            spread(features, rows, weights.to(acc_dtype(self.dtype)), len(found)), key, self._manager
        )

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """Each point's row in the set under that key, or -1."""
        return self._rows_in(Checker("inverse_mapping"), self._manager._set(sparse_tensor_map_key))

    def _rows_in(self, check: Checker, found: CoordinateSet) -> Tensor:
        points = check.tensor("the field", self._stored_coordinates(), POSITIONS, ("N", 1 + found.ndim))
        if 0 in found.stride:  # after global pooling, a cloud is one cell
            return found.rows_of_clouds(points[:, 0])
        return found.rows_around(check, points, 1)[:, 0]

    def _as_field(self) -> "TensorField":
        return self

    def _stored_coordinates(self) -> Tensor:
        return self._manager._field(self._key)

    def _fetch_coordinates(self) -> Tensor:
        return self._stored_coordinates().clone()

    def _like(self, features: Tensor) -> "TensorField":
        field = object.__new__(TensorField)
        field._features, field._key, field._manager = features, self._key, self._manager
        field.quantization_mode = self.quantization_mode
        return field
