"""Lets scripted code call the layer. PyG's `scatter` names it in a branch, so PyG's scripts all need this."""

from collections.abc import Callable
from typing import Any

import torch

from ..._core.composites import define_composite
from ..._core.torch_internals import script_as_op

# Saved scripts name these ops. The original owns `torch.ops.torch_scatter`, and may be loaded beside us.
_LIBRARY = torch.library.Library("points_kernels_scatter", "FRAGMENT")


def make_scriptable(function: Callable[..., Any]) -> None:
    name = function.__name__
    define_composite(_LIBRARY, torch.library.infer_schema(function, mutates_args=(), op_name=name), function)
    script_as_op(function, f"{_LIBRARY.ns}::{name}")
