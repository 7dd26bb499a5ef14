"""Runs a sequence of layers with each norm, and the residual and ReLU after it, as one step.

In evaluation that step goes into the epilogue of the convolution before it. A layer takes part only if it is
exactly of a class that its `Library` names, and has no hooks. Any other is called as usual.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.dtypes import autocast_dtype
from .._core.torch_internals import can_bypass, is_eager
from ..ops.conv import Fusion
from ..ops.norm import Recipe
from .norm import can_fuse, frozen_epilogue, fused_norm, uses_running_statistics


class Library(NamedTuple):
    """What the runner must know of one library's sparse tensor and layers."""

    features: Callable[[Any], Tensor | None]
    """Those of the library's tensor, or None for any other value."""
    with_features: Callable[[Any, Tensor], Any]
    norm: type[nn.Module]
    relu: type[nn.Module]
    norm_child: str | None = None
    """Where a `norm` that is not itself a `BatchNorm1d` holds one."""
    containers: tuple[type, ...] = ()
    """Layers that only call their children in turn."""
    blocks: tuple[type, ...] = ()
    """Base classes of layers that only run their `steps(x)`."""
    convolutions: tuple[type, ...] = ()
    """Layers with a `weight` of `[..., Cout]`, `_convolve(x, fusion)` and `_keeps_sites()`."""
    same_sites: Callable[[Any, Any], bool] = lambda x, other: True
    """Whether the library would add two tensors of one shape row by row."""
    call: Callable[[Any, Any], Any] = lambda layer, x: layer(x)
    """Runs a layer alone."""


class Shortcut:
    """A step of a sequence: adds what `branch` gives. That runs as late as it can."""

    def __init__(self, branch: Callable[[], Any]) -> None:
        self.branch = branch

    def __call__(self, x: Any) -> Any:
        return x + self.branch()


def run_layers(library: Library, layers: Iterable[Any], x: Any) -> Any:
    if is_eager():
        return _Runner(library, layers).run(x)
    for layer in layers:
        x = library.call(layer, x)
    return x


class _Runner:
    def __init__(self, library: Library, layers: Iterable[Any]) -> None:
        self._library, self._pending = library, deque(layers)

    def run(self, x: Any) -> Any:
        library, pending = self._library, self._pending
        recipe = None  # of `x`, as long as no caller can have changed that
        while pending:
            layer = pending.popleft()
            if type(layer) in library.containers and can_bypass(layer):
                pending.extendleft(reversed(list(layer)))
            elif isinstance(layer, library.blocks) and can_bypass(layer):  # type: ignore[arg-type]
                pending.extendleft(reversed(layer.steps(x)))  # type: ignore[attr-defined]
            elif type(layer) in library.convolutions and can_bypass(layer):
                x, recipe = self._convolve(layer, x, recipe), None
            elif type(layer) is library.norm:
                x, recipe = self._normalise(layer, x)
            else:
                x, recipe = library.call(layer, x), None
        return x

    def _normalise(self, layer: nn.Module, x: Any) -> tuple[Any, Recipe | None]:
        norm, features = self._torch_norm(layer), self._library.features(x)
        if norm is None or features is None or not can_fuse(norm, features):
            return self._library.call(layer, x), None
        residual = self._take_residual(x, features.shape, features.dtype)
        features, recipe = fused_norm(norm, features, residual, self._take_relu())
        return self._library.with_features(x, features), recipe

    def _convolve(self, conv: Any, x: Any, recipe: Recipe | None) -> Any:
        norm = None if torch.is_grad_enabled() else self._torch_norm(self._peek())
        if norm is None or not uses_running_statistics(norm):
            return conv._convolve(x, Fusion(recipe))
        features, channels = self._library.features(x), conv.weight.shape[-1]
        if features is None or not can_fuse(norm, features, channels):
            return self._library.call(conv, x)
        self._pending.popleft()
        shape, dtype = (features.shape[0], channels), autocast_dtype(features)
        residual = self._take_residual(x, shape, dtype) if conv._keeps_sites() else None
        return conv._convolve(x, Fusion(None, frozen_epilogue(norm, dtype, residual, self._take_relu())))

    def _peek(self) -> Any:
        """The next layer that is not a container, or None at the end."""
        pending = self._pending
        while pending and type(pending[0]) in self._library.containers and can_bypass(pending[0]):
            pending.extendleft(reversed(list(pending.popleft())))
        return pending[0] if pending else None

    def _torch_norm(self, layer: Any) -> nn.Module | None:
        """The module that holds the state of a norm, if `layer` is one that can be bypassed."""
        if type(layer) is not self._library.norm or not can_bypass(layer):
            return None
        if self._library.norm_child is None:
            return layer
        norm = getattr(layer, self._library.norm_child)
        return norm if type(norm) is nn.BatchNorm1d and can_bypass(norm) else None

    def _take_residual(self, x: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """The next step's features, if it is a shortcut that adds them row by row to such a result."""
        if type(self._peek()) is not Shortcut:
            return None
        other = self._pending.popleft().branch()
        features = self._library.features(other)
        fits = features is not None and (features.shape, features.dtype) == (shape, dtype)
        if fits and self._library.same_sites(x, other):
            return features
        self._pending.appendleft(Shortcut(lambda: other))
        return None

    def _take_relu(self) -> bool:
        layer = self._peek()
        if type(layer) is not self._library.relu or not can_bypass(layer):
            return False
        self._pending.popleft()
        return True
