import pytest
import torch

import points_kernels as pk
from support import oracles
from support.clouds import KINDS, assert_equal, batch_of


def grow(pos, batch, nsample, radius):
    table = oracles.search(pos, pos, nsample, radius, False, batch, batch)[0].tolist()
    taken = {-1, *(~pos.isfinite().all(1)).nonzero().flatten().tolist()}
    for seed in range(len(pos)):
        if seed not in taken:
            taken.add(seed)
            cluster, stack = [seed], [seed]
            while stack:
                fresh = [row for row in table[stack.pop()] if row not in taken]
                taken.update(fresh), cluster.extend(fresh), stack.extend(fresh)
            yield cluster


def iou(proposals, ids, batch):
    instances = [
        (cloud, set(((batch == cloud) & (ids == id)).nonzero().flatten().tolist()))
        for cloud in batch.unique()
        for id in range(1, int(ids[batch == cloud].max()) + 1)
    ]

    def scores(rows):
        return [
            len(set(rows) & members) / len(set(rows) | members) if rows and batch[rows[0]] == cloud else 0.0
            for cloud, members in instances
        ]

    return torch.tensor([scores(proposal[proposal >= 0].tolist()) for proposal in proposals])


@pytest.mark.parametrize("kind", ["random", "coincident", "non-finite"])
@pytest.mark.parametrize(("nsample", "least"), [(3, 1), (16, 4)])
def test_region_grow(device, kind, nsample, least):
    pos, labels, batch = KINDS[kind](300), torch.randint(-1, 3, (300,)), batch_of([180, 0, 120])
    expected = []
    for label in (-1, 0, 2):
        rows = (labels == label).nonzero().flatten()
        clusters = grow(pos[rows], batch[rows], nsample, 0.3)
        expected += [rows[cluster].tolist() for cluster in clusters if len(cluster) >= least]
    inputs = (t.to(device) for t in (pos, labels, batch, torch.tensor([1, 9])))
    clusters = pk.region_grow(*inputs, nsample, 0.3, least)
    assert [cluster.tolist() for cluster in clusters] == expected
    assert {(cluster.dtype, cluster.device.type) for cluster in clusters} == {(torch.int64, device.type)}


@pytest.mark.parametrize(("count", "ignored"), [(0, []), (9, [0]), (9, [])])
def test_region_grow_may_find_nothing(device, count, ignored):
    pos, labels = torch.rand(count, 3).to(device), torch.zeros(count, dtype=torch.uint8).to(device)
    assert pk.region_grow(pos, labels, ignore_labels=ignored) == []


def test_instance_iou(device):
    batch = batch_of([40, 0, 30, 5, 20])
    ids = torch.randint(-1, 6, (95,)).masked_fill(batch == 3, 0)
    ids[ids == 2] = 0
    proposals = [torch.randperm(96)[:size] - 1 for size in (0, 1, 10, 50, 96)]
    proposals += [torch.tensor([-1, 41, 42]).int(), ((ids == 4) & (batch == 2)).nonzero().flatten()]
    actual = pk.instance_iou([p.to(device) for p in proposals], ids.to(device), batch.to(device))
    assert_equal(actual, iou(proposals, ids, batch))
    assert actual.max() == 1


def test_instance_iou_of_nothing(device):
    ids = torch.tensor([0, 2, 1]).to(device)
    assert pk.instance_iou([], ids).shape == (0, 2)
    assert pk.instance_iou([ids], ids * 0).shape == (1, 0)
    assert pk.instance_iou([], ids[:0], ids[:0]).shape == (0, 0)


def test_bad_arguments():
    pos, ids = torch.rand(3, 3), torch.tensor([1, 1, 0])
    with pytest.raises(ValueError, match="region_grow: batch must ascend"):
        pk.region_grow(pos, ids, ids)
    with pytest.raises(TypeError, match="region_grow: ignore_labels must be a sequence of ints, got int"):
        pk.region_grow(pos, ids, ignore_labels=1)
    with pytest.raises(ValueError, match="instance_iou: idx must be -1 or one of 3 rows, got 3"):
        pk.instance_iou([torch.tensor([3])], ids)
    with pytest.raises(ValueError, match="grow_clusters: idx must be -1 or one of 1 rows, got 1"):
        torch.ops.points_kernels.grow_clusters(torch.tensor([0, 1]), torch.tensor([[0, 2]]), None, 1, False)


def test_a_repeated_row_is_refused_rather_than_counted_twice():
    with pytest.raises(ValueError, match="distinct rows, got row 1 twice"):
        pk.instance_iou([torch.tensor([1, 0]), torch.tensor([1, 0, 1])], torch.tensor([1, 1]))
