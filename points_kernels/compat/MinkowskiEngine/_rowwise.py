"""Layers that treat each row alone, on sparse tensors and on fields."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..._core.checks import Checker
from ..._core.dtypes import autocast_dtype
from ..._core.torch_internals import can_bypass
from ...ops.norm import add_relu
from ._base import MinkowskiModuleBase
from ._fusion import recall, remember
from ._tensor import TensorBase, check_tensor


def _with_weights(layer: nn.Module, x: TensorBase, function: Callable[[Tensor], Tensor]) -> TensorBase:
    """As in a convolution, the features keep their dtype whatever the weights have."""
    features = check_tensor(Checker(type(layer).__name__), "input", x).F
    weight = next(layer.parameters(), None)
    if (
        weight is None
        or not features.is_floating_point()
        or autocast_dtype(features) == autocast_dtype(weight)
    ):
        return x._like(function(features))
    return x._like(function(features.to(weight.dtype)).to(features.dtype))


class MinkowskiLinear(nn.Module):
    """`torch.nn.Linear`, held as `linear`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: TensorBase) -> TensorBase:
        return _with_weights(self, input, self.linear)


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """`sin(features @ kernel + bias) * coef`."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel, self.bias, self.coef = (
            nn.Parameter(torch.rand(rows, out_channel)) for rows in (in_channel, 1, 1)
        )

    def forward(self, input: TensorBase) -> TensorBase:
        return _with_weights(
            self, input, lambda features: (features @ self.kernel + self.bias).sin() * self.coef
        )


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Takes the arguments of torch's `MODULE`, and holds that as `module`."""

    MODULE: ClassVar[type[nn.Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: TensorBase) -> TensorBase:
        check_tensor(Checker(type(self).__name__), "input", input)
        return input._like(self.module(input.F))


class MinkowskiReLU(MinkowskiNonlinearityBase):
    MODULE = nn.ReLU

    def forward(self, input: TensorBase) -> TensorBase:
        relu = self.module
        if isinstance(input, TensorBase) and type(relu) is nn.ReLU and relu.inplace and can_bypass(relu):
            recipe = recall(input._provenance)
            if recipe is not None and not recipe.relu:
                input._F, recipe = add_relu(input._features, recipe)
                out = input._like(input._features)
                out._provenance = input._provenance = remember(recipe)
                return out
        return super().forward(input)


class MinkowskiPReLU(MinkowskiNonlinearityBase):
    MODULE = nn.PReLU

    def forward(self, input: TensorBase) -> TensorBase:
        return _with_weights(self, input, self.module)


def _wrapping(module: type[nn.Module]) -> type[MinkowskiNonlinearityBase]:
    members = {"MODULE": module, "__module__": __name__}
    return type(f"Minkowski{module.__name__}", (MinkowskiNonlinearityBase,), members)


MinkowskiAlphaDropout = _wrapping(nn.AlphaDropout)
MinkowskiCELU = _wrapping(nn.CELU)
MinkowskiDropout = _wrapping(nn.Dropout)
MinkowskiELU = _wrapping(nn.ELU)
MinkowskiGELU = _wrapping(nn.GELU)
MinkowskiHardshrink = _wrapping(nn.Hardshrink)
MinkowskiHardsigmoid = _wrapping(nn.Hardsigmoid)
MinkowskiHardswish = _wrapping(nn.Hardswish)
MinkowskiHardtanh = _wrapping(nn.Hardtanh)
MinkowskiLeakyReLU = _wrapping(nn.LeakyReLU)
MinkowskiLogSigmoid = _wrapping(nn.LogSigmoid)
MinkowskiLogSoftmax = _wrapping(nn.LogSoftmax)
MinkowskiRReLU = _wrapping(nn.RReLU)
MinkowskiReLU6 = _wrapping(nn.ReLU6)
MinkowskiSELU = _wrapping(nn.SELU)
MinkowskiSiLU = _wrapping(nn.SiLU)
MinkowskiSigmoid = _wrapping(nn.Sigmoid)
MinkowskiSoftmax = _wrapping(nn.Softmax)
MinkowskiSoftmin = _wrapping(nn.Softmin)
MinkowskiSoftplus = _wrapping(nn.Softplus)
MinkowskiSoftshrink = _wrapping(nn.Softshrink)
MinkowskiSoftsign = _wrapping(nn.Softsign)
MinkowskiTanh = _wrapping(nn.Tanh)
MinkowskiTanhshrink = _wrapping(nn.Tanhshrink)
MinkowskiThreshold = _wrapping(nn.Threshold)
