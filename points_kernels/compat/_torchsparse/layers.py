"""The part of `nn` that is the same in both dialects."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ... import sparse
from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...nn import SyncBatchNorm
from ...nn._batch_norm import batch_norm
from ...nn._fused_norm import can_fuse, fused_norm
from .bev import ToBEVConvolution, ToBEVHeightCompression, ToBEVReduction, ToDenseBEVConvolution
from .functional import global_avg_pool, global_max_pool, spcrop
from .tensor import SparseBase, as_native, check_sparse, fapply

__all__ = [
    "BatchNorm",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "LeakyReLU",
    "ReLU",
    "SiLU",
    "SparseCrop",
    "ToBEVConvolution",
    "ToBEVHeightCompression",
    "ToBEVReduction",
    "ToDenseBEVConvolution",
]

SUBMODULES = "modules modules.activation modules.bev modules.conv modules.crop modules.norm modules.pooling"


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class _OnNative(nn.Module):
    def forward(self, input: Any, *args: Any) -> Any:
        feats = super().forward(as_native(Checker(type(self).__name__), input), *args).feats
        return input._like(feats)


class ReLU(_OnFeatures, nn.ReLU): ...


class LeakyReLU(_OnFeatures, nn.LeakyReLU): ...


class SiLU(_OnFeatures, nn.SiLU): ...


class GroupNorm(_OnNative, sparse.GroupNorm):
    """Its statistics are per cloud."""


class InstanceNorm(_OnNative, sparse.InstanceNorm):
    """Its statistics are per cloud and channel."""


class BatchNorm(nn.BatchNorm1d):
    """To pool its statistics over processes, use `points_kernels.nn.convert_sync_batchnorm`."""

    def forward(self, input: Any) -> Any:
        check = Checker("BatchNorm")
        check_sparse(check, input)
        feats = check.tensor("feats", input.feats, FLOATS, ("N", "C"), ("N", "C", "L"))
        if can_fuse(self, feats):
            return input._like(fused_norm(self, feats)[0])
        return input._like(batch_norm(check, self, feats, super().forward))

    def _to_sync_batchnorm(self, process_group: Any) -> nn.Module:
        return _SyncBatchNorm._replacing(self, process_group)


class _SyncBatchNorm(_OnFeatures, SyncBatchNorm):
    _to_sync_batchnorm = BatchNorm._to_sync_batchnorm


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

    def forward(self, input: SparseBase) -> Any:
        return spcrop(input, self.coords_min, self.coords_max)
