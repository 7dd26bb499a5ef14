"""Drop-in layers, which run code and checkpoints that were made for other libraries.

A drop-in layer is a package that has another library's names and conventions, and runs this library's ops.
"""

from importlib import import_module
from types import ModuleType

from .._core import moved as _moved
from ._install import install
from ._registry import LAYERS as _LAYERS
from ._weights import weight_from_minkowski, weight_from_spconv, weight_from_torchsparse

__all__ = ["install", "weight_from_minkowski", "weight_from_spconv", "weight_from_torchsparse"]
__all__ += _LAYERS

_moved.keep_old_paths(__name__)


def __getattr__(name: str) -> ModuleType:
    if name in _LAYERS:  # loaded on first use, so that one layer never pays for another
        return import_module(_LAYERS[name].package)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAYERS})
