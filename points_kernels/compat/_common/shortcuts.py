"""Skips the passes that only rare input needs, where looking for such input costs little."""

from collections.abc import Callable

from torch import Tensor

from ..._core.torch_internals import is_eager


def can_look_at(tensor: Tensor) -> bool:
    """Reading a value would make the host wait for a GPU, and would stop a trace."""
    return tensor.is_cpu and is_eager() and tensor.numel() > 0


def surely(tensor: Tensor, condition: Callable[[Tensor], Tensor]) -> bool:
    """Whether `condition(tensor)` is known to hold. The caller's other path must be right either way."""
    return can_look_at(tensor) and bool(condition(tensor.detach()))
