"""torchsparse 2.1: coordinates are (batch, x, y, z), and are divided on striding."""

from .._aliases import bind_aliases
from .._torchsparse.tensor import cat
from . import backbones, backend, backends, nn, tensor, utils
from .tensor import SparseTensor, generative_add
from .utils import tune

__version__ = "2.1.0"

__all__ = [
    "SparseTensor",
    "backbones",
    "backend",
    "backends",
    "cat",
    "generative_add",
    "nn",
    "tensor",
    "tune",
    "utils",
]

bind_aliases("torchsparse")
