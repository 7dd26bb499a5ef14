import importlib.metadata
from contextlib import nullcontext

import pytest
import torch

from points_kernels.compat import flash_attn
from points_kernels.compat._finder import FINDER
from points_kernels.compat._registry import LAYERS
from points_kernels.ops import attention as attention_ops
from support.attention_oracle import as_on_a_gpu, assert_same, attention, offsets_of

CAUSAL = pytest.mark.parametrize("causal", [False, True])
PACKINGS = pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"])


def packed(packing, q, k, v):
    if packing == "qkvpacked_":
        return [torch.stack([q, k, v], -3)]
    return [q, torch.stack([k, v], -3)] if packing else [q, k, v]


def heads(rows, count, dtype):
    return torch.randn(*rows, count, 6).to(dtype).requires_grad_()


def check_varlen(packing, causal, device="cpu", dtype=torch.float16):
    is_self = packing == "qkvpacked_"
    offsets = offsets_of([5, 5, 0, 2, 6, 3])
    key_offsets = offsets if is_self else offsets_of([5, 5, 3, 7, 2, 0])
    inputs = heads([21], 4, dtype), *(heads([key_offsets[-1]], 4 if is_self else 2, dtype) for _ in "kv")
    runs = (offsets.to(device), 6) if is_self else (offsets.to(device), key_offsets.to(device), 6, 7)
    call = getattr(flash_attn, f"flash_attn_varlen_{packing}func")
    tensors = packed(packing, *(x.to(device) for x in inputs))
    out, lse, _ = call(*tensors, *runs, 0.0, 0.3, causal, return_attn_probs=True)
    expected, expected_lse = attention(*inputs, offsets, key_offsets, 0.3, causal)
    torch.testing.assert_close(lse.cpu(), expected_lse.float())
    assert_same(out, expected, inputs)


@CAUSAL
@PACKINGS
def test_the_varlen_calls(device, packing, causal):
    check_varlen(packing, causal, device)


@CAUSAL
@PACKINGS
def test_the_varlen_calls_by_the_cuda_route(packing, causal):
    with as_on_a_gpu(has_flash=True) as called:
        check_varlen(packing, causal)
    assert called == ["flash"]


def test_autocast_to_another_dtype_changes_nothing():
    """Pointcept passes bfloat16, under autocast to float16."""
    qkv, offsets = heads([9, 3], 2, torch.bfloat16), offsets_of([4, 5])
    with torch.autocast("cpu", torch.float16):
        out = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, 5)
    assert_same(out, attention(*qkv.unbind(1), offsets, offsets)[0], [qkv])


def test_masks_and_the_log_sum_exp_in_blocks(monkeypatch):
    monkeypatch.setattr(attention_ops, "_BLOCK_ROWS", 2)
    check_varlen("", True, dtype=torch.float32)


@CAUSAL
@pytest.mark.parametrize(("packing", "keys"), [("", 3), ("", 5), ("kvpacked_", 8), ("qkvpacked_", 5)])
def test_the_dense_calls(device, packing, keys, causal):
    key_heads = 4 if packing == "qkvpacked_" else 1
    inputs = heads([2, 5], 4, torch.bfloat16), *(heads([2, keys], key_heads, torch.bfloat16) for _ in "kv")
    call = getattr(flash_attn, f"flash_attn_{packing}func")
    out, lse, _ = call(
        *packed(packing, *(x.to(device) for x in inputs)), causal=causal, return_attn_probs=True
    )
    rows = [x.flatten(0, 1) for x in inputs]
    expected, expected_lse = attention(*rows, offsets_of([5, 5]), offsets_of([keys, keys]), None, causal)
    torch.testing.assert_close(lse.cpu(), expected_lse.float().view(4, 2, 5).transpose(0, 1))
    assert_same(out.view(10, 4, 6), expected, inputs)


@CAUSAL
@pytest.mark.parametrize("on_an_older_gpu", [False, True])
def test_rows_may_lie_outside_every_run(causal, on_an_older_gpu):
    qkv, offsets = heads([12, 3], 2, torch.float16), torch.tensor([1, 4, 9], dtype=torch.int32)
    with as_on_a_gpu(has_flash=False) if on_an_older_gpu else nullcontext(["efficient"]) as called:
        out = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, offsets.diff().max(), causal=causal)
    assert called == ["efficient"]
    assert_same(out, attention(*qkv.unbind(1), offsets, offsets, None, causal)[0], [qkv])


def test_dropout_and_causal_masks_combine():
    q, v = torch.zeros(1, 64, 1, 64), torch.eye(64).view(1, 64, 1, 64)
    weights = flash_attn.flash_attn_func(q, q, v, 0.5, causal=True)[0, :, 0] * torch.arange(1, 65)[:, None]
    assert weights.round(decimals=4).unique().tolist() == [0, 2] and not weights.triu(1).any()
    assert weights.sum().item() == pytest.approx(64 * 65 / 2, rel=0.1)


@pytest.mark.parametrize(("has_flash", "dropout_p"), [(True, 0.0), (True, 0.1), (False, 0.0)])
def test_the_cuda_route_makes_no_host_sync(monkeypatch, has_flash, dropout_p):
    """A meta tensor has no values, so what would be a host sync raises."""
    monkeypatch.setattr(attention_ops, "can_use_flash_attention", lambda params: has_flash)
    qkv = torch.empty(9, 3, 2, 16, dtype=torch.float16, device="meta", requires_grad=True)
    out = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets_of([4, 5]).to("meta"), 5, dropout_p)
    assert out.shape == (9, 2, 16) and out.requires_grad
    if has_flash:  # torch cannot run the other kernel's backward pass on meta tensors
        assert torch.autograd.grad(out.sum(), qkv)[0].shape == qkv.shape


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_makes_no_host_sync():
    qkv = torch.randn(9, 3, 2, 16, dtype=torch.float16, device="cuda", requires_grad=True)
    offsets = offsets_of([4, 5]).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, 5).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert qkv.grad.isfinite().all()


Q, ENDS = torch.zeros(5, 2, 4), offsets_of([2, 3])


@pytest.mark.parametrize(
    "option",
    [{"window_size": (-1, 0)}, {"softcap": 30.0}, {"alibi_slopes": Q[0, :, 0]}, {"block_table": ENDS}],
)
def test_other_options_raise(option):
    with pytest.raises(NotImplementedError, match=f"{next(iter(option))} is left out"):
        flash_attn.flash_attn_varlen_func(Q, Q, Q, ENDS, ENDS, 3, 3, **option)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ((ENDS + 1, ENDS, 3, 3), "cu_seqlens_q must ascend within the rows of q"),
        ((ENDS, ENDS.flip(0), 3, 3), "cu_seqlens_k must ascend within the rows of k"),
        ((ENDS, ENDS[1:], 3, 3), r"cu_seqlens_k must have shape \[3\]"),
        ((ENDS, ENDS, 2, 3), "no run may be longer than max_seqlen_q"),
    ],
)
def test_bad_runs(runs, message):
    with pytest.raises(ValueError, match=message):
        flash_attn.flash_attn_varlen_func(Q, Q, Q, *runs)


def test_it_has_metadata_but_does_not_pass_for_the_original(monkeypatch):
    """That is what transformers looks at."""
    monkeypatch.setattr(FINDER, "layers", {})
    FINDER.add(LAYERS["flash_attn"].answers())
    assert importlib.metadata.packages_distributions()["flash_attn"] == ["points-kernels-layers"]
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash_attn")
