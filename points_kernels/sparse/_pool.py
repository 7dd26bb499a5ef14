"""Pooling, over windows and over whole clouds."""

from torch import Tensor, nn

from .._core.checks import Checker
from ..ops.pool import pool
from ..ops.scatter import REDUCTIONS, scatter
from ..topology.kernel import BoxKernel, Size
from ._clouds import CloudSums
from ._conv import output_of
from ._tensor import SparseTensor, check_sparse, cloud_ids


class _Pool(nn.Module):
    _maximum: bool

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size | None = None) -> None:
        super().__init__()
        stride = kernel_size if stride is None else stride
        kernel = BoxKernel.checked(Checker(type(self).__name__), kernel_size, stride, padding, 1)
        self.kernel_size, self.stride, self.padding, _ = kernel

    def forward(self, x: SparseTensor) -> SparseTensor:
        check = Checker(type(self).__name__)
        kernel = BoxKernel.checked(check, self.kernel_size, self.stride, self.padding, 1)
        pairs, with_feats = output_of(check, check_sparse(check, "x", x), kernel, expand=False)
        return with_feats(pool(x.feats, pairs, maximum=self._maximum))

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class MaxPool3d(_Pool):
    """The maximum of the voxels present in each window, at the sites of the same `Conv3d`.

    A window that holds no voxel gives zeros.

    Args:
        kernel_size: The window's length along an axis, as an int or one for each axis.
        stride: How far the window moves between outputs. By default it is `kernel_size`.
        padding: This means what it does in `conv3d`.

    Example:
        >>> import torch
        >>> x = SparseTensor(torch.tensor([[-3.0], [-1]]), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> MaxPool3d(2)(x).feats
        tensor([[-1.]])
    """

    _maximum = True


class AvgPool3d(_Pool):
    """The mean of the voxels present in each window. Absent voxels do not count.

    Args:
        kernel_size, stride, padding: These mean what they do in `MaxPool3d`.
    """

    _maximum = False


def global_pool(x: SparseTensor, reduce: str = "mean", batch_size: int | None = None) -> Tensor:
    """Reduces each cloud's rows to one, giving `[B, C]`, with zeros for an empty cloud.

    Args:
        x: The input.
        reduce: How to combine the rows: `"sum"`, `"mean"`, `"max"` or `"min"`.
        batch_size: The number of clouds. By default it is the largest batch id plus one.

    Example:
        >>> import torch
        >>> x = SparseTensor(torch.ones(2, 1), torch.tensor([[1, 0, 0, 0], [1, 5, 0, 0]]))
        >>> global_pool(x, "sum", batch_size=3).tolist()
        [[0.0], [2.0], [0.0]]
    """
    check = Checker("global_pool")
    feats = check_sparse(check, "x", x).feats
    if check.choice("reduce", reduce, REDUCTIONS) in ("max", "min"):
        return scatter(feats, *cloud_ids(check, x, batch_size), reduce)
    sums = CloudSums(check, x, batch_size)
    return (sums.sum(feats) if reduce == "sum" else sums.mean(feats)).to(x.dtype)
