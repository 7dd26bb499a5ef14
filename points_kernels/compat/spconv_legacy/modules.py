"""Containers, and the layers that need no coordinates."""

from typing import Any

from torch import Tensor, nn

from ...fusion.sequence import run_layers
from .._common.left_out import left_out
from .._common.spconv.core import SparseConvTensor
from .._common.spconv.modules import Container, Identity, RemoveGrid, SparseModule, ToDense, library_of
from .conv import SparseConvolution

__all__ = ["Identity", "RemoveGrid", "SparseModule", "SparseSequential", "ToDense"]


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, SparseModule)


def is_sparse_conv(module: nn.Module) -> bool:
    return isinstance(module, SparseConvolution)


class SparseSequential(Container):
    """Runs its modules in turn. One that is not a `SparseModule` replaces the features of its input.

    So a leading norm changes the caller's own tensor, as the original's does.
    """

    fused = left_out("spconv.SparseSequential.fused", "it is a speed setting, so run the model as it is")

    def forward(self, input: Any) -> Any:
        return run_layers(_LIBRARY, self._modules.values(), input)


def _assign(x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
    x.features = features
    return x


_LIBRARY = library_of(is_spconv_module, _assign)
