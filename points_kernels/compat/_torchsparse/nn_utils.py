"""`nn.utils`."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ...topology.kernel import BoxKernel, Size
from .._common.coords import centre
from .._weights import torchsparse_taps
from .tensor import fapply

__all__ = ["fapply", "get_kernel_offsets"]


def get_kernel_offsets(
    size: Size, stride: Size = 1, dilation: Size = 1, device: torch.device | str = "cpu"
) -> Tensor:
    """int32 `[K, 3]`: the offset of each row of a kernel, times `stride` and `dilation`.

    Example:
        >>> get_kernel_offsets((3, 1, 1), stride=2).tolist()
        [[-2, 0, 0], [0, 0, 0], [2, 0, 0]]
    """
    size, stride, _, dilation = BoxKernel.checked(Checker("get_kernel_offsets"), size, stride, 0, dilation)
    rows = torchsparse_taps(torch.arange(size[0] * size[1] * size[2]), size).flatten()
    taps = torch.stack(torch.unravel_index(rows.argsort(), size), dim=1) - torch.tensor(centre(size))
    return (taps * torch.tensor(stride) * torch.tensor(dilation)).to(device, torch.int32)
