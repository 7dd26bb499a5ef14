"""The containers that fuse their layers, and what the sequence runner must know of ours."""

from typing import Any

from torch import nn

from ..fusion.sequence import Library, run_layers
from ._conv_modules import Conv3d, ConvTranspose3d
from ._norms import BatchNorm
from ._rowwise import ReLU
from ._tensor import SparseTensor, assemble


class Sequential(nn.Sequential):
    """`torch.nn.Sequential`, with each `BatchNorm` and `ReLU` fused with the layers before them.

    It has the same state dict, and the same results within rounding. A layer that has a hook runs alone.

    Example:
        >>> import torch
        >>> block = Sequential(Conv3d(4, 32), BatchNorm(32), ReLU())
        >>> block(SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]])))
        SparseTensor(rows=2, channels=32, stride=(1, 1, 1), dtype=torch.float32, device=cpu)
    """

    def forward(self, input: Any) -> Any:
        return run_layers(NATIVE, self, input)


class Block(nn.Module):
    """A layer that is a sequence of steps, which can then be fused with those around it."""

    def steps(self, x: SparseTensor) -> list[Any]:
        raise NotImplementedError

    def forward(self, x: SparseTensor) -> SparseTensor:
        return run_layers(NATIVE, self.steps(x), x)


NATIVE = Library(
    features=lambda x: x._feats if type(x) is SparseTensor else None,
    with_features=lambda x, feats: assemble(feats, x._sites, x._stride, x._ancestors),
    norm=BatchNorm,
    relu=ReLU,
    norm_child="norm",
    containers=(nn.Sequential, Sequential),
    blocks=(Block,),
    convolutions=(Conv3d, ConvTranspose3d),
    same_sites=lambda x, other: other._sites is x._sites and other._stride == x._stride,
)
