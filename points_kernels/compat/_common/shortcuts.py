"""Skips the passes that only rare input needs, where looking for such input costs little.

That is so only in eager mode on the CPU. Elsewhere the passes always run, and give the same results.
"""

from collections.abc import Callable

from torch import Tensor

from ..._core.torch_internals import is_eager


def can_look_at(tensor: Tensor) -> bool:
    """Whether it has values to read cheaply. A read makes the host wait for a GPU, and stops a trace."""
    return tensor.is_cpu and is_eager() and tensor.numel() > 0


def surely(tensor: Tensor, condition: Callable[[Tensor], Tensor]) -> bool:
    """Whether `condition(tensor)` is known to hold. The caller's other path must be right either way."""
    return can_look_at(tensor) and bool(condition(tensor.detach()))
