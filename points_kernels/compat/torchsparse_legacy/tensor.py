"""The tensors."""

from typing import Any

from ..._core.checks import Triple
from ...sparse._geometry import Size
from .._level import Layout
from .._torchsparse.tensor import PointTensor, SparseBase

__all__ = ["PointTensor", "SparseTensor"]


class SparseTensor(SparseBase):
    """`[N, C]` features at `[N, 4]` coordinates: x, y, z, batch."""

    _batch_first = False

    def __init__(self, feats: Any, coords: Any, stride: Size = 1) -> None:
        super().__init__(feats, coords, stride)
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}

    @staticmethod
    def _new(feats: Any, coords: Any, stride: Size) -> "SparseTensor":
        return SparseTensor(feats, coords, stride)

    def _like(self, feats: Any) -> "SparseTensor":
        out = SparseTensor(feats, self.coords, self.stride)
        out.cmaps, out.kmaps = self._maps()
        return out

    @staticmethod
    def _layout(stride: Triple) -> Layout:
        return Layout(batch_first=False, spacing=stride)

    def _maps(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        return self.cmaps, self.kmaps

    def _cmaps_entry(self) -> Any:
        return self.coords
