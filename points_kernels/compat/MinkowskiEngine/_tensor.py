"""What sparse tensors and fields share: features, a key and a manager."""

import builtins
import numbers
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, POSITIONS
from ._axes import check_dimension
from ._enums import SparseTensorQuantizationMode
from ._fusion import Provenance, forget
from ._keys import CoordinateMapKey
from ._manager import CoordinateManager
from ._settings import default_manager

_Self = TypeVar("_Self", bound="TensorBase")
Device = torch.device | str | int | None
Operation = Callable[[Tensor, Any], Tensor]


class TensorBase:
    """`[N, C]` features, on the coordinates that a manager has under a key."""

    quantization_mode: SparseTensorQuantizationMode
    _features: Tensor
    _key: CoordinateMapKey
    _manager: CoordinateManager
    _C: Tensor | None = None
    _provenance: Provenance | None = None
    """Set while `_features` is a norm's result that no caller has seen."""

    def _accept(
        self,
        check: Checker,
        features: Tensor,
        coordinates: Tensor | None,
        key: CoordinateMapKey | None,
        manager: CoordinateManager | None,
        mode: SparseTensorQuantizationMode,
        device: Device,
    ) -> Tensor | None:
        """Checks and keeps a constructor's arguments, and gives back the coordinates on their device."""
        if not isinstance(features, Tensor):
            raise check.type_error("features", "a Tensor", features)
        if not isinstance(mode, SparseTensorQuantizationMode):
            raise check.type_error("quantization_mode", "a SparseTensorQuantizationMode", mode)
        if manager is not None and not isinstance(manager, CoordinateManager):
            raise check.type_error("coordinate_manager", "a CoordinateManager", manager)
        self._features, self.quantization_mode = features if device is None else features.to(device), mode
        if coordinates is None and key is not None and manager is not None:
            self._key, self._manager = key, manager
            self._checked(check, (features.dtype,))
            return None
        if coordinates is None or key is not None:
            raise check.error("give either coordinates, or a key together with its coordinate_manager")
        if isinstance(coordinates, Tensor) and device is not None:
            coordinates = coordinates.to(device)
        check.tensor("features", self._features, (features.dtype,), ("N", "C"))
        check.tensor("coordinates", coordinates, POSITIONS, (features.shape[0], "1 + D"))
        ndim = check_dimension(check, "D, the coordinates' columns after the first", coordinates.shape[1] - 1)
        self._manager = default_manager(ndim) if manager is None else manager
        if ndim != self._manager.D:
            raise check.error(f"the manager has {self._manager.D} spatial axes, but the coordinates {ndim}")
        return coordinates

    def _stored_coordinates(self) -> Tensor:
        """The manager's own tensor, on whichever axes. Its first column holds the batch ids."""
        raise NotImplementedError

    def _fetch_coordinates(self) -> Tensor:
        raise NotImplementedError

    def _like(self: _Self, features: Tensor) -> _Self:
        """Other features, on the same rows."""
        raise NotImplementedError

    def _checked(self, check: Checker, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
        """The features, for a layer that only reads them. A model may have assigned anything to `_F`."""
        stored = self._stored_coordinates()
        check.tensor("the coordinates", stored, POSITIONS, ("N", "1 + D"))
        return check.tensor("features", self._features, dtypes, (stored.shape[0], "C"))

    @property
    def F(self) -> Tensor:
        forget(self._provenance)
        return self._features

    features = F

    @property
    def _F(self) -> Tensor:
        return self.F

    @_F.setter
    def _F(self, features: Tensor) -> None:
        self._features, self._provenance = features, None

    @property
    def C(self) -> Tensor:
        """This tensor's own copy of its coordinates. Editing it does not move the sites."""
        if self._C is None:
            self._C = self._fetch_coordinates()
        return self._C

    coordinates = C

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self._key

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    @property
    def tensor_stride(self) -> list[int]:
        return self._key.get_tensor_stride()

    @property
    def D(self) -> int:
        return self._manager.D

    dimension = _D = D

    @property
    def shape(self) -> torch.Size:
        return self._features.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def device(self) -> torch.device:
        return self._features.device

    @property
    def requires_grad(self) -> bool:
        return self._features.requires_grad

    def size(self) -> torch.Size:
        return self.shape

    def get_device(self) -> int:
        return self._features.get_device()

    def __len__(self) -> int:
        return len(self._features)

    # Unlike torch's, these methods change the object itself.

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        self.F.requires_grad_(requires_grad)
        return self

    def detach(self: _Self) -> _Self:
        return self._changed(self.F.detach())

    def half(self: _Self) -> _Self:
        return self._changed(self.F.half())

    def bfloat16(self: _Self) -> _Self:
        return self._changed(self.F.bfloat16())

    def float(self: _Self) -> _Self:
        return self._changed(self.F.float())

    def double(self: _Self) -> _Self:
        return self._changed(self.F.double())

    def _changed(self: _Self, features: Tensor) -> _Self:
        self._F = features
        return self

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """The rows of each batch id, from 0 to the manager's largest."""
        return self._manager._rows_by_cloud(self._stored_coordinates()[:, 0].round())[1]

    _batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        return [self.F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        clouds = self.decomposition_permutations
        return [self.C[rows, 1:] for rows in clouds], [self.F[rows] for rows in clouds]

    def coordinates_at(self, batch_index: int) -> Tensor:
        return self.C[self.decomposition_permutations[batch_index], 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self.F[self.decomposition_permutations[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        rows = self.decomposition_permutations[batch_index]
        return self.C[rows, 1:], self.F[rows]

    def __add__(self: _Self, other: Any) -> _Self:
        return self._combined("+", operator.add, other)

    def __sub__(self: _Self, other: Any) -> _Self:
        return self._combined("-", operator.sub, other)

    def __mul__(self: _Self, other: Any) -> _Self:
        return self._combined("*", operator.mul, other)

    def __truediv__(self: _Self, other: Any) -> _Self:
        return self._combined("/", operator.truediv, other)

    def __iadd__(self: _Self, other: Any) -> _Self:
        return self._changed(self.F.add_(self._operand("+=", other)))

    def __isub__(self: _Self, other: Any) -> _Self:
        return self._changed(self.F.sub_(self._operand("-=", other)))

    def __imul__(self: _Self, other: Any) -> _Self:
        return self._changed(self.F.mul_(self._operand("*=", other)))

    def _combined(self: _Self, symbol: str, operation: Operation, other: Any) -> _Self:
        return self._like(operation(self.F, self._operand(symbol, other)))

    def _operand(self, symbol: str, other: Any) -> Tensor | builtins.float:
        if isinstance(other, Tensor | numbers.Real):
            return other  # type: ignore[return-value]
        check_same_rows(Checker(f"{type(self).__name__} {symbol}"), self, other)
        return other.F

    def __getstate__(self) -> dict[str, Any]:
        forget(self._provenance)  # a copy may share the features
        return {**vars(self), "_provenance": None}

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(\n  coordinates={self.C}\n  features={self._features}\n  key={self._key})"
        )


def check_tensor(check: Checker, name: str, value: _Self) -> _Self:
    if not isinstance(value, TensorBase):
        raise check.type_error(name, "a SparseTensor or a TensorField", value)
    return value


def check_same_manager(check: Checker, first: TensorBase, other: TensorBase) -> None:
    if first._manager is not other._manager:
        raise check.error(
            "the tensors must share a coordinate manager; pass coordinate_manager= when making the second"
        )


def check_same_rows(check: Checker, first: TensorBase, other: TensorBase) -> None:
    check_same_manager(check, first, check_tensor(check, "each operand", other))
    if first._key != other._key:
        raise check.error(f"the tensors must have the same key, got {first._key} and {other._key}")
    if first._stored_coordinates() is not other._stored_coordinates():
        raise check.error("a SparseTensor and a TensorField cannot be mixed; use sparse() or slice() first")
