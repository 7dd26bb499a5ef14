"""The MLP that PointNet++ applies to every point or neighbour, each of which is a row of one matrix."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import Checker
from .._core.dtypes import autocast_dtype
from .._core.torch_internals import can_bypass, is_eager
from ..fusion.mlp import fused_mlp
from ..fusion.mlp_parts import Balls
from ..fusion.norm import call_norm, plain_norm


def _may_be_one(rows: Tensor) -> bool:
    """torch's own norm refuses to train on one row, and to be traced on a number that depends on the data."""
    if not torch.compiler.is_compiling():
        return len(rows) == 1
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # slow to import

    return guard_or_true(rows.shape[0] <= 1)


class SharedMLP(nn.Module):
    """Linear, batch norm and ReLU at each width, over the last axis."""

    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.linears = nn.ModuleList(
            nn.Linear(*pair, bias=False) for pair in pairwise([in_channels, *widths])
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths)

    def forward(self, *parts: Tensor) -> Tensor:
        """Joins the parts' channels first."""
        dtype = autocast_dtype(self.linears[0].weight)  # type: ignore[arg-type]
        rows = torch.cat([part.to(dtype) for part in parts], dim=-1).flatten(0, -2)
        fused = fused_mlp(self, rows, None)
        rows = self._layer_by_layer(rows) if fused is None else fused
        return rows.view(*parts[0].shape[:-1], rows.shape[1])

    def _layer_by_layer(self, rows: Tensor) -> Tensor:
        norm: Any
        for linear, norm in zip(self.linears, self.norms, strict=True):
            rows = linear(rows)
            rows = (
                plain_norm(Checker("MLP"), norm, rows, norm) if _may_be_one(rows) else call_norm(norm, rows)
            )
            rows = rows.relu_()
        return rows


def pool_over_balls(mlp: nn.Module, balls: Balls, features: Tensor | None, shape: Sequence[int]) -> Tensor:
    """The maximum of `mlp` over each ball, `[*shape, C]`, where `shape` is that of the centres."""
    stock = is_eager() and type(mlp) is SharedMLP and can_bypass(mlp)
    if stock and (pooled := fused_mlp(mlp, features, balls)) is not None:
        return pooled.view(*shape, pooled.shape[1])
    return mlp(*(part.view(*shape, *part.shape[1:]) for part in balls.group(features))).max(-2).values
