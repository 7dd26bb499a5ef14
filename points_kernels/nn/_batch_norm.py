"""Batch normalisation whose statistics are pooled over processes."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import Checker
from .._core.dtypes import FLOATS
from .._core.torch_internals import AnyBatchNorm, children_of
from ..fusion.norm import Synchronised, plain_norm, synchronised_copy


class SyncBatchNorm(nn.BatchNorm1d, Synchronised):
    """Batch normalisation of `[N, C, ...]` whose statistics are pooled over a process group in training.

    It works on any back end of `torch.distributed`, and without one. Ranks count by their rows and may have
    none, but all must call it. Any float dtype is normalised in at least float32, and comes back as it was.
    Fewer than two rows in all are normalised by the running statistics, which they leave unchanged.

    Args:
        num_features: The number of channels.
        eps, momentum, affine, track_running_stats, device, dtype: These mean what they do in torch's norms.
        process_group: The ranks whose statistics are pooled. By default that is all of them.

    Example:
        >>> SyncBatchNorm(1)(torch.tensor([[1.0], [3]], dtype=torch.float16)).tolist()
        [[-1.0], [1.0]]
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        process_group: Any = None,
    ) -> None:
        num_features = Checker("SyncBatchNorm").integer("num_features", num_features, 1)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        """`forward` checks instead, and allows more axes, so as to stand in for `BatchNorm2d` and `3d`."""

    def forward(self, input: Tensor) -> Tensor:
        check = Checker("SyncBatchNorm")
        shapes = ("N", "C"), ("N", "C", "L"), ("N", "C", "H", "W"), ("N", "C", "D", "H", "W")
        return plain_norm(check, self, check.tensor("x", input, FLOATS, *shapes), super().forward)


def convert_sync_batchnorm(module: nn.Module, process_group: Any = None) -> nn.Module:
    """Makes every batch norm in `module` pool its statistics, as `SyncBatchNorm` does.

    It knows torch's norms, the sparse one and those of the drop-in layers. Parameters and buffers stay
    the same objects, under the same names. Call it before wrapping the model in `DistributedDataParallel`.

    Args:
        module: The model, or a single norm.
        process_group: The ranks whose statistics are pooled. By default that is all of them.

    Returns:
        `module`, which has been changed in place. If it is itself a norm, its replacement is returned.

    Example:
        >>> type(convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(8)))[0]).__name__
        'SyncBatchNorm'
    """
    if not isinstance(module, nn.Module):
        raise Checker("convert_sync_batchnorm").type_error("module", "a torch.nn.Module", module)
    # A norm that takes something other than plain tensors supplies its own replacement.
    if (convert := getattr(module, "_to_sync_batchnorm", None)) is not None:
        return convert(process_group)
    if isinstance(module, AnyBatchNorm):
        return synchronised_copy(SyncBatchNorm, module, process_group)
    children = children_of(module)
    for name, child in children.items():
        if child is not None:
            children[name] = convert_sync_batchnorm(child, process_group)
    return module
