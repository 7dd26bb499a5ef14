"""Thinning and joining coordinate sets."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ...ops.scatter import scatter
from ._base import MinkowskiModuleBase
from ._sparse_tensor import SparseTensor, assemble, check_sparse
from ._tensor import check_same_manager


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the rows where `mask` is true, in their order, under a new key. There may be none."""

    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        check = Checker("MinkowskiPruning")
        features = check_sparse(check, "input", input)._checked(check, (input.dtype,))
        mask = mask.to(features.device) if isinstance(mask, Tensor) else mask
        rows = check.tensor("mask", mask, (torch.bool, torch.uint8), features.shape[:1]).nonzero()[:, 0]
        key = input._manager._add(input._set().selected(rows), "pruned")
        return assemble(features.index_select(0, rows), key, input._manager)


class MinkowskiUnion(MinkowskiModuleBase):
    """The sum on the union of the inputs' sites, at the finest of their strides, under a new key."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        check = Checker("MinkowskiUnion")
        for x in check.sequence("inputs", inputs):
            check_same_manager(check, inputs[0], check_sparse(check, "each input", x))
        features, manager = [x._checked(check) for x in inputs], inputs[0]._manager
        widths = {part.shape[1] for part in features}
        if len(widths) > 1:
            raise check.error(f"the inputs must have the same channels, got {sorted(widths)}")
        key, places = manager._union(check, [x._key for x in inputs])
        return assemble(scatter(torch.cat(features), places, manager.size(key), "sum"), key, manager)
