"""Normalisation layers."""

from typing import Any

import torch
from torch import nn

from ... import sparse
from ..._core.checks import Checker
from ..._core.dtypes import acc_dtype
from ..._core.torch_internals import AnyBatchNorm, children_of
from ...fusion.norm import apply_norm, check_channels, synchronised_copy
from ...nn import SyncBatchNorm
from ._base import MinkowskiModuleBase
from ._clouds import as_native
from ._fusion import remember
from ._tensor import TensorBase, check_tensor


class MinkowskiBatchNorm(nn.Module):
    """`torch.nn.BatchNorm1d` over the rows, held as `bn`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        num_features = Checker(type(self).__name__).integer("num_features", num_features, 1)
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: TensorBase) -> TensorBase:
        check = Checker(type(self).__name__)
        check_tensor(check, "input", input)._checked(check)
        features, recipe = apply_norm(self.bn, input.F, caller=check.op)
        out = input._like(features)
        out._provenance = remember(recipe) if recipe and features.requires_grad else None
        return out


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """Pools its statistics over a process group, on any back end of `torch.distributed`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.bn = synchronised_copy(SyncBatchNorm, self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Synchronises every `MinkowskiBatchNorm` in `module`, keeping its parameters and buffers."""
        if isinstance(module, MinkowskiBatchNorm) and isinstance(module.bn, AnyBatchNorm):
            norm = synchronised_copy(SyncBatchNorm, module.bn, process_group)
            if type(module) is MinkowskiBatchNorm:  # a subclass keeps its own forward
                module = MinkowskiSyncBatchNorm(norm.num_features).train(module.training)
            module.bn = norm
        children = children_of(module)
        for name, child in children.items():
            if child is not None:
                children[name] = cls.convert_sync_batchnorm(child, process_group)
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises each channel of each cloud. `weight` and `bias` are `[1, C]`."""

    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = Checker(type(self).__name__).integer("num_features", num_features, 1)
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return str(self.num_features)

    def forward(self, input: TensorBase) -> TensorBase:
        check = Checker(type(self).__name__)
        features = check_tensor(check, "input", input)._checked(check)
        check_channels(check, features, self.num_features, self.weight)
        # Not kept as a submodule, which a model's initialisation would take for a norm with weights.
        standardise = sparse.InstanceNorm(self.num_features, self.eps).forward
        normalised = standardise(as_native(input, features.to(acc_dtype(features.dtype)))).feats
        return input._like((normalised * self.weight + self.bias).to(features.dtype))


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    eps = 1e-6
