"""The steps of vector attention, over a table of neighbours or a list of edges."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...ops.gather import gather, take_rows
from ...ops.scatter import scatter
from ._offsets import as_indices


def _take_heads(check: Checker, values: Tensor, rows: Tensor) -> Tensor:
    return take_rows(values.flatten(1), rows, check.op).reshape(rows.shape[0], *values.shape[1:])


def subtraction(input1: Tensor, input2: Tensor, idx: Tensor) -> Tensor:
    """`[N, K, C]`: `input1[i] - input2[idx[i, k]]`."""
    check = Checker("subtraction")
    rows, channels = check.tensor("input1", input1, FLOATS, ("N", "C")).shape
    check.tensor("input2", input2, FLOATS, ("M", channels))
    return input1[:, None] - gather(input2, check.indices("idx", idx, (rows, "K")), check.op)


def aggregation(input: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    """`[N, C]`: the weighted sum of `input[idx] + position` over the neighbours. Channels share weights."""
    check = Checker("aggregation")
    channels = check.tensor("input", input, FLOATS, ("M", "C")).shape[1]
    idx = check.indices("idx", idx, ("N", "K"))
    check.tensor("position", position, FLOATS, (*idx.shape, channels))
    shared = check.tensor("weight", weight, FLOATS, (*idx.shape, "W")).shape[2]
    weight = weight.index_select(2, torch.arange(channels, device=idx.device) % shared)
    return ((gather(input, idx, check.op) + position) * weight).sum(1)


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """`[E, G]`: each edge's weighted dot product of `[N, G, C]` queries and keys. `weight` is a constant."""
    check = Checker("attention_relation_step")
    _, heads, channels = check.tensor("query", query, FLOATS, ("N", "G", "C")).shape
    check.tensor("key", key, FLOATS, ("M", heads, channels))
    check.tensor("weight", weight, FLOATS, (channels,))
    target = as_indices(check, "index_target", index_target, ("E",))
    refer = as_indices(check, "index_refer", index_refer, target.shape)
    return (_take_heads(check, query * weight.detach(), target) * _take_heads(check, key, refer)).sum(2)


def attention_fusion_step(weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor) -> Tensor:
    """`[N, G, C]`: each target's sum of the values that its edges refer to, under `[E, G]` weights."""
    check = Checker("attention_fusion_step")
    rows, heads, _ = check.tensor("value", value, FLOATS, ("N", "G", "C")).shape
    edges = check.tensor("weight", weight, FLOATS, ("E", heads)).shape[0]
    target = as_indices(check, "index_target", index_target, (edges,))
    refer = as_indices(check, "index_refer", index_refer, (edges,))
    messages = weight[..., None] * _take_heads(check, value, refer)
    return scatter(messages.flatten(1), target, rows, "sum").reshape(value.shape)
