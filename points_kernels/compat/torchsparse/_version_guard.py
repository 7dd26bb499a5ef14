"""Plain `run` takes `torchsparse` to mean 2.1. Code for 1.4 would run on that too, with wrong results."""

from typing import Any

import torch
from torch import Tensor

from .._finder import announced_layers

# A first column this many times as wide as the last is x, and the last is the batch.
_WIDER = 8

_is_in_doubt = "torchsparse" in announced_layers()


def check_first_coords(coords: Any) -> None:
    """Looks only once, since that is a host sync, and coarser coordinates may well be flat."""
    global _is_in_doubt
    if not _is_in_doubt or torch.compiler.is_compiling():
        return
    if not isinstance(coords, Tensor) or coords.shape[1:] != (4,) or len(coords) == 0:
        return
    if _has_batch_last(coords):
        raise ValueError(
            "SparseTensor: these coordinates seem to have the batch column last, as in torchsparse 1.4, but"
            " `run` took the program to be for 2.1. Give `run` the option `--with torchsparse_legacy`. If the"
            " program is for 2.1, list its layers, as in `--with torchsparse`"
        )
    _is_in_doubt = False


def _has_batch_last(coords: Tensor) -> bool:
    first, last = coords[:, 0], coords[:, 3]
    if last.min() != 0:
        return False
    if first.min() < 0 or first.max() >= _WIDER * (last.max() + 1):
        return True
    return bool(last.max() > 0 and (last.diff() >= 0).all() and (first.diff() < 0).any())
