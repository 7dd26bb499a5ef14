"""Declares ops to torch's dispatcher, which pairs them with the extension's kernels."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn

import torch

from .derivatives import FORMULAS, autograd_kernel
from .errors import raise_as_documented
from .system import HOW_TO_GET_CUDA
from .torch_internals import any_requires_grad, below_autograd, is_eager
from .vmap import sample_by_sample

try:
    extension = import_module("points_kernels._C")
except ModuleNotFoundError as error:
    raise ImportError(
        "points_kernels is not compiled: run `pip install .` or `python setup.py build_ext --inplace`"
    ) from error

_LIBRARY = torch.library.Library("points_kernels", "FRAGMENT")

_IN_BACKWARD: set[str] = set()
"""The names of the ops that have a derivative, and that a backward pass may call."""


def _refuse_cuda(*args: Any) -> NoReturn:
    raise RuntimeError(f"points_kernels got a CUDA tensor, but was built for the CPU only. {HOW_TO_GET_CUDA}")


def _overload(name: str) -> Any:
    return getattr(torch.ops.points_kernels, name).default


def _caller_of(name: str) -> Callable[..., Any]:
    op = _overload(name)

    def kernel(*args: Any) -> Any:
        try:
            with below_autograd():
                return op(*args)
        except RuntimeError as error:
            raise_as_documented(error)
            raise

    def call(*args: Any) -> Any:
        # A backward pass may be given tensors that a transform has wrapped, which can hide that they require
        # a gradient. So its ops always go through autograd while that is on.
        if is_eager() and not (
            torch.is_grad_enabled() and (name in _IN_BACKWARD or any_requires_grad(*args))
        ):
            return kernel(*args)
        try:
            return op(*args)
        except RuntimeError as error:
            raise_as_documented(error)
            raise

    call.__name__ = name
    call.kernel = kernel  # type: ignore[attr-defined]
    return call


def define(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorates an op's fake, which gives its results' shapes, and replaces it with a call of the op.

    The op works under `vmap`. Until it has a `derivative_of`, differentiating a float result raises.
    An eager path that supplies its own derivative calls `.kernel`, which records none.
    """

    def register(fake: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        op = _overload(name)
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        _LIBRARY.impl(name, autograd_kernel(name, op), "Autograd", with_keyset=True)
        if "!" not in schema:  # torch refuses to vmap an op that changes its inputs
            torch.library.register_vmap(op, sample_by_sample(name, op), lib=_LIBRARY)
        if not extension.build_info()["cuda_architectures"]:
            _LIBRARY.impl(name, _refuse_cuda, "CUDA")
        return _caller_of(name)

    return register


def derivative_of(
    op: Any, *, in_backward: bool = True
) -> Callable[[type[torch.autograd.Function]], type[torch.autograd.Function]]:
    """Decorates a Function, whose formulas then serve calls of the op. It needs no `forward`.

    `setup_context` and `backward` give reverse mode. `tangent(inputs, tangents, output)` gives forward mode,
    which raises without it. In both modes None stands for zeros, and at least one value is not None.

    The formulas call ops, so that they have derivatives too. They change shapes with `reshape`, since the
    vmap behind `is_grads_batched` knows neither `flatten` nor `unflatten`.

    An op that no backward pass calls says so with `in_backward=False`. Its derivative then costs nothing
    unless an input requires a gradient.
    """

    def register(function: type[torch.autograd.Function]) -> type[torch.autograd.Function]:
        FORMULAS[op.__name__] = function
        if in_backward:
            _IN_BACKWARD.add(op.__name__)
        return function

    return register


def empty_result(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Memory for one of torch's ops to fill, in eager mode. Like our kernels' results, it uses huge pages."""
    result = like.new_empty(shape)
    if result.is_cpu:
        extension.prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result


def dynamic_size() -> torch.SymInt:
    """In a fake, a size that only the data can tell."""
    return torch.library.get_ctx().new_dynamic_size()
