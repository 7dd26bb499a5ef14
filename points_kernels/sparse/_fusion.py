"""Runs a sequence of layers with each norm, and the residual and ReLU after it, as one step.

In evaluation that step goes into the epilogue of the convolution before it. A layer takes part only if it is
exactly of a class known here and has no hooks. Any other is called as usual.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.dtypes import autocast_dtype
from .._core.torch_internals import can_bypass, is_eager
from ..fusion.norm import can_fuse, frozen_epilogue, fused_norm, uses_running_statistics
from ..ops.conv import Fusion
from ..ops.norm import Recipe
from ..topology.kernel import ONES
from ._conv_modules import Conv3d, ConvTranspose3d
from ._norms import BatchNorm
from ._rowwise import ReLU
from ._tensor import SparseTensor, assemble


class Sequential(nn.Sequential):
    """`torch.nn.Sequential`, with each `BatchNorm` and `ReLU` fused with the layers before them.

    It has the same state dict, and the same results within rounding. A layer that has a hook runs alone.

    Example:
        >>> import torch
        >>> block = Sequential(Conv3d(4, 32), BatchNorm(32), ReLU())
        >>> block(SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]])))
        SparseTensor(rows=2, channels=32, stride=(1, 1, 1), dtype=torch.float32, device=cpu)
    """

    def forward(self, input: Any) -> Any:
        return run_layers(self, input)


class Shortcut(NamedTuple):
    """A step of a sequence: adds what `branch` gives. That runs as late as it can."""

    branch: Callable[[], SparseTensor]


class Block(nn.Module):
    """A layer that is a sequence of steps, which can then be fused with those around it."""

    def steps(self, x: SparseTensor) -> list[Any]:
        raise NotImplementedError

    def forward(self, x: SparseTensor) -> SparseTensor:
        return run_layers(self.steps(x), x)


def run_layers(layers: Iterable[Any], x: Any) -> Any:
    if is_eager():
        return _Runner(layers).run(x)
    for layer in layers:
        x = _run_alone(layer, x)
    return x


def _run_alone(layer: Any, x: Any) -> Any:
    return x + layer.branch() if type(layer) is Shortcut else layer(x)


def _is_plain(layer: Any, *classes: type) -> bool:
    return type(layer) in classes and can_bypass(layer)


class _Runner:
    def __init__(self, layers: Iterable[Any]) -> None:
        self._pending = deque(layers)
        self._recipe: Recipe | None = None  # of the latest result, as long as no caller can have changed that

    def run(self, x: Any) -> Any:
        while self._pending:
            if isinstance(self._pending[0], Block) and can_bypass(self._pending[0]):
                self._pending.extendleft(reversed(self._pending.popleft().steps(x)))
            elif not self._opened_sequence():
                x = self._step(x)
        return x

    def _opened_sequence(self) -> bool:
        """Replaces the next layer by its children, if it only calls those in turn."""
        if not _is_plain(self._pending[0], nn.Sequential, Sequential):
            return False
        self._pending.extendleft(reversed(list(self._pending.popleft())))
        return True

    def _peek(self) -> Any:
        while self._pending and self._opened_sequence():
            pass
        return self._pending[0] if self._pending else None

    def _step(self, x: Any) -> Any:
        layer = self._pending.popleft()
        recipe, self._recipe = self._recipe, None
        if type(x) is not SparseTensor:
            return _run_alone(layer, x)
        if _is_plain(layer, Conv3d, ConvTranspose3d):
            return self._convolve(layer, x, recipe)
        norm = _torch_norm(layer)
        if norm is None or not can_fuse(norm, x._feats):
            return _run_alone(layer, x)
        residual = self._take_residual(x, x._feats.shape[1], x._feats.dtype)
        feats, self._recipe = fused_norm(norm, x._feats, residual, self._take_relu())
        return assemble(feats, x._sites, x._stride, x._ancestors)

    def _convolve(self, conv: Any, x: SparseTensor, recipe: Recipe | None) -> SparseTensor:
        norm = None if torch.is_grad_enabled() else _torch_norm(self._peek())
        if norm is None or not uses_running_statistics(norm):
            return conv._convolve(x, Fusion(recipe))
        channels, dtype = conv.weight.shape[-1], autocast_dtype(x._feats)
        if not can_fuse(norm, x._feats, channels):
            return conv(x)
        self._pending.popleft()
        keeps_sites = type(conv) is Conv3d and conv.stride == ONES and not conv.expand
        residual = self._take_residual(x, channels, dtype) if keeps_sites else None
        return conv._convolve(x, Fusion(None, frozen_epilogue(norm, dtype, residual, self._take_relu())))

    def _take_residual(self, x: SparseTensor, channels: int, dtype: torch.dtype) -> Tensor | None:
        """The next step's features, if it is a shortcut that adds them as they are to a result like `x`."""
        if type(self._peek()) is not Shortcut:
            return None
        other = self._pending.popleft().branch()
        on_same_sites = (
            type(other) is SparseTensor and other._sites is x._sites and other._stride == x._stride
        )
        if on_same_sites and other._feats.dtype == dtype and other._feats.shape[1] == channels:
            return other._feats
        self._pending.appendleft(Shortcut(lambda: other))
        return None

    def _take_relu(self) -> bool:
        if not _is_plain(self._peek(), ReLU):
            return False
        self._pending.popleft()
        return True


def _torch_norm(layer: Any) -> nn.Module | None:
    """The child that holds a `BatchNorm`'s state, if both can be bypassed."""
    if not _is_plain(layer, BatchNorm):
        return None
    norm = layer.norm
    return norm if _is_plain(norm, nn.BatchNorm1d) else None
