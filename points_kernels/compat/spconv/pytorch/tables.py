"""Layers that split a network into branches, and join them again."""

from collections.abc import Sequence

from ..._common.spconv.core import SparseConvTensor
from ..._common.spconv.modules import SparseModule
from ..._common.spconv.tables import AddTable, ConcatTable, JoinTable
from .functional import sparse_add

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


class AddTableMisaligned(SparseModule):
    """`sparse_add` of a list."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)
