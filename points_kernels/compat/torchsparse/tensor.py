"""The tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ... import sparse
from ..._core.checks import Checker, Triple
from ...sparse._geometry import Size
from .._level import Layout
from .._torchsparse.tensor import PointTensor, SparseBase, as_native, check_sparse, make_ntuple
from .utils import tensor_cache, to_dense

__all__ = [
    "PointTensor",
    "SparseTensor",
    "generative_add",
    "get_allow_negative_coordinates",
    "set_allow_negative_coordinates",
]

_allow_negative = False


def get_allow_negative_coordinates() -> bool:
    return _allow_negative


def set_allow_negative_coordinates(allow_negative_coordinates: bool) -> None:
    """Lets strided layers keep negative sites in spite of a `spatial_range`. Without one, they always do."""
    global _allow_negative
    _allow_negative = allow_negative_coordinates


class SparseTensor(SparseBase):
    """`[N, C]` features at `[N, 4]` coordinates: batch, x, y, z. `spatial_range` is (batch, X, Y, Z)."""

    _batch_first = True

    def __init__(
        self, feats: Any, coords: Any, stride: Size = 1, spatial_range: Sequence[int] | None = None
    ) -> None:
        super().__init__(feats, coords, stride)
        self.spatial_range = None if spatial_range is None else make_ntuple(spatial_range, len(spatial_range))
        self._caches = tensor_cache._cache_for_new_tensor()

    def dense(self) -> Tensor:
        """`[B, X, Y, Z, C]`."""
        return to_dense(self.feats, self.coords, self.spatial_range)

    @staticmethod
    def _new(feats: Any, coords: Any, stride: Size) -> "SparseTensor":
        return SparseTensor(feats, coords, stride)

    def _like(self, feats: Any) -> "SparseTensor":
        out = SparseTensor(feats, self.coords, self.stride, self.spatial_range)
        out._caches = self._caches
        return out

    @staticmethod
    def _layout(stride: Triple) -> Layout:
        return Layout()

    def _maps(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        return self._caches.cmaps, self._caches.kmaps

    def _cmaps_entry(self) -> Any:
        return self.coords, self.spatial_range


def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum on the sorted union of the coordinates, with `a`'s range and caches."""
    check = Checker("generative_add")
    check_sparse(check, a, SparseTensor)
    total = sparse.union(as_native(check, a), as_native(check, b))
    out = a._like(total.feats)
    out.coords = total.coords
    return out
