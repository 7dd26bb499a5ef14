"""Dispatcher ops that are plain Python functions, for callers that reach a drop-in layer only by an op."""

from collections.abc import Callable
from typing import Any

import torch

# By op, with and without its overload. ONNX export calls these itself, to see the checks that they make.
COMPOSITES: dict[Any, Callable[..., Any]] = {}


def define_composite(library: torch.library.Library, schema: str, function: Callable[..., Any]) -> None:
    name = library.define(schema, alias_analysis="CONSERVATIVE")  # a call may write to an argument
    library.impl(name, function, "CompositeImplicitAutograd")
    op = getattr(getattr(torch.ops, library.ns), name)
    COMPOSITES[op] = COMPOSITES[op.default] = function
