from ..._torchsparse.tensor import make_ntuple
from ..._torchsparse.utils import (
    make_divisible,
    make_tensor,
    sparse_collate,
    sparse_collate_fn,
    sparse_quantize,
    tune,
)
from . import tensor_cache
from ._dense import to_dense

__all__ = [
    "make_divisible",
    "make_ntuple",
    "make_tensor",
    "sparse_collate",
    "sparse_collate_fn",
    "sparse_quantize",
    "tensor_cache",
    "to_dense",
    "tune",
]
