"""Names that must import, although a layer does not implement them."""

from collections.abc import Callable
from typing import Any, NoReturn


def left_out(name: str, reason: str) -> Callable[..., NoReturn]:
    """A function that raises. `name` is the original's, in full."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is left out of points_kernels' layer: {reason}")

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse
