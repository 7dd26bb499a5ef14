"""What to do when torch lacks one of the private names in `torch_internals`, as a later release may."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _message(loss: str, error: Exception) -> str:
    return (
        f"points_kernels: under torch {torch.__version__}, {loss}, because a private part of torch has"
        f" changed ({error}). Upgrade points-kernels, or install an earlier torch"
    )


def unavailable(feature: str, error: Exception) -> NotImplementedError:
    return NotImplementedError(_message(f"{feature} cannot be used", error))


@contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """Around private names that are looked up only when `feature` is used."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise unavailable(feature, error) from error


@contextmanager
def optional(loss: str) -> Iterator[None]:
    """Around private names that are looked up on import, which goes on without them and warns of `loss`."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        warnings.warn(_message(loss, error), RuntimeWarning, stacklevel=3)


def tried(*arguments: Any, instead: Callable[..., Any], loss: str) -> Callable[[_Function], _Function]:
    """Calls a function once, now, so that later calls pay nothing. If it fails, `instead` replaces it."""

    def choose(function: Any) -> Any:
        with optional(loss):
            function(*arguments)
            return function
        return instead

    return choose
