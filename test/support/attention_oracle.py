"""Attention by its definition, in float64, and a stand-in for torch's variable-length CUDA kernels."""

import math
from contextlib import contextmanager
from itertools import accumulate, pairwise
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from points_kernels.ops import attention as attention_ops

aten = torch.ops.aten


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def attention(q, k, v, offsets, key_offsets, scale=None, causal=False):
    """The `[N, H, D]` result and the `[H, N]` log-sum-exp, from one masked matrix of all the scores."""
    allowed = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        for row in range(a, b):
            allowed[row, c : max(d - (b - 1 - row), c) if causal else d] = True
    head = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    scores = torch.einsum("nhd,mhd->hnm", q.double(), k.double()[:, head])
    weights = (scores * (q.shape[2] ** -0.5 if scale is None else scale)).exp() * allowed
    total = weights.sum(2, keepdim=True)
    out = torch.einsum("hnm,mhd->nhd", weights / total.where(total > 0, 1), v.double()[:, head])
    return out, total[..., 0].detach().log().where(total[..., 0] > 0, math.inf)


def assert_same(out, expected, inputs):
    """In values and in gradients, to within a few roundings of the inputs' dtype."""
    tolerance = dict.fromkeys(("rtol", "atol"), torch.finfo(out.dtype).eps * (2 if out.itemsize == 2 else 64))
    assert out.dtype == inputs[0].dtype
    torch.testing.assert_close(out.cpu().double(), expected, **tolerance)
    grad = torch.randn(out.shape).to(out.dtype)
    ours = torch.autograd.grad(out, inputs, grad.to(out.device))
    torch.testing.assert_close(ours, torch.autograd.grad(expected, inputs, grad.double()), **tolerance)


class _Kernels(TorchFunctionMode):
    """Reads each call by the names in torch's schema, and requires what the real kernel requires."""

    def __init__(self):
        self.called = []

    def __torch_function__(self, op, types, args=(), kwargs=None):
        if op not in (aten._flash_attention_forward.default, aten._efficient_attention_forward.default):
            return op(*args, **kwargs or {})
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        q, k, v = given["query"], given["key"], given["value"]
        is_flash = "max_q" in given
        self.called.append("flash" if is_flash else "efficient")
        if is_flash:
            offsets, longest = (given["cum_seq_q"], given["cum_seq_k"]), (given["max_q"], given["max_k"])
            assert longest[0] > 1 and not given["return_debug_mask"]
        else:
            offsets = given["cu_seqlens_q"], given["cu_seqlens_k"]
            longest = given["max_seqlen_q"], given["max_seqlen_k"]
            [q], [k], [v] = q, k, v
            assert q.shape == k.shape and max(longest) <= len(q) and given["compute_log_sumexp"]
        assert q.shape[2] % 8 == 0 and all(x.is_contiguous() for x in (q, k, v, *offsets))
        assert all(
            x.dtype == torch.int32 and x.diff().max() <= n for x, n in zip(offsets, longest, strict=True)
        )
        causal = given["is_causal" if is_flash else "custom_mask_type"]
        out, lse = attention(q, k, v, *offsets, given["scale"], causal)
        return out.to(q.dtype) if is_flash else out.to(q.dtype)[None], lse.float()


@contextmanager
def as_on_a_gpu(has_flash):
    """Takes CPU tensors down the CUDA route. Gives the list of the kernels that are called."""
    with (
        patch.object(attention_ops, "_is_on_gpu", lambda q: True),
        patch.object(attention_ops, "can_use_flash_attention", lambda params: has_flash),
        _Kernels() as kernels,
    ):
        yield kernels.called
