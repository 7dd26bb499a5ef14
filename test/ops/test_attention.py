import math

import pytest
import torch

from points_kernels import varlen_attention
from points_kernels.ops import attention as attention_ops
from support.attention_oracle import as_on_a_gpu, assert_same, attention, offsets_of
from support.clouds import FLOATS

MIXED = [1, 2, 3, 0] * 6  # so many changes of length that the runs are sorted
RUNS = {
    "patches": ([8, 8, 8, 3, 8], None),
    "mixed": (MIXED, None),
    "mixed keys": (MIXED, [2, 0, 1, 1] * 6),
    "other keys": ([4, 0, 3, 3], [2, 5, 0, 7]),
    "no keys": ([3], [0]),
    "no rows": ([0, 0], None),
    "no runs": ([], None),
}


def sample(lengths, key_lengths, dtype=torch.float32, key_heads=2):
    offsets, key_offsets = offsets_of(lengths), offsets_of(key_lengths or lengths)
    shapes = (offsets[-1], 4, 5), *[(key_offsets[-1], key_heads, 5)] * 2
    inputs = [torch.randn(*shape).to(dtype).requires_grad_() for shape in shapes]
    return inputs, offsets, key_offsets if key_lengths else None


def check_against_oracle(runs, dtype, device="cpu", **options):
    inputs, offsets, key_offsets = sample(*RUNS[runs], dtype)
    moved = [x if x is None else x.to(device) for x in (*inputs, offsets.long(), key_offsets)]
    out = varlen_attention(*moved[:4], key_offsets=moved[4], **options)
    key_offsets = offsets if key_offsets is None else key_offsets
    assert_same(out, attention(*inputs, offsets, key_offsets, options.get("scale"))[0], inputs)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize("options", [{}, {"scale": 0.7, "max_length": 8}], ids=["plain", "options"])
def test_matches_the_definition(device, runs, dtype, options):
    check_against_oracle(runs, dtype, device, **options)


def test_long_stacks_are_cut(monkeypatch):
    monkeypatch.setattr(attention_ops, "_STACK_ROWS", 16)
    check_against_oracle("patches", torch.float64)


@pytest.mark.parametrize(
    ("runs", "dtype", "max_length", "has_flash", "kernels"),
    [
        ("patches", torch.float16, None, True, ["flash"]),
        ("other keys", torch.bfloat16, 7, True, ["flash"]),
        ("no rows", torch.float16, 7, True, []),
        ("mixed", torch.float32, 1000, False, ["efficient"]),
        ("mixed", torch.bfloat16, 3, False, ["efficient"]),
        ("mixed", torch.float32, None, False, []),
        ("mixed", torch.float64, 3, False, []),
        ("other keys", torch.float32, 7, False, []),
    ],
)
def test_the_cuda_route_gives_torchs_kernels_what_they_need(runs, dtype, max_length, has_flash, kernels):
    with as_on_a_gpu(has_flash) as called:
        check_against_oracle(runs, dtype, max_length=max_length)
    assert called == kernels


@pytest.mark.parametrize("has_flash", [True, False])
def test_the_cuda_route_reads_no_tensor(monkeypatch, has_flash):
    """A meta tensor has no values, so what would be a host sync raises."""
    monkeypatch.setattr(attention_ops, "can_use_flash_attention", lambda params: has_flash)
    q = torch.empty(9, 2, 5, dtype=torch.float16, device="meta", requires_grad=True)
    out = varlen_attention(q, q, q, offsets_of([4, 5]).to("meta"), max_length=5)
    assert out.shape == q.shape and out.requires_grad


@pytest.mark.parametrize("block_rows", [100, 30], ids=["whole", "in blocks"])
def test_dropout_drops_weights_and_the_backward_pass_drops_the_same(monkeypatch, block_rows):
    monkeypatch.setattr(attention_ops, "_BLOCK_ROWS", block_rows)
    q, v = torch.zeros(200, 1, 100), torch.eye(100).repeat(2, 1)[:, None].requires_grad_()
    weights = varlen_attention(q, q, v, offsets_of([100, 100]), dropout_p=0.25)
    assert weights.unique().tolist() == pytest.approx([0, 0.01 / 0.75])
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    weights.sum().backward()
    torch.testing.assert_close(v.grad[:, 0, 0], weights.detach().view(2, 100, 100).sum(1).flatten())


@pytest.mark.parametrize("dropout_p", [0, 0.1])
def test_the_backward_pass_keeps_no_matrix_of_scores(dropout_p):
    q, kept = torch.randn(512, 1, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda x: x):
        varlen_attention(q, q, q, offsets_of([512]), dropout_p=dropout_p)
    assert 0 < sum(kept) < 512**2 / 4


def test_a_nan_stays_in_its_run():
    (q, k, v), offsets, _ = sample([3, 3, 3], None)
    out = varlen_attention(q, k, v.index_fill(0, torch.tensor([4]), math.nan), offsets)
    assert (
        out.isnan().all(2).all(1).tolist()
        == out.isnan().any(2).any(1).tolist()
        == [0, 0, 0, 1, 1, 1, 0, 0, 0]
    )


def test_any_strides_and_autocast():
    inputs, offsets, _ = sample([5, 2], None, torch.bfloat16)
    strided = [torch.stack([x, x], -1).float()[..., 1] for x in inputs]
    with torch.autocast("cpu", torch.bfloat16):
        out = varlen_attention(*strided, offsets)
    assert_same(out, attention(*inputs, offsets, offsets)[0], inputs)


@pytest.mark.full
def test_it_compiles_with_a_break_in_the_graph():
    inputs, offsets, _ = sample([5, 2], None)
    out = torch.compile(varlen_attention, backend="aot_eager")(*inputs, offsets, max_length=5)
    assert_same(out, attention(*inputs, offsets, offsets)[0], inputs)


Q, ENDS = torch.zeros(5, 4, 2), torch.tensor([0, 2, 5])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"q must have shape \[N, H, D\]"),
        ({"k": Q.double()}, TypeError, "k must have one of the dtypes float32"),
        ({"v": Q[:4]}, ValueError, r"v must have shape \[5, 4, 2\]"),
        ({"k": Q[:, :3], "v": Q[:, :3]}, ValueError, "k must have a number of heads that divides q's 4"),
        ({"k": Q[:4], "v": Q[:4]}, ValueError, "k must have q's 5 rows unless"),
        ({"offsets": ENDS[1:]}, ValueError, "offsets must ascend from 0"),
        ({"key_offsets": ENDS[::2]}, ValueError, r"key_offsets must have shape \[3\]"),
        ({"key_offsets": ENDS // 2}, ValueError, "key_offsets must ascend from 0"),
        ({"max_length": 2}, ValueError, "no run may be longer than max_length, got 3 rows for 2"),
        ({"dropout_p": 1}, ValueError, "dropout_p must be at least 0 and below 1"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=f"varlen_attention: {message}"):
        varlen_attention(**{"q": Q, "k": Q, "v": Q, "offsets": ENDS} | changes)
