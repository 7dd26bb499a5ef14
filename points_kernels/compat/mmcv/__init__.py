"""mmcv 2.1's compiled module `mmcv._ext`, under the Python wrappers that mmcv-lite ships.

Most functions write into tensors that the caller allocates. Their sizes come by keyword, under the
original's names, and must agree with the tensors' shapes.
"""
# ruff: noqa: F403

from collections.abc import Callable
from typing import NoReturn

import torch

from .._common.left_out import left_out
from ._boxes import *
from ._focal_loss import *
from ._paconv import *
from ._points import *
from ._sparse import *
from ._voxels import *


def get_compiler_version() -> str:
    return "points_kernels' drop-in layer"


def get_compiling_cuda_version() -> str:
    return torch.version.cuda or "not available"


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """`import mmcv.ops` asserts that every op exists, and each release of mmcv has more of them."""
    if name.startswith("_"):
        raise AttributeError(f"module 'mmcv._ext' has no attribute {name!r}")
    return left_out(
        f"mmcv._ext.{name}", "it has only the ops of 3-D models, so this one needs a compiled mmcv"
    )
