"""The names of a manager's coordinate sets."""

from collections.abc import Sequence
from typing import Any

Name = tuple[tuple[int, ...], str]


class CoordinateMapKey:
    """A tensor stride and a string id. Given only a number of columns, it waits for `set_key`."""

    def __init__(self, tensor_stride: int | Sequence[int], string_id: str = "") -> None:
        self._name: Name | None = None
        if isinstance(tensor_stride, int):
            self._columns = tensor_stride
        else:
            self.set_key(tensor_stride, string_id)

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        """Takes both parts, or the pair that `get_key` gives."""
        if string_id is None:
            tensor_stride, string_id = tensor_stride
        self._name = tuple(map(int, tensor_stride)), string_id
        self._columns = 1 + len(tensor_stride)

    def is_key_set(self) -> bool:
        return self._name is not None

    def get_key(self) -> tuple[list[int], str]:
        if self._name is None:
            raise RuntimeError("CoordinateMapKey: the key is not set")
        return list(self._name[0]), self._name[1]

    def get_tensor_stride(self) -> list[int]:
        return self.get_key()[0]

    def get_coordinate_size(self) -> int:
        return self._columns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"CoordinateMapKey{self.get_key() if self._name else (self._columns,)}"
