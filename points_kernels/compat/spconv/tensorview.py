"""The part of `cumm.tensorview` that carries arrays to and from the voxel generators."""

import numpy as np

__all__ = ["Tensor", "from_numpy"]


class Tensor:
    """A view of a NumPy array."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    def dim(self, axis: int) -> int:
        return self._array.shape[axis]

    def cpu(self) -> "Tensor":
        return self

    def numpy(self) -> np.ndarray:
        """A copy."""
        return self._array.copy()

    def numpy_view(self) -> np.ndarray:
        return self._array


def from_numpy(array: np.ndarray) -> Tensor:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: array must be a NumPy array, got {type(array).__name__}")
    return Tensor(array)
