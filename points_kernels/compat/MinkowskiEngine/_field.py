"""Features at continuous points."""

from itertools import product

from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS, acc_dtype
from ...ops.interpolate import spread
from ._axes import PerAxis
from ._coordinates import CoordinateSet, floored
from ._corners import corners_of
from ._enums import GPUMemoryAllocatorType, MinkowskiAlgorithm
from ._enums import SparseTensorQuantizationMode as Mode
from ._keys import CoordinateMapKey
from ._manager import CoordinateManager
from ._merging import MERGING_MODES, merge
from ._sparse_tensor import SparseTensor, assemble
from ._tensor import Device, TensorBase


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
