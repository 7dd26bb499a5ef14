"""The internal description of a ragged batch, from each convention that callers use."""

import pytest
import torch

from points_kernels._core.checks import Checker
from points_kernels.ops.batch import Batch
from points_kernels.ops.search import check_search, knn, nearest
from support.clouds import assert_equal, batch_of

SIZES, OFFSETS, ROWS = [0, 3, 0, 0, 2, 0], [0, 0, 3, 3, 3, 5, 5], 5
MAKERS = {
    "ids": lambda check, device: Batch.from_ids(check, "b", batch_of(SIZES).int().to(device), ROWS, 6),
    "offsets": lambda check, device: Batch.from_offsets(check, "b", torch.tensor(OFFSETS).to(device), ROWS),
    "counts": lambda check, device: Batch.from_counts(check, "b", torch.tensor(SIZES).int().to(device), ROWS),
}


@pytest.mark.parametrize("form", MAKERS)
def test_every_form_gives_the_others(device, form):
    batch = MAKERS[form](Checker("op"), device)
    assert_equal(batch.ids(), batch_of(SIZES))
    assert batch.offsets().tolist() == OFFSETS
    assert batch.counts().tolist() == SIZES
    assert batch.size() == len(SIZES)


def test_without_a_batch_size_the_last_id_counts_the_clouds(device):
    assert Batch.from_ids(Checker("op"), "b", batch_of(SIZES).to(device), ROWS).size() == 5


def test_no_clouds(device):
    none = torch.empty(0, dtype=torch.int64, device=device)
    batch = Batch.from_counts(Checker("op"), "b", none, 0)
    assert (batch.ids().tolist(), batch.offsets().tolist(), batch.size()) == ([], [0], 0)


@pytest.mark.parametrize("form", MAKERS)
def test_a_search_takes_any_form(device, form):
    check, x, ids = Checker("op"), torch.rand(ROWS, 3, device=device), batch_of(SIZES).to(device)
    batch = MAKERS[form](check, device)
    found = nearest(check, check_search(check, x, x, batch, batch, 3), 3)
    assert_equal(found.idx, knn(x, x, 3, batch_x=ids, batch_y=ids).idx.cpu())
    with pytest.raises(ValueError, match=r"op: batch_y is for 5 packed points, got shape \[4, 3\]"):
        check_search(check, x, x[:4], batch, batch, 3)


@pytest.mark.parametrize(
    ("make", "values", "sizes", "message"),
    [
        (Batch.from_ids, [0, 0], (3,), r"have shape \[3\]"),
        (Batch.from_offsets, [], (0,), "have at least one entry"),
        (Batch.from_offsets, [1, 3], (3,), "ascend from 0"),
        (Batch.from_offsets, [0, 4, 3], (3,), "ascend from 0"),
        (Batch.from_offsets, [0, 2], (3,), "ascend from 0 to the number of rows"),
        (Batch.from_counts, [4, -1], (3,), "hold counts .* got -1"),
        (Batch.from_counts, [1, 1], (3,), "add up .* got 2 for 3"),
    ],
)
def test_bad_input(make, values, sizes, message):
    with pytest.raises(ValueError, match=f"op: b must {message}"):
        make(Checker("op"), "b", torch.tensor(values, dtype=torch.int64), *sizes)
