"""spconv 2.3: coordinates are batch first, in one to three dimensions, and are divided on striding."""

from typing import NoReturn

from .._aliases import bind_aliases
from . import constants, pytorch, tensorview, utils
from .core import ConvAlgo

__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [2, 3, 8]

__all__ = ["ConvAlgo", "constants", "pytorch", "tensorview", "utils"]

bind_aliases("spconv")


def __getattr__(name: str) -> NoReturn:
    hint = ". Code for spconv 1.x needs the spconv_legacy layer, as in `run --with spconv_legacy`"
    raise AttributeError(
        f"module 'spconv' has no attribute {name!r}{hint if name in pytorch.__all__ else ''}"
    )
