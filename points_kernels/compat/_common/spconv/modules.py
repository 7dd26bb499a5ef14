"""The base of the containers, and the layers that need no coordinates."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ....fusion.norm import call_norm
from ....fusion.sequence import Library
from ....nn import SyncBatchNorm
from .core import SparseConvTensor


class SparseModule(nn.Module):
    """Marks a module that takes the sparse tensor itself, rather than its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class Identity(nn.Identity):
    pass


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None  # type: ignore[assignment]
        return x


class Container(SparseModule):
    """Holds modules given by position, in an `OrderedDict` or by keyword."""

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


def _runs_on_no_rows(module: nn.Module) -> bool:
    """Skipping a linear layer leaves the wrong width, and skipping a synchronised norm hangs other ranks."""
    return any(isinstance(part, nn.Linear | nn.SyncBatchNorm | SyncBatchNorm) for part in module.modules())


def library_of(
    is_sparse: Callable[[nn.Module], bool], with_features: Callable[[Any, Tensor], Any]
) -> Library:
    """How a `SparseSequential` runs. A module that is not sparse gets the features alone."""

    def call(module: nn.Module, x: Any) -> Any:
        if is_sparse(module) or not isinstance(x, SparseConvTensor):
            return module(x)
        if torch.compiler.is_exporting() or len(x.indices) or _runs_on_no_rows(module):
            return with_features(x, call_norm(module, x.features))
        return x

    return Library(
        features=lambda x: x.features if isinstance(x, SparseConvTensor) else None,
        with_features=with_features,
        norm=nn.BatchNorm1d,
        relu=nn.ReLU,
        call=call,
    )
