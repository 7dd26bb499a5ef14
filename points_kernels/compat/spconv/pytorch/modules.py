"""Containers, and the layers that need no coordinates."""

from typing import Any

from torch import nn

from ....fusion.sequence import run_layers
from ..._common.spconv.modules import Container, Identity, RemoveGrid, SparseModule, ToDense, library_of
from ._rowwise import SparseBatchNorm, SparseIdentity, SparseReLU, SparseSyncBatchNorm
from .conv import SparseConvolution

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
    "is_sparse_conv",
    "is_spconv_module",
]


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, SparseModule | SparseBatchNorm | SparseReLU)


def is_sparse_conv(module: nn.Module) -> bool:
    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """In spconv the names label its timers. There are none here, so this does nothing."""


class SparseSequential(Container):
    """Runs modules given by position, in an `OrderedDict` or by keyword.

    One that is not a `SparseModule` gets the features. If there are none it is skipped, unless it holds a
    `Linear` or a `SyncBatchNorm`.
    """

    def forward(self, input: Any) -> Any:
        return run_layers(_LIBRARY, self._modules.values(), input)


_LIBRARY = library_of(is_spconv_module, lambda x, features: x.replace_feature(features))
