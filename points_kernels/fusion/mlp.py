"""Runs a shared MLP, with the grouping before it and the maximum after it, in few passes over its rows.

- The first layer commutes with grouping, so it multiplies each point's features once, not once a neighbour.
- Training keeps each norm's input alone, and not even that for the first layer of a grouping. Backward makes
  the rest again.
- A CPU takes a tile of rows at a time through our own kernels. A GPU takes a layer at a time through torch's
  products, and so does a CPU where those are the faster.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.dtypes import autocast_dtype
from .._core.torch_internals import can_bypass, is_eager
from . import mlp_by_layer, mlp_by_tile
from .mlp_parts import Balls, Settings, cast
from .norm import can_fuse, frozen_epilogue, uses_running_statistics


def _serves(mlp: Any, x: Tensor | None, balls: Balls | None) -> bool:
    layers = list(zip(mlp.linears, mlp.norms, strict=True))
    for linear, norm in layers:
        is_stock = type(linear) is nn.Linear and linear.bias is None and type(norm) is nn.BatchNorm1d
        if not (is_stock and can_bypass(linear) and can_bypass(norm)):
            return False
    if balls is not None and torch.is_grad_enabled() and balls.xyz.requires_grad:
        return False
    slots: Any = x if balls is None else balls.idx
    rows = slots.shape[0] if balls is None else slots.numel()
    like = slots.new_empty((rows, 0), dtype=autocast_dtype(layers[0][0].weight))
    return (
        rows > 0
        and len({uses_running_statistics(norm) for _, norm in layers}) == 1
        and all(can_fuse(norm, like, linear.out_features) for linear, norm in layers)
    )


def fused_mlp(mlp: Any, x: Tensor | None, balls: Balls | None) -> Tensor | None:
    """The MLP of rows `x`; or with `balls`, its maximum over each one's offsets and rows of `x`.

    It gives None where the plain layers must run, or must say what is wrong with the call.
    """
    if not (is_eager() and _serves(mlp, x, balls)):
        return None
    norms, dtype = list(mlp.norms), autocast_dtype(mlp.linears[0].weight)
    x = None if x is None else x.to(dtype)
    weights = [linear.weight for linear in mlp.linears]
    way = mlp_by_tile if mlp_by_tile.is_faster(weights, dtype, x, balls) else mlp_by_layer
    if uses_running_statistics(norms[0]):
        epilogues = [frozen_epilogue(norm, dtype, None, True) for norm in norms]
        return way.evaluate(cast(weights, dtype), epilogues, x, balls)
    parameters = weights + [norm.weight for norm in norms] + [norm.bias for norm in norms]
    return way.Training.apply(Settings(norms, dtype, balls), x, *parameters)
