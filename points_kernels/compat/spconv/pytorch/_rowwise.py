"""torch's layers, for a sparse tensor or a plain one."""

from typing import Any

from torch import Tensor, nn

from ...._core.checks import Checker
from ...._core.dtypes import FLOATS
from ....fusion.norm import apply_norm, synchronised_copy
from ....nn import SyncBatchNorm
from ..._common.spconv.core import SparseConvTensor


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(self._on_features(input.features))
        return self._on_features(input)

    def _on_features(self, features: Tensor) -> Tensor:
        return super().forward(features)


class SparseReLU(_OnFeatures, nn.ReLU): ...


class SparseIdentity(_OnFeatures, nn.Identity): ...


class _Norm(_OnFeatures):
    def _on_features(self: Any, features: Tensor) -> Tensor:
        check = Checker(type(self).__name__)
        check.tensor("features", features, FLOATS, ("N", "C"), ("N", "C", "L"))
        return apply_norm(self, features, caller=check.op, stock=super()._on_features)[0]

    def _to_sync_batchnorm(self: Any, process_group: Any) -> nn.Module:
        """What `convert_sync_batchnorm` makes of it must still take sparse tensors."""
        return synchronised_copy(_ConvertedNorm, self, process_group)


class SparseBatchNorm(_Norm, nn.BatchNorm1d): ...


class SparseSyncBatchNorm(_Norm, nn.SyncBatchNorm): ...


class _ConvertedNorm(_Norm, SyncBatchNorm): ...
