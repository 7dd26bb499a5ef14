"""The packed calls split their tensor, and pass all their other arguments on to the two plain ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...ops.attention import (
    Options,
    Result,
    Runs,
    attend_runs,
    attend_stack,
    check_heads,
    check_options,
    check_runs,
)

Returned = Tensor | tuple[Tensor, Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Returned:
    """Attention on `[B, N, H, D]`."""
    check = Checker("flash_attn_func")
    check_heads(check, q, k, v, ("B", "N"))
    _refuse_the_rest(check, q, window_size, softcap, alibi_slopes, deterministic, None)
    options = _options(check, q, softmax_scale, dropout_p, causal, return_attn_probs)
    return _returned(attend_stack(q, k, v, options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Returned:
    """Attention on `[N, H, D]`, within the runs that the `cu_seqlens` mark out."""
    check = Checker("flash_attn_varlen_func")
    check_heads(check, q, k, v, ("N",))
    _refuse_the_rest(check, q, window_size, softcap, alibi_slopes, deterministic, block_table)
    options = _options(check, q, softmax_scale, dropout_p, causal, return_attn_probs)
    queries = keys = _runs(check, "q", q, cu_seqlens_q, max_seqlen_q, "B + 1")
    if cu_seqlens_k is not cu_seqlens_q or k.shape[0] != q.shape[0]:
        keys = _runs(check, "k", k, cu_seqlens_k, max_seqlen_k, cu_seqlens_q.shape[0])
    return _returned(attend_runs(q, k, v, queries, keys, options))


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Returned:
    """As `flash_attn_func`, on `[B, N, 3, H, D]`."""
    Checker("flash_attn_qkvpacked_func").tensor("qkv", qkv, FLOATS, ("B", "N", 3, "H", "D"))
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Returned:
    """As `flash_attn_func`, with keys and values in `[B, M, 2, G, D]`."""
    Checker("flash_attn_kvpacked_func").tensor("kv", kv, FLOATS, ("B", "M", 2, "G", "D"))
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Returned:
    """As `flash_attn_varlen_func`, on `[N, 3, H, D]`."""
    Checker("flash_attn_varlen_qkvpacked_func").tensor("qkv", qkv, FLOATS, ("N", 3, "H", "D"))
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Returned:
    """As `flash_attn_varlen_func`, with keys and values in `[M, 2, G, D]`."""
    Checker("flash_attn_varlen_kvpacked_func").tensor("kv", kv, FLOATS, ("M", 2, "G", "D"))
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def _refuse_the_rest(
    check: Checker,
    q: Tensor,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    block_table: Tensor | None,
) -> None:
    given = {
        "window_size": max(window_size) >= 0,
        "softcap": softcap > 0,
        "alibi_slopes": alibi_slopes is not None,
        "block_table": block_table is not None,
        "deterministic, on CUDA and without torch.use_deterministic_algorithms(True),": (
            deterministic and q.is_cuda and not torch.are_deterministic_algorithms_enabled()
        ),
    }
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f"{check.op}: {name} is left out of points_kernels' layer")


def _options(
    check: Checker, q: Tensor, scale: float | None, dropout_p: float, causal: bool, with_lse: bool
) -> Options:
    plain = check_options(check, q, "softmax_scale", scale, dropout_p)
    return Options(plain.scale, plain.dropout_p, bool(causal), bool(with_lse))


def _runs(check: Checker, side: str, x: Tensor, offsets: Tensor, longest: int, entries: int | str) -> Runs:
    """Unlike the native offsets, these may leave rows out at either end."""
    name = f"cu_seqlens_{side}"
    checked = check.indices(name, offsets, (entries,))
    if checked.shape[0] == 0:
        raise check.error(f"{name} must have at least one entry, got none")
    valid = (checked[0] >= 0) & (checked.diff() >= 0).all() & (checked[-1] <= x.shape[0])
    check.contents(valid, f"{name} must ascend within the rows of {side}", lambda: checked)
    return check_runs(check, offsets, f"max_seqlen_{side}", longest)


def _returned(result: Result) -> Returned:
    """The third result stands for the original's weights, which it gives only to test its dropout."""
    out, lse = result
    out = out.contiguous()  # callers take views of it
    return out if lse is None else (out, lse, out.new_empty(0))
