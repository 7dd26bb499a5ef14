"""Sampling of padded `[B, P, D]` clouds, and the moves between them and packed ones."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS, widen_positions
from ...ops.batch import Batch
from ...ops.gather import gather, take_rows
from .._common.sampling import sample_dense
from ._lengths import below, check_lengths, without_padding


def sample_farthest_points(
    points: Tensor, lengths: Tensor, K: Tensor, start_idxs: Tensor, max_K: int = -1
) -> Tensor:
    """`[B, max(K)]`: `min(K[b], lengths[b])` picks of each cloud, from `start_idxs[b]` on, and then -1."""
    check = Checker("sample_farthest_points")
    clouds, width, _ = check.tensor("points", points, POSITIONS, ("B", "P", "D")).shape
    check_lengths(check, "lengths", lengths, points)
    K, starts = check.indices("K", K, (clouds,)), check.indices("start_idxs", start_idxs, (clouds,))
    if max_K < 0:
        max_K = int(K.max()) if clouds else 0
    [points] = widen_positions(points)
    picks = sample_dense(check, without_padding(points, lengths), min(max_K, width), starts)
    picks = pad(picks.clamp_min_(0), (0, max_K - picks.shape[1]))
    return picks.masked_fill_(~below(torch.minimum(K, lengths), max_K), -1)


def packed_to_padded(inputs_packed: Tensor, first_idxs: Tensor, max_size: int) -> Tensor:
    """`[B, max_size, D]` from `[N, D]` rows, in which cloud `b` starts at `first_idxs[b]`. Zeros pad it."""
    check = Checker("packed_to_padded")
    total = check.tensor("inputs_packed", inputs_packed, POSITIONS, ("N", "D")).shape[0]
    starts = check.indices("first_idxs", first_idxs, ("B",))
    ends = pad(starts, (0, 1), value=total)[1:]
    longest = check.integer("max_size", max_size, 0)
    sizes = ends - starts
    rule = f"first_idxs must ascend, and leave no cloud more than max_size, {longest}, rows"
    check.contents((sizes >= 0) & (sizes <= longest), rule, sizes.tolist)
    rows = starts[:, None] + torch.arange(longest, device=starts.device)
    return gather(inputs_packed, rows.masked_fill(rows >= ends[:, None], -1), check.op)


def padded_to_packed(inputs_padded: Tensor, first_idxs: Tensor, num_inputs: int) -> Tensor:
    """The reverse of `packed_to_padded`: `[num_inputs, D]`."""
    check = Checker("padded_to_packed")
    clouds, width, _ = check.tensor("inputs_padded", inputs_padded, POSITIONS, ("B", "P", "D")).shape
    total = check.integer("num_inputs", num_inputs, 0)
    offsets = pad(check.indices("first_idxs", first_idxs, (clouds,)), (0, 1), value=total)
    batch = Batch.from_offsets(check, "first_idxs", offsets, total)
    sizes = batch.counts()
    check.contents(sizes <= width, f"first_idxs must leave no cloud more than {width} rows", sizes.tolist)
    ids = batch.ids()
    rows = torch.arange(total, device=ids.device) - offsets[ids] + width * ids
    # Detached, since autograd forbids editing a view that the original's Function returns.
    return take_rows(inputs_padded.flatten(0, 1), rows, check.op).detach()
