"""The ResNet blocks. The stride is on the first size-3 convolution, and every size-3 one is dilated."""

from torch import nn

from .._convolution import MinkowskiConvolution
from .._norms import MinkowskiBatchNorm
from .._rowwise import MinkowskiReLU
from .._sparse_tensor import SparseTensor

__all__ = ["BasicBlock", "Bottleneck"]


class _Block(nn.Module):
    expansion: int

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        for number, (width, size, step) in enumerate(self._layout(planes, stride), start=1):
            spacing = dilation if size > 1 else 1
            conv = MinkowskiConvolution(inplanes, width, size, step, spacing, dimension=dimension)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"norm{number}", MinkowskiBatchNorm(width, momentum=bn_momentum))
            inplanes = width
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def _layout(self, planes: int, stride: int) -> list[tuple[int, int, int]]:
        """Each convolution's output channels, size and stride."""
        raise NotImplementedError

    def _main_branch(self, x: SparseTensor) -> SparseTensor:
        raise NotImplementedError

    def forward(self, x: SparseTensor) -> SparseTensor:
        out = self._main_branch(x)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class BasicBlock(_Block):
    expansion = 1
    conv1: nn.Module
    norm1: nn.Module
    conv2: nn.Module
    norm2: nn.Module

    def _layout(self, planes: int, stride: int) -> list[tuple[int, int, int]]:
        return [(planes, 3, stride), (planes, 3, 1)]

    def _main_branch(self, x: SparseTensor) -> SparseTensor:
        x = self.relu(self.norm1(self.conv1(x)))
        return self.norm2(self.conv2(x))


class Bottleneck(_Block):
    expansion = 4
    conv1: nn.Module
    norm1: nn.Module
    conv2: nn.Module
    norm2: nn.Module
    conv3: nn.Module
    norm3: nn.Module

    def _layout(self, planes: int, stride: int) -> list[tuple[int, int, int]]:
        return [(planes, 1, 1), (planes, 3, stride), (planes * self.expansion, 1, 1)]

    def _main_branch(self, x: SparseTensor) -> SparseTensor:
        x = self.relu(self.norm1(self.conv1(x)))
        x = self.relu(self.norm2(self.conv2(x)))
        return self.norm3(self.conv3(x))
