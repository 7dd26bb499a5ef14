"""What it takes for a cached tensor to serve later calls, which may run in another mode."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .._core.torch_internals import is_transformed, outside_transforms

Key = tuple[Any, ...]


def reusable() -> AbstractContextManager[Any]:
    """Tensors made inside can serve any later call, even if inference mode or a transform is on now."""
    if is_transformed():
        return outside_transforms()
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)


def key_in(cache: Mapping[Key, Any], key: Key) -> Key:
    """Compiled code cannot leave inference mode, so training must not reuse what it makes in evaluation."""
    if key not in cache and torch.compiler.is_compiling() and not torch.is_grad_enabled():
        return (*key, "evaluation")
    return key
