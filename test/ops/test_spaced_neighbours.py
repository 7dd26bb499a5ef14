import math

import numpy as np
import pytest
import torch

from points_kernels import NeighbourLists
from points_kernels.ops.spaced_neighbours import spaced_neighbours
from support.clouds import assert_equal

EXTREMES = torch.tensor([0, 1e-45, 1e-40, 1e-10, 1, 3e38, math.inf])
DISTANCES = {
    "even": torch.rand,
    "many ties": lambda count: torch.randint(4, (count,)) / 4,
    "zeros": torch.zeros,
    "every scale": lambda count: 10 ** (70 * torch.rand(count) - 35),
    "subnormal": lambda count: torch.randint(9, (count,)) * torch.tensor(1e-45),
    "extremes": lambda count: EXTREMES[torch.randint(len(EXTREMES), (count,))],
}


def by_sorting(lists, slots):
    idx, dist2 = (
        torch.full((len(lists.offsets) - 1, slots), -1),
        torch.full((len(lists.offsets) - 1, slots), -1.0),
    )
    for row, entries in enumerate(torch.arange(len(lists.idx)).split(lists.offsets.diff().tolist())):
        kept = entries[lists.dist2[entries].argsort(stable=True)]
        if len(kept) > slots:
            step = np.float32(len(kept)) / np.float32(slots)
            kept = kept[[int(np.float32(slot) * step) for slot in range(slots)]]
        idx[row, : len(kept)], dist2[row, : len(kept)] = lists.idx[kept], lists.dist2[kept]
    return idx, dist2


@pytest.mark.parametrize("slots", [1, 7, 33])
@pytest.mark.parametrize("kind", DISTANCES)
def test_matches_a_sort_of_each_list(device, kind, slots):
    offsets = torch.tensor([0, 0, 1, 2, 6, 7, 8, 0, 32, 33, 34, 300, 65, 0]).cumsum(0)
    entries = int(offsets[-1])
    lists = NeighbourLists(offsets, torch.randperm(entries), DISTANCES[kind](entries))
    actual = spaced_neighbours(NeighbourLists(*(part.to(device) for part in lists)), slots)
    for ours, expected in zip(actual, by_sorting(lists, slots), strict=True):
        assert_equal(ours, expected)


def test_no_lists(device):
    offsets = torch.zeros(1, dtype=torch.int64, device=device)
    kept = spaced_neighbours(NeighbourLists(offsets, offsets[:0], offsets[:0].float()), 3)
    assert kept.idx.shape == kept.dist2.shape == (0, 3)


def test_offsets_are_checked():
    with pytest.raises(ValueError, match="offsets must ascend within 0 to 2, got 0 and then 3"):
        spaced_neighbours(NeighbourLists(torch.tensor([0, 3]), torch.arange(2), torch.rand(2)), 3)
