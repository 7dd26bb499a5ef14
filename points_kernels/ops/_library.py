"""Declares ops to torch's dispatcher, which pairs them with the extension's kernels."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn

import torch

try:
    extension = import_module("points_kernels._C")
except ModuleNotFoundError as error:
    raise ImportError(
        "points_kernels is not compiled: run `pip install .` or `python setup.py build_ext --inplace`"
    ) from error

_LIBRARY = torch.library.Library("points_kernels", "FRAGMENT")


def _refuse_cuda(*args: Any) -> NoReturn:
    raise RuntimeError(
        "points_kernels got a CUDA tensor, but was built for the CPU only. Put nvcc on the PATH and rebuild"
        " it from its source folder: FORCE_CUDA=1 pip install --force-reinstall --no-deps --no-cache-dir ."
    )


def define(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorates an op's fake, which gives the shapes of its results, and replaces it with the op itself."""

    def register(fake: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        op = getattr(torch.ops.points_kernels, name).default
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        if not extension.build_info()["cuda_architectures"]:
            _LIBRARY.impl(name, _refuse_cuda, "CUDA")
        return op

    return register


def derivative_of(op: Any) -> Callable[[type[torch.autograd.Function]], type[torch.autograd.Function]]:
    """Decorates a Function, whose formulas then also serve calls of the op."""

    def register(function: type[torch.autograd.Function]) -> type[torch.autograd.Function]:
        torch.library.register_autograd(
            op, function.backward, setup_context=function.setup_context, lib=_LIBRARY
        )
        return function

    return register


def dynamic_size() -> torch.SymInt:
    """In a fake, a size that only the data can tell."""
    return torch.library.get_ctx().new_dynamic_size()
