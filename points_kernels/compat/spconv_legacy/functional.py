"""The original wraps `ops` in autograd functions here. Ours have their gradients already."""

from collections.abc import Callable

from torch import Tensor

from . import ops
from .ops import indice_maxpool

__all__ = ["indice_conv", "indice_inverse_conv", "indice_maxpool", "indice_subm_conv"]


def _convolution(*, inverse: bool = False, subm: bool = False) -> Callable[..., Tensor]:
    def convolve(
        features: Tensor, filters: Tensor, pairs: Tensor, counts: Tensor, outputs: int, algo: int = 0
    ) -> Tensor:
        return ops.indice_conv(features, filters, pairs, counts, outputs, inverse, subm)

    return convolve


indice_conv = _convolution()
indice_inverse_conv = _convolution(inverse=True)
indice_subm_conv = _convolution(subm=True)
