"""The tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ... import sparse
from ..._core.checks import Checker
from ...topology.kernel import Size
from .._torchsparse.dialect import Dialect, register
from .._torchsparse.tensor import PointTensor, SparseBase, as_native, check_sparse, make_ntuple
from ._version_guard import check_first_coords
from .utils import to_dense
from .utils.tensor_cache import cache_for_new_tensor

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

    def __init__(
        self, feats: Any, coords: Any, stride: Size = 1, spatial_range: Sequence[int] | None = None
    ) -> None:
        check_first_coords(coords)
        super().__init__(feats, coords, stride)
        self.spatial_range = None if spatial_range is None else make_ntuple(spatial_range, len(spatial_range))
        self._caches = cache_for_new_tensor()

    def dense(self) -> Tensor:
        """`[B, X, Y, Z, C]`."""
        return to_dense(self.feats, self.coords, self.spatial_range)


def _with_feats(x: SparseTensor, feats: Any) -> SparseTensor:
    out = SparseTensor(feats, x.coords, x.stride, x.spatial_range)
    out._caches = x._caches
    return out


DIALECT = register(
    Dialect(
        SparseTensor,
        batch_first=True,
        divides_coords=True,
        ranges_in_cmaps=True,
        flat_strided_kernel=False,
        caches=lambda x: (x._caches.cmaps, x._caches.kmaps),
        with_feats=_with_feats,
    )
)


def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum on the sorted union of the coordinates, with `a`'s range and caches."""
    check = Checker("generative_add")
    check_sparse(check, a, SparseTensor)
    total = sparse.union(as_native(check, a), as_native(check, b))
    out = _with_feats(a, total.feats)
    out.coords = total.coords
    return out
