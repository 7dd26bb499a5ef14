"""The part of `nn` that is the same in both dialects."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ... import sparse
from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...fusion.norm import apply_norm, synchronised_copy
from ...nn import SyncBatchNorm
from .functional import global_avg_pool, global_max_pool, spcrop
from .tensor import SparseBase, as_native, check_sparse, fapply, with_feats


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class _OnNative(nn.Module):
    def forward(self, input: Any, *args: Any) -> Any:
        feats = super().forward(as_native(Checker(type(self).__name__), input), *args).feats
        return with_feats(input, feats)


class ReLU(_OnFeatures, nn.ReLU): ...


class LeakyReLU(_OnFeatures, nn.LeakyReLU): ...


class SiLU(_OnFeatures, nn.SiLU): ...


class GroupNorm(_OnNative, sparse.GroupNorm):
    """Its statistics are per cloud."""


class InstanceNorm(_OnNative, sparse.InstanceNorm):
    """Its statistics are per cloud and channel."""


class _Convertible(nn.BatchNorm1d):
    """What `convert_sync_batchnorm` makes of it must still take sparse tensors."""

    def _to_sync_batchnorm(self, process_group: Any) -> nn.Module:
        return synchronised_copy(_SyncBatchNorm, self, process_group)


class BatchNorm(_Convertible):
    """To pool its statistics over processes, use `points_kernels.nn.convert_sync_batchnorm`."""

    def forward(self, input: Any) -> Any:
        check = Checker("BatchNorm")
        check_sparse(check, input)
        feats = check.tensor("feats", input.feats, FLOATS, ("N", "C"), ("N", "C", "L"))
        return with_feats(input, apply_norm(self, feats, stock=super().forward)[0])


class _SyncBatchNorm(_OnFeatures, SyncBatchNorm, _Convertible): ...


class GlobalAvgPool(nn.Module):
    def forward(self, input: SparseBase) -> Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: SparseBase) -> Tensor:
        return global_max_pool(input)


class SparseCrop(nn.Module):
    def __init__(
        self, coords_min: Sequence[int] | None = None, coords_max: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self.coords_min, self.coords_max = coords_min, coords_max

    def forward(self, input: SparseBase) -> SparseBase:
        return spcrop(input, self.coords_min, self.coords_max)
