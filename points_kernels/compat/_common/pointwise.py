"""A size-1, stride-1 convolution, which needs no coordinates."""

import torch
from torch import Tensor

from ..._core.dtypes import autocast


def multiply_rows(feats: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`feats @ weight + bias`, with the dtype rules of any other convolution."""
    feats, weight = autocast(feats), autocast(weight)
    wide = torch.promote_types(feats.dtype, weight.dtype)
    bias = None if bias is None else bias.to(wide)
    return torch.nn.functional.linear(feats.to(wide), weight.to(wide).T, bias).to(feats.dtype)
