"""Softmax attention within runs of rows, on torch's own attention kernels.

On CUDA, one of torch's variable-length kernels takes all the runs at once. Where none applies, and on the
CPU, runs of equal length are stacked for `scaled_dot_product_attention`.
"""

import math
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from .._core.checks import Checker
from .._core.dtypes import FLOATS, acc_dtype, autocast
from .._core.torch_attention import efficient_attention, flash_attention
from .._core.torch_internals import never_compiled
from .batch import Batch

_ALIGNMENT = 8  # the CUDA kernels need heads of a multiple of this width
_MAX_RUNS = 65535  # they have a run at each index of one axis of their grid
_STACK_ROWS = 2**15  # in one stack of runs, so that its float32 copies stay small
_BLOCK_ROWS = 64  # the queries of a run whose scores are held at once, where no fused kernel serves

Result = tuple[Tensor, Tensor | None]  # the output, and the log-sum-exp if it was asked for


class Options(NamedTuple):
    scale: float
    dropout_p: float
    causal: bool = False
    """A query sees no key after its own place. The last query's place is the last key."""
    with_lse: bool = False
    """Whether to give the log-sum-exp of each query's scores, with no gradient. With no keys it is +inf."""


class Runs(NamedTuple):
    offsets: Tensor
    longest: int | None
    """A bound on their lengths, if one is known."""


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    key_offsets: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    max_length: int | None = None,
) -> Tensor:
    """Computes softmax attention within each run of rows, such as a cloud or a patch of one.

    It runs on torch's own attention kernels, so it has first derivatives in reverse mode only, and takes
    memory in proportion to the number of rows.

    Args:
        q: Queries `[N, H, D]`, for `H` heads.
        k: Keys `[M, G, D]`. `G` divides `H`, and each key head serves `H / G` consecutive query heads.
        v: Values, with the shape of `k`.
        offsets: `[S + 1]`, the row of `q` at which each run starts, and then `N`. A run may be empty.
        key_offsets: The same for `k` and `v`, if their runs differ. A query with no keys gives zeros.
        scale: What the dot products are multiplied by. The default is `1 / sqrt(D)`.
        dropout_p: The probability of dropping each weight. Pass 0 in evaluation.
        max_length: A bound on the length of every run, of queries and of keys. It saves time on CUDA.

    Returns:
        `[N, H, D]`, in the dtype of `q`, or in that of autocast.

    Example:
        >>> q = torch.zeros(3, 1, 1)
        >>> v = torch.tensor([1.0, 3, 7]).view(3, 1, 1)
        >>> varlen_attention(q, q, v, torch.tensor([0, 2, 3])).flatten()
        tensor([2., 2., 7.])
    """
    check = Checker("varlen_attention")
    q, k, v = (autocast(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in (q, k, v))
    check_heads(check, q, k, v, ("N",))
    options = check_options(check, q, "scale", scale, dropout_p)
    offsets = Batch.from_offsets(check, "offsets", offsets, q.shape[0]).offsets()
    queries = keys = check_runs(check, offsets, "max_length", max_length)
    if key_offsets is not None:
        check.indices("key_offsets", key_offsets, offsets.shape)
        key_offsets = Batch.from_offsets(check, "key_offsets", key_offsets, k.shape[0]).offsets()
        keys = check_runs(check, key_offsets, "max_length", max_length)
    elif k.shape[0] != q.shape[0]:
        raise check.error(f"k must have q's {q.shape[0]} rows unless there are key_offsets, got {k.shape[0]}")
    return attend_runs(q, k, v, queries, keys, options)[0]


def check_heads(check: Checker, q: Tensor, k: Tensor, v: Tensor, rows: tuple[str, ...]) -> None:
    """`rows` names the axes before the heads. All but the last are shared by queries and keys."""
    check.tensor("q", q, FLOATS, (*rows, "H", "D"))
    check.tensor("k", k, (q.dtype,), (*q.shape[:-3], "M", "G", q.shape[-1]))
    check.tensor("v", v, (q.dtype,), k.shape)
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise check.error(f"k must have a number of heads that divides q's {q.shape[-2]}, got {k.shape[-2]}")


def check_options(check: Checker, q: Tensor, name: str, scale: float | None, dropout_p: float) -> Options:
    dropout_p = check.real("dropout_p", dropout_p)
    if not 0 <= dropout_p < 1:
        raise check.error(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    return Options(max(q.shape[-1], 1) ** -0.5 if scale is None else check.real(name, scale), dropout_p)


def check_runs(check: Checker, offsets: Tensor, name: str, longest: int | None) -> Runs:
    """A kernel would leave out whatever lay beyond the bound."""
    if longest is not None:
        longest = check.integer(name, longest, 0)
        lengths = offsets.diff()
        rule = f"no run may be longer than {name}"
        check.contents(lengths <= longest, rule, lambda: f"{int(lengths.max())} rows for {longest}")
    return Runs(offsets, longest)


def attend_runs(q: Tensor, k: Tensor, v: Tensor, queries: Runs, keys: Runs, options: Options) -> Result:
    """For checked `[N, H, D]`. The log-sum-exp is `[H, N]`. Self-attention has one `Runs` for both."""
    if _is_on_gpu(q) and q.numel() and k.numel() and 1 < queries.offsets.shape[0] <= _MAX_RUNS + 1:
        wide = _aligned(q), _aligned(k), _aligned(v)
        if _flash_serves(*wide, options):
            out, lse = _flash(*wide, queries, keys, options)
            return out[..., : q.shape[2]], lse if options.with_lse else None
        # With dropout, this kernel's two passes would draw different masks for runs of unequal length.
        plain = queries is keys and not options.dropout_p and not options.with_lse
        if plain and queries.longest is not None and q.dtype != torch.float64:
            return _efficient(*wide, queries.offsets, queries.longest, options)[..., : q.shape[2]], None
    with torch.autocast(q.device.type, enabled=False):  # the CPU's would refuse to join the other half dtype
        return _attend_by_length(q, k, v, queries.offsets, keys.offsets, options)


def _is_on_gpu(q: Tensor) -> bool:
    return not q.is_cpu


def _aligned(x: Tensor) -> Tensor:
    spare = -x.shape[-1] % _ALIGNMENT
    return (pad(x, (0, spare)) if spare else x).contiguous()


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[-2] == q.shape[-2] else x.repeat_interleave(q.shape[-2] // x.shape[-2], -2)


def _flash_serves(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    return can_use_flash_attention(SDPAParams(q, k, v, None, options.dropout_p, False, True))


def _flash(q: Tensor, k: Tensor, v: Tensor, queries: Runs, keys: Runs, options: Options) -> Result:
    offsets = queries.offsets.int().contiguous(), keys.offsets.int().contiguous()
    # Given a bound of 1, the kernel would take every run to have exactly one query.
    longest = max(queries.longest or q.shape[0], 2), keys.longest or k.shape[0]
    return flash_attention(q, k, v, offsets, longest, options.scale, options.dropout_p, options.causal)


@never_compiled  # torch's fake of its backward pass fails if there is a scale
def _efficient(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, options: Options) -> Tensor:
    dtype = torch.float32 if q.dtype == torch.bfloat16 else q.dtype  # older GPUs have no bfloat16
    inputs = q.to(dtype), _for_each_head(k, q).to(dtype), _for_each_head(v, q).to(dtype)
    runs = offsets.int().contiguous(), min(longest, q.shape[0])
    return efficient_attention(*inputs, *runs, options.scale, options.causal).to(q.dtype)


@never_compiled
def _attend_by_length(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, options: Options
) -> Result:
    ends = torch.stack([offsets, key_offsets], 1).cpu()
    (first, first_key), (last, last_key) = ends[0].tolist(), ends[-1].tolist()
    outside = first, q.shape[0] - last  # rows of no run, which give zeros
    if any(outside) or last_key - first_key != k.shape[0]:
        q, k, v = q[first:last], k[first_key:last_key], v[first_key:last_key]
    lengths = ends.diff(dim=0)
    stacks = _stacks(lengths)
    restore = None
    if len(stacks) > 2 * len(set(stacks)) + q.shape[0] // _STACK_ROWS:  # many short runs: put like with like
        kinds = lengths[:, 0] << 31 | lengths[:, 1]
        rows, key_rows = (kinds.repeat_interleave(n).argsort(stable=True).to(q.device) for n in lengths.T)
        q, k, v, restore = q[rows], k[key_rows], v[key_rows], rows.argsort()
        stacks = _stacks(lengths[kinds.argsort()])

    def stacked(x: Tensor, side: int) -> list[Tensor]:
        shapes = [(count, pair[side]) for count, pair in stacks]
        parts = x.split([math.prod(shape) for shape in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def joined(parts: list[Tensor]) -> Tensor:
        rows = torch.cat([part.flatten(0, 1) for part in parts])
        rows = rows if restore is None else rows[restore]
        return pad(rows, (0, 0) * (rows.dim() - 1) + outside) if any(outside) else rows

    inputs = zip(stacked(q, 0), stacked(k, 1), stacked(v, 1), strict=True)
    outs, lses = zip(*(attend_stack(*stack, options) for stack in inputs), strict=True)
    return joined(list(outs)), joined([lse.mT for lse in lses]).T.contiguous() if options.with_lse else None


def _stacks(lengths: Tensor) -> list[tuple[int, tuple[int, ...]]]:
    """For consecutive runs of one size, how many there are, and their numbers of queries and keys."""
    stacks = []
    for pair, runs in groupby(map(tuple, lengths.tolist())):
        count, most = len(list(runs)), max(_STACK_ROWS // max(*pair, 1), 1)
        stacks += [(min(most, count - start), pair) for start in range(0, count, most)]
    return stacks or [(0, (0, 0))]


def attend_stack(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Result:
    """For checked `[B, N, H, D]`. The log-sum-exp is `[B, H, N]`."""
    dtype, width = q.dtype, q.shape[3]
    # A CPU is faster in float32 than in the narrow dtypes.
    inputs = (x.to(acc_dtype(dtype)) if x.is_cpu else _aligned(x) for x in (q, k, v))
    q, k, v = (_for_each_head(x if x.stride(3) == 1 else x.contiguous(), q).transpose(1, 2) for x in inputs)
    rows, keys = q.shape[2], k.shape[2]
    blocks = [(block, at * _BLOCK_ROWS + keys - rows) for at, block in enumerate(q.split(_BLOCK_ROWS, 2))]
    holds_scores = options.dropout_p > 0 if q.is_cpu else dtype == torch.float64
    with torch.autocast(q.device.type, enabled=False):
        if not (q.numel() and keys):
            out = q @ k.mT @ v
        elif not holds_scores and (rows == keys or not options.causal):
            out = scaled_dot_product_attention(
                q, k, v, dropout_p=options.dropout_p, is_causal=options.causal, scale=options.scale
            )
        elif len(blocks) == 1:
            out = _attend_block(*blocks[0], k, v, options)
        else:  # the backward pass makes each block's scores again
            parts = [
                checkpoint(_attend_block, *block, k, v, options, use_reentrant=False) for block in blocks
            ]
            out = torch.cat(parts, 2)
        lse = (
            torch.cat([_log_sum_exp(*block, k, options) for block in blocks], 2) if options.with_lse else None
        )
    return out.transpose(1, 2)[..., :width].to(dtype), lse


def _visible(q: Tensor, place: int, k: Tensor) -> Tensor:
    """The causal mask of a block of queries, whose first is at this place among the keys."""
    return q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(place)


def _attend_block(q: Tensor, place: int, k: Tensor, v: Tensor, options: Options) -> Tensor:
    mask = _visible(q, place, k) if options.causal else None
    return scaled_dot_product_attention(q, k, v, mask, options.dropout_p, scale=options.scale)


def _log_sum_exp(q: Tensor, place: int, k: Tensor, options: Options) -> Tensor:
    q, k = (x.detach().to(acc_dtype(x.dtype)) for x in (q, k))
    scores = (q * options.scale) @ k.mT
    if options.causal:
        scores.masked_fill_(~_visible(q, place, k), -math.inf)
    lse = scores.logsumexp(3)
    return lse.masked_fill_(lse == -math.inf, math.inf)
