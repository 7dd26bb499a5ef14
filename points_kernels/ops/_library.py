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


def _overload(name: str) -> Any:
    return getattr(torch.ops.points_kernels, name).default


def _caller_of(name: str) -> Callable[..., Any]:
    op = _overload(name)

    def call(*args: Any) -> Any:
        try:
            return op(*args)
        except RuntimeError as error:
            if "CUDA out of memory." in str(error):  # the stable ABI cannot raise torch's own type
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    call.__name__ = name
    return call


def define(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorates an op's fake, which gives its results' shapes, and replaces it with a call of the op."""

    def register(fake: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.register_fake(_overload(name), fake, lib=_LIBRARY)
        if not extension.build_info()["cuda_architectures"]:
            _LIBRARY.impl(name, _refuse_cuda, "CUDA")
        return _caller_of(name)

    return register


def derivative_of(op: Any) -> Callable[[type[torch.autograd.Function]], type[torch.autograd.Function]]:
    """Decorates a Function, whose formulas then also serve calls of the op."""

    def register(function: type[torch.autograd.Function]) -> type[torch.autograd.Function]:
        torch.library.register_autograd(
            _overload(op.__name__), function.backward, setup_context=function.setup_context, lib=_LIBRARY
        )
        return function

    return register


def dynamic_size() -> torch.SymInt:
    """In a fake, a size that only the data can tell."""
    return torch.library.get_ctx().new_dynamic_size()
