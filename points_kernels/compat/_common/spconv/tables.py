"""Layers that split a network into branches, and join them again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...._core.checks import Checker
from ...._core.torch_internals import children_of
from .core import SparseConvTensor, check_alike
from .modules import SparseModule


def _row_by_row(check: Checker, tensors: Sequence[SparseConvTensor], *, widths: bool) -> list[Tensor]:
    """Like spconv, it trusts that equally many rows are the same rows, which spares a sync."""
    check_alike(check, tensors, widths=widths)
    rows = {len(x.features) for x in tensors}
    if len(rows) > 1:
        raise check.error(f"the inputs must have the same rows, got {sorted(rows)}; see AddTableMisaligned")
    return [x.features for x in tensors]


class JoinTable(SparseModule):
    """Concatenates the features of a list of tensors that have the same rows."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        features = _row_by_row(Checker("JoinTable"), input, widths=False)
        return input[0].replace_feature(torch.cat(features, 1))


class AddTable(SparseModule):
    """Sums the features of a list of tensors that have the same rows."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first, *others = _row_by_row(Checker("AddTable"), input, widths=True)
        return input[0].replace_feature(sum(others, first))


class ConcatTable(SparseModule):
    """Gives one input to each child, and lists their results."""

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(children_of(self))), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [child(input) for child in children_of(self).values() if child is not None]
