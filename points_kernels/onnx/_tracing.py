"""Swaps those of torch's calls that its exporter would drop or could not trace, and explains the rest."""

import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._core.composites import COMPOSITES
from .._core.torch_internals import ASSERTS, needs_values
from ._asserts import REQUIRE
from ._guards import NotExportableError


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


def _our_call(stack: Iterable[tuple[FrameType, int]]) -> str | None:
    """The function or layer of this package that the user's code is in, given frames from the inside out."""
    call = None
    for frame, _ in stack:
        package, *path = frame.f_globals.get("__name__", "").split(".")
        if package == "points_kernels" and path[:1] != ["onnx"]:
            owner = frame.f_locals.get("self")
            name = frame.f_code.co_name if owner is None else type(owner).__name__
            call = f"{path[1].lstrip('_')}'s {name}" if path[:1] == ["compat"] else name
        elif package not in ("torch", "points_kernels"):
            break
    return call


def refusal_behind(error: BaseException | None) -> NotExportableError | None:
    """Among the causes of the exporter's error. A failure in the caller's own code is none."""
    while error is not None:
        if isinstance(error, NotExportableError):
            return error
        if needs_values(error) and (call := _our_call([*traceback.walk_tb(error.__traceback__)][::-1])):
            return NotExportableError(
                call, "it reads a tensor's values, so run it outside the exported model"
            )
        error = error.__cause__
    return None


class ExportableCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in ASSERTS and len(args) == 2:
            REQUIRE(*args)
            return None
        fixes_a_size = func is Tensor.__len__ and args[0].dim() and not has_static_value(args[0].shape[0])
        if fixes_a_size and (call := _our_call(traceback.walk_stack(None))):
            raise NotExportableError(f"{call} with a size that varies", "run it outside the exported model")
        if func in COMPOSITES:
            with self:  # torch leaves a mode while it handles a call
                return COMPOSITES[func](*args, **(kwargs or {}))
        if func is functional.batch_norm:
            func = _batch_norm
        return func(*args, **(kwargs or {}))
