"""Other libraries' convolution weights, in the native layout `[kx, ky, kz, Cin, Cout]`."""

import math

from torch import Tensor

from .._core.checks import Checker, Triple
from .._core.dtypes import FLOATS
from ..topology.kernel import ONES, Size


def stacked_taps(check: Checker, name: str, kernel: Tensor, size: Triple) -> Tensor:
    """Checks a `[K, Cin, Cout]` kernel, whose first axis may be absent if K is 1."""
    taps = math.prod(size)
    check.tensor(name, kernel, FLOATS, (taps, "Cin", "Cout"), *([("Cin", "Cout")] if taps == 1 else []))
    return kernel if kernel.dim() == 3 else kernel[None]


def _from_x_fastest(kernel: Tensor, size: Triple) -> Tensor:
    return kernel.unflatten(0, size[::-1]).transpose(0, 2)


def torchsparse_taps(kernel: Tensor, size: Triple) -> Tensor:
    return _from_x_fastest(kernel, size) if math.prod(size) % 2 else kernel.unflatten(0, size)


def spconv_matrix(weight: Tensor) -> Tensor:
    """An unstrided size-1 layer reads its `[Cout, ..., Cin]` memory as `[Cin, Cout]`, without transposing."""
    return weight.reshape(weight.shape[-1], weight.shape[0])


def weight_from_torchsparse(kernel: Tensor, kernel_size: Size) -> Tensor:
    """Converts the weight of a torchsparse convolution, of any version and transposed or not.

    Args:
        kernel: The layer's `kernel`, `[K, Cin, Cout]` for `K` taps. With one tap it may be `[Cin, Cout]`.
        kernel_size: The layer's size, as an int or one for each axis.

    Returns:
        The `weight` of the native layer, `[kx, ky, kz, Cin, Cout]`.

    Example:
        >>> import torch
        >>> weight_from_torchsparse(torch.arange(9.0).view(9, 1, 1), (3, 3, 1)).flatten().tolist()
        [0.0, 3.0, 6.0, 1.0, 4.0, 7.0, 2.0, 5.0, 8.0]
    """
    check = Checker("weight_from_torchsparse")
    size = check.integers("kernel_size", kernel_size, 1)
    return torchsparse_taps(stacked_taps(check, "kernel", kernel, size), size).contiguous()


def weight_from_minkowski(kernel: Tensor, kernel_size: Size) -> Tensor:
    """Converts the weight of a 3-D MinkowskiEngine convolution with a box-shaped region.

    Args:
        kernel: The layer's `kernel`, `[K, Cin, Cout]` for `K` taps. With one tap it may be `[Cin, Cout]`.
        kernel_size: The layer's size, as an int or one for each axis.

    Returns:
        The `weight` of the native layer, `[kx, ky, kz, Cin, Cout]`.
    """
    check = Checker("weight_from_minkowski")
    size = check.integers("kernel_size", kernel_size, 1)
    return _from_x_fastest(stacked_taps(check, "kernel", kernel, size), size).contiguous()


def weight_from_spconv(weight: Tensor, stride: Size | None = None) -> Tensor:
    """Converts the weight of a 3-D convolution of spconv 2.2 or later.

    Args:
        weight: The layer's `weight`, `[Cout, kx, ky, kz, Cin]`.
        stride: The layer's stride, which is 1 for a submanifold or inverse layer. Only a size-1 weight needs
            it, because spconv reads that one in another layout when it is not strided.

    Returns:
        The `weight` of the native layer, `[kx, ky, kz, Cin, Cout]`.
    """
    check = Checker("weight_from_spconv")
    check.tensor("weight", weight, FLOATS, ("Cout", "kx", "ky", "kz", "Cin"))
    if weight.shape[1:4] == ONES:
        if stride is None:
            raise check.error("the layout of a size-1 weight depends on the layer's stride; pass stride=")
        if check.integers("stride", stride, 1) == ONES:
            return spconv_matrix(weight)[None, None, None].contiguous()
    return weight.movedim(0, -1).contiguous()
