"""Swaps those of torch's calls that its exporter would drop, or could not trace."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._core.torch_internals import ASSERTS
from ._asserts import REQUIRE


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """torch's own asks whether there are rows, which tracing cannot tell of a sparse layer's output."""
    return torch.native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)[0]


class ExportableCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in ASSERTS and len(args) == 2:
            REQUIRE(*args)
            return None
        if func is functional.batch_norm:
            func = _batch_norm
        return func(*args, **(kwargs or {}))
