"""The tensors."""

from typing import Any

from ...topology.kernel import Size
from .._torchsparse.dialect import Dialect, register
from .._torchsparse.tensor import PointTensor, SparseBase

__all__ = ["PointTensor", "SparseTensor"]


class SparseTensor(SparseBase):
    """`[N, C]` features at `[N, 4]` coordinates: x, y, z, batch."""

    def __init__(self, feats: Any, coords: Any, stride: Size = 1) -> None:
        super().__init__(feats, coords, stride)
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}


def _with_feats(x: SparseTensor, feats: Any) -> SparseTensor:
    out = SparseTensor(feats, x.coords, x.stride)
    out.cmaps, out.kmaps = x.cmaps, x.kmaps
    return out


DIALECT = register(
    Dialect(
        SparseTensor,
        batch_first=False,
        divides_coords=False,
        ranges_in_cmaps=False,
        flat_strided_kernel=True,
        caches=lambda x: (x.cmaps, x.kmaps),
        with_feats=_with_feats,
    )
)
