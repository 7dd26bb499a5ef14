"""Layers that treat each row alone. Each is torch's layer of the same name, applied to the features."""

from typing import Any

from torch import nn

from .._core.checks import Checker
from ..fusion.norm import check_channels
from ..ops.conv import NO_FUSION
from ._conv import convolve
from ._tensor import SparseTensor, check_sparse


class _OnFeatures(nn.Module):
    def forward(self, x: Any) -> Any:
        return check_sparse(Checker(type(self).__name__), "x", x).with_feats(super().forward(x.feats))


class ReLU(_OnFeatures, nn.ReLU):
    """`torch.nn.ReLU`, applied to the features. `inplace` overwrites those of the input."""


class LeakyReLU(_OnFeatures, nn.LeakyReLU):
    """`torch.nn.LeakyReLU`, applied to the features."""


class ELU(_OnFeatures, nn.ELU):
    """`torch.nn.ELU`, applied to the features."""


class GELU(_OnFeatures, nn.GELU):
    """`torch.nn.GELU`, applied to the features."""


class SiLU(_OnFeatures, nn.SiLU):
    """`torch.nn.SiLU`, applied to the features."""


class Sigmoid(_OnFeatures, nn.Sigmoid):
    """`torch.nn.Sigmoid`, applied to the features."""


class Tanh(_OnFeatures, nn.Tanh):
    """`torch.nn.Tanh`, applied to the features."""


class Dropout(_OnFeatures, nn.Dropout):
    """`torch.nn.Dropout`, applied to the features."""


class Linear(nn.Linear):
    """`torch.nn.Linear`, with convolution's rules for dtypes and autocast. It never uses TF32.

    Example:
        >>> import torch
        >>> Linear(3, 8)(SparseTensor(torch.ones(1, 3).half(), torch.tensor([[0, 1, 2, 3]])))
        SparseTensor(rows=1, channels=8, stride=(1, 1, 1), dtype=torch.float16, device=cpu)
    """

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        check = Checker("Linear")
        check_channels(check, check_sparse(check, "x", x).feats, self.in_features, self.weight)
        weight = self.weight.T[None, None, None]
        return convolve(x, weight, self.bias, 1, None, 1, 1, False, NO_FUSION, full_precision=True)
