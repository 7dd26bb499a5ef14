"""Layers that split a network into branches, and join them again."""

from collections.abc import Sequence

from .._common.spconv import tables
from .._common.spconv.core import SparseConvTensor
from .._common.spconv.modules import SparseModule
from .._common.spconv.tables import ConcatTable

__all__ = ["AddTable", "ConcatTable", "JoinTable"]


class _WithKeysOfSecond(SparseModule):
    """The first input is usually a shortcut, which may have been made afresh with no keys."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        features = super().forward(input).features
        return input[min(1, len(input) - 1)].replace_feature(features)


class JoinTable(_WithKeysOfSecond, tables.JoinTable): ...


class AddTable(_WithKeysOfSecond, tables.AddTable): ...
