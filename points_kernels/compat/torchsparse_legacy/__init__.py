"""torchsparse 1.4 and 2.0: coordinates are (x, y, z, batch), and stay multiples of the stride."""

from .._aliases import bind_aliases
from .._torchsparse.tensor import cat
from . import backbones, backends, nn, tensor, utils
from .tensor import PointTensor, SparseTensor
from .utils import tune

__version__ = "1.4.0"

__all__ = ["PointTensor", "SparseTensor", "backbones", "backends", "cat", "nn", "tensor", "tune", "utils"]

bind_aliases("torchsparse_legacy")
