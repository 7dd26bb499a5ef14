"""The caches that tensors carry."""

import enum
from typing import Any

__all__ = [
    "TensorCache",
    "TensorCacheMode",
    "clear_global_tensor_cache",
    "get_tensor_cache_mode",
    "set_tensor_cache_mode",
]


class TensorCacheMode(enum.Enum):
    SEPARATE_TENSOR_CACHE = 0
    GLOBAL_TENSOR_CACHE = 1


class TensorCache:
    def __init__(self) -> None:
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Any, Any] = {}


_mode = TensorCacheMode.SEPARATE_TENSOR_CACHE
_global_cache = TensorCache()


def get_tensor_cache_mode() -> TensorCacheMode:
    return _mode


def set_tensor_cache_mode(mode: TensorCacheMode) -> None:
    """In global mode, all new tensors share one cache."""
    if not isinstance(mode, TensorCacheMode):
        raise AssertionError(f"set_tensor_cache_mode: mode must be a TensorCacheMode, got {mode!r}")
    global _mode
    _mode = mode


def clear_global_tensor_cache() -> None:
    global _global_cache
    _global_cache = TensorCache()


def cache_for_new_tensor() -> TensorCache:
    return _global_cache if _mode is TensorCacheMode.GLOBAL_TENSOR_CACHE else TensorCache()
