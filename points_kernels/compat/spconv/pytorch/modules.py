"""Containers, and the layers that need no coordinates."""

from collections import OrderedDict, deque
from typing import Any

import torch
from torch import Tensor, nn

from ...._core.torch_internals import can_bypass
from ....fusion.norm import call_norm, can_fuse, fused_norm
from ....nn import SyncBatchNorm
from ._rowwise import SparseBatchNorm, SparseIdentity, SparseReLU, SparseSyncBatchNorm
from .core import SparseConvTensor

__all__ = [
    "Identity",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
    "is_spconv_module",
]


class SparseModule(nn.Module):
    """Marks a module that takes the sparse tensor itself, rather than its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, SparseModule | SparseBatchNorm | SparseReLU)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """In spconv the names label its timers. There are none here, so this does nothing."""


def _runs_on_no_rows(module: nn.Module) -> bool:
    """Skipping a linear layer leaves the wrong width, and skipping a synchronised norm hangs other ranks."""
    return any(isinstance(part, nn.Linear | nn.SyncBatchNorm | SyncBatchNorm) for part in module.modules())


class Identity(nn.Identity):
    pass


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None  # type: ignore[assignment]
        return x


class SparseSequential(SparseModule):
    """Runs modules given by position, in an `OrderedDict` or by keyword.

    One that is not a `SparseModule` gets the features. If there are none it is skipped, unless it holds a
    `Linear` or a `SyncBatchNorm`.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = args[0] if len(args) == 1 and isinstance(args[0], OrderedDict) else dict(enumerate(args))
        for name, module in (*named.items(), *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ValueError(f"SparseSequential: there is already a module named {name!r}")
        self.add_module(name, module)

    def __getitem__(self, index: int) -> Any:
        return list(self._modules.values())[index]

    def __len__(self) -> int:
        return len(self._modules)

    def forward(self, input: Any) -> Any:
        pending: deque[Any] = deque(self._modules.values())
        while pending:
            module = pending.popleft()
            if is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            elif torch.compiler.is_exporting() or len(input.indices) or _runs_on_no_rows(module):
                input = input.replace_feature(_run_on_features(module, input.features, pending))
        return input


def _run_on_features(module: nn.Module, features: Tensor, pending: deque[nn.Module]) -> Tensor:
    """A batch norm takes the next of the `pending` modules with it, if that is a ReLU."""
    if not (type(module) is nn.BatchNorm1d and can_fuse(module, features) and can_bypass(module)):
        return call_norm(module, features)
    relu = bool(pending) and type(pending[0]) is nn.ReLU and can_bypass(pending[0])
    if relu:
        pending.popleft()
    return fused_norm(module, features, relu=relu)[0]
