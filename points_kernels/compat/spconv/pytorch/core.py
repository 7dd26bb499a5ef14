"""The sparse tensor."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .... import sparse
from ...._core.checks import Checker
from ...._core.dtypes import FLOATS, INDICES
from ..._common.coords import CoordsBinding, CoordsFormat

__all__ = ["SparseConvTensor"]


class SparseConvTensor:
    """`[N, C]` features at `[N, 1 + d]` indices, batch first. Any attribute may be edited or reassigned.

    `grid` and `voxel_num` are scratch space in spconv, and unused.
    """

    _binding: CoordsBinding | None = None

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
    ) -> None:
        check = Checker("SparseConvTensor")
        self.spatial_shape = [int(length) for length in spatial_shape]
        if len(self.spatial_shape) not in (2, 3):
            raise NotImplementedError(
                f"{check.op}: spatial_shape must have 2 or 3 axes, got {self.spatial_shape}"
            )
        self.features = features
        self.indices = check.tensor("indices", indices, INDICES, ("N", 1 + len(self.spatial_shape)))
        self.batch_size = check.integer("batch_size", batch_size, 1)
        self.grid, self.voxel_num = grid, voxel_num
        self.indice_dict = {} if indice_dict is None else indice_dict

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A new tensor that shares the indices and their maps."""
        out = copy.copy(self)
        out.features, out.spatial_shape = feature, list(self.spatial_shape)
        return out

    def dense(self, channels_first: bool = True) -> Tensor:
        """Contiguous `[B, C, *spatial_shape]`, or `[B, *spatial_shape, C]`."""
        ndim = len(self.spatial_shape)
        native = sparse.SparseTensor(self.features, bind(Checker("dense"), self, ndim).sites)
        dense = sparse.to_dense(native, [*self.spatial_shape, 1][:3], batch_size=self.batch_size)
        dense = dense.flatten(1 + ndim)  # drops the padded axis
        return (dense if channels_first else dense.movedim(1, -1)).contiguous()

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.replace_feature(self.features + (other if isinstance(other, Tensor) else other.features))

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor(features={list(self.features.shape)}, spatial_shape={self.spatial_shape})"


def bind(check: Checker, x: SparseConvTensor, ndim: int, known: CoordsBinding | None = None) -> CoordsBinding:
    """The binding of `x.indices`: its own or a `known` one, unless they have changed."""
    check.tensor("features", x.features, FLOATS, ("N", "C"))
    check.tensor("indices", x.indices, INDICES, (x.features.shape[0], 1 + ndim))
    x._binding = CoordsBinding.of(x.indices, CoordsFormat(ndim=ndim), x._binding, known)
    return x._binding


def on_binding(x: SparseConvTensor, features: Tensor, binding: CoordsBinding) -> SparseConvTensor:
    """As `x.replace_feature`, on sites that may be others."""
    out = x.replace_feature(features)
    if binding is not x._binding:
        out.indices, out._binding = binding.coords(), binding
    return out
