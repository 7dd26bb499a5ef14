"""Sums over whole clouds that do not drift."""

import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import acc_dtype
from ..ops.gather import take_rows
from ..ops.scatter import scatter
from ._tensor import SparseTensor, cloud_ids

_BLOCK_ROWS = 256


class CloudSums:
    """Adds each cloud's rows in short blocks, and the blocks in float64.

    One running float32 sum over two million rows can be off by more than a percent.
    """

    def __init__(self, check: Checker, x: SparseTensor, batch_size: int | None) -> None:
        self._op = check.op
        batch, self._clouds = cloud_ids(check, x, batch_size)
        # Ranks and ids ascend together, so this sum never puts two clouds in one block.
        self._blocks = x._sites.ranks() // _BLOCK_ROWS + batch
        spare = batch.new_full((batch.shape[0] // _BLOCK_ROWS + self._clouds,), -1)
        self._owners = spare.index_put_((self._blocks,), batch)
        self.rows = self.sum(batch.new_ones(batch.shape[0], 1, dtype=torch.float32))

    def sum(self, feats: Tensor) -> Tensor:
        """float64 `[B, C]`."""
        partial = scatter(feats.to(acc_dtype(feats.dtype)), self._blocks, self._owners.shape[0], "sum")
        return scatter(partial.double(), self._owners, self._clouds, "sum")

    def mean(self, feats: Tensor) -> Tensor:
        """float64 `[B, C]`, with zeros for an empty cloud."""
        return self.sum(feats) / self.rows.clamp(min=1)

    def to_rows(self, per_cloud: Tensor, dtype: torch.dtype) -> Tensor:
        """Each row's copy of its cloud's float64 values. The gradient is added block by block too."""
        return take_rows(take_rows(per_cloud, self._owners, self._op).to(dtype), self._blocks, self._op)
