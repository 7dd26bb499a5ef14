"""torch's CUDA kernels for attention over runs of unequal length. They belong with `torch_internals`.

Their public wrapper has no dropout and no float32, nor in torch 2.10 a scale. Both take `[N, H, D]` with D a
multiple of 8, and int32 offsets. torch records their derivatives.
"""

import torch
from torch import Tensor

from .lacking import needed_for


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float,
    dropout_p: float,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """The result and the `[H, N]` log-sum-exp. The pairs are for the queries and the keys."""
    with needed_for("varlen_attention on CUDA"):
        kernel = torch.ops.aten._flash_attention_forward.default  # noqa: SLF001
    return kernel(q, k, v, *offsets, *longest, dropout_p, causal, False, scale=scale)[:2]


def efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, scale: float, causal: bool
) -> Tensor:
    """Self-attention. It stores `longest` numbers for each run and head, if a gradient is needed."""
    with needed_for("varlen_attention on CUDA"):
        kernel = torch.ops.aten._efficient_attention_forward.default  # noqa: SLF001
    for_backward = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    runs = offsets, offsets, longest, longest
    return kernel(q[None], k[None], v[None], None, *runs, 0.0, int(causal), for_backward, scale=scale)[0][0]
