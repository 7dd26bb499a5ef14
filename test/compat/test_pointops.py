"""The pointops layer, against brute force."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from compat.point_oracles import cells, count_hits, either_path, nearest, padded, per_cloud, sample  # noqa: F401
from points_kernels.compat import pointops
from points_kernels.compat.pointops import _shells
from support.clouds import assert_equal
from support.oracles import squared_distances

SIZES, NEW_SIZES = [30, 0, 2, 7], [6, 0, 3, 2]


def ends(sizes):
    return torch.tensor(sizes).cumsum(0).int()


def clouds():
    return cells(sum(SIZES), 3), ends(SIZES), cells(sum(NEW_SIZES), 3), ends(NEW_SIZES)


def on(device, tensors):
    return [tensor.to(device) for tensor in tensors]


def table(search, xyz, new_xyz, slots):
    return torch.tensor(
        padded(per_cloud(search, xyz, new_xyz, SIZES, NEW_SIZES), slots, -1), dtype=torch.int32
    )


def distances(xyz, new_xyz, idx):
    return (xyz[idx] - new_xyz[:, None]).norm(dim=2).masked_fill(idx < 0, 1e5)


def shell(outer, inner):
    def search(x, y):
        for row in squared_distances(x, y):
            hits = np.flatnonzero((row <= 1e-5) | ((inner**2 <= row) & (row < outer**2)))
            yield hits[np.argsort(row[hits], kind="stable")].tolist()

    return search


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("counts", [[4, 0, 0, 2], [30, 0, 5, 7]])
def test_each_cloud_gives_its_own_number_of_picks(device, counts):
    xyz, offset, *_ = clouds()
    parts = zip(xyz.split(SIZES), counts, [0, *offset.tolist()], strict=False)
    expected = [first + pick for cloud, count, first in parts for pick in sample(cloud, count)]
    actual = pointops.farthest_point_sampling(*on(device, [xyz, offset, ends(counts).long()]))
    assert_equal(actual, torch.tensor(expected, dtype=torch.int32))


def test_knn_query(device):
    xyz, offset, new_xyz, _ = arguments = clouds()
    expected = table(lambda x, y: nearest(x, y, 4), xyz, new_xyz, 4)
    idx, dist = pointops.knn_query(4, *on(device, arguments))
    assert_close([idx.cpu(), dist.cpu()], [expected, distances(xyz, new_xyz, expected)])
    own, _ = pointops.knn_query(1, *on(device, [xyz, offset, new_xyz]))
    assert own.tolist() == per_cloud(lambda x, y: nearest(x, y, 1), xyz, xyz, SIZES, SIZES)


@pytest.mark.parametrize(("outer", "inner"), [(0.75, 0), (0.75, 0.5), (1e-4, 0)])
def test_ball_queries(device, outer, inner):
    xyz, _, new_xyz, _ = arguments = clouds()
    new_xyz[0] = xyz[3]

    def spaced(x, y):
        for hits in shell(outer, inner)(x, y):
            yield hits if len(hits) <= 4 else [hits[slot * len(hits) // 4] for slot in range(4)]

    expected = table(spaced, xyz, new_xyz, 4)
    idx, dist = pointops.ball_query(4, outer, inner, *on(device, arguments))
    assert_close([idx.cpu(), dist.cpu()], [expected, distances(xyz, new_xyz, expected)])

    torch.manual_seed(1)
    rank = torch.randperm(len(xyz), device=device).argsort().tolist()
    found = per_cloud(shell(outer, inner), xyz, new_xyz, SIZES, NEW_SIZES)
    expected = torch.tensor(padded([sorted(hits, key=rank.__getitem__) for hits in found], 4, -1)).int()
    torch.manual_seed(1)
    idx, dist = pointops.random_ball_query(4, outer, inner, *on(device, arguments))
    assert_close([idx.cpu(), dist.cpu()], [expected, distances(xyz, new_xyz, expected)])


@pytest.mark.parametrize("inner", [0, 0.25])
@pytest.mark.parametrize("query", [pointops.ball_query, pointops.random_ball_query])
def test_crowded_balls_are_searched_in_parts_with_the_same_result(monkeypatch, query, inner):
    xyz, offset = torch.rand(1000, 3), ends([600, 0, 400])
    torch.manual_seed(1)
    whole = query(2, 0.9, inner, xyz, offset)

    hits = count_hits(monkeypatch)
    monkeypatch.setattr(_shells, "_MIN_HITS_AT_ONCE", 50_000)
    torch.manual_seed(1)
    assert_close(query(2, 0.9, inner, xyz, offset), whole, rtol=0, atol=0)
    if query is pointops.random_ball_query and inner == 0:  # which never lists whole balls
        assert not hits
    else:
        assert sum(hits) > 300_000 and max(hits) < 75_000


@pytest.mark.parametrize("query", [pointops.ball_query, pointops.random_ball_query])
def test_padding_is_searched_once_in_each_cloud(monkeypatch, query):
    xyz, offset = (torch.rand(1000, 3) - 0.5) * (torch.rand(1000, 1) < 0.3), ends([600, 0, 400])
    xyz[5] = torch.nan
    torch.manual_seed(1)
    whole = query(2, 0.2, 0.05, xyz, offset)

    hits = count_hits(monkeypatch)
    monkeypatch.setattr(_shells, "_MIN_HITS_AT_ONCE", 50_000)
    torch.manual_seed(1)
    assert_close(query(2, 0.2, 0.05, xyz, offset), whole, rtol=0, atol=0)
    assert sum(hits) < 25_000  # the padding alone has about 250,000 pairs


def test_grouping_puts_offsets_first_and_zeros_in_spare_slots(device):
    xyz, _, new_xyz, _ = arguments = clouds()
    feat = torch.randn(len(xyz), 2).half()
    for function, options in (
        (pointops.knn_query_and_group, {}),
        (pointops.ball_query_and_group, {"max_radio": 0.5}),
    ):
        grouped, idx = on(
            "cpu", function(*on(device, [feat, *arguments]), nsample=4, with_xyz=True, **options)
        )
        expected = torch.cat([xyz[idx] - new_xyz[:, None], feat[idx].float()], 2) * (idx >= 0)[..., None]
        assert (idx < 0).any()
        assert_equal(grouped, expected)
        assert_equal(pointops.grouping(*on(device, [idx, feat, xyz])), expected[..., 3:])


def test_dilated_groups(device):
    xyz, offset, new_xyz, new_offset = clouds()
    feat = torch.randn(len(xyz), 2)
    columns = {30: [0, 3, 6, 9], 0: [], 2: [0, 0, 0, 0], 7: [0, 2, 4, 6]}  # the step for 2 rounds down
    expected = table(
        lambda x, y: [[near[at] for at in columns[len(x)]] for near in nearest(x, y, 10)], xyz, new_xyz, 4
    )
    points, offsets = on(device, [xyz, new_xyz, feat]), on(device, [offset, new_offset])
    assert_equal(pointops.query_and_group(4, *points, None, *offsets, dilation=2, with_feat=False), expected)
    expected[0, 0] = -1
    grouped, _ = pointops.query_and_group(4, *points, expected.to(device), *offsets)
    assert_equal(grouped, torch.cat([xyz[expected] - new_xyz[:, None], feat[expected]], 2))


@pytest.mark.parametrize("nsample", [8, 16, 32])
def test_small_clouds_keep_the_ranks_that_the_original_rounds_to(device, nsample):
    sizes = list(range(1, nsample))
    lines = torch.cat([torch.arange(float(size)) for size in sizes])[:, None].repeat(1, 3)
    firsts = ends(sizes) - torch.tensor(sizes)
    xyz, new_xyz, offset, new_offset = on(device, [lines, lines[firsts], ends(sizes), ends([1] * len(sizes))])
    idx = pointops.query_and_group(nsample, xyz, new_xyz, xyz, None, offset, new_offset, with_feat=False)
    dilations = [(size - 1) / (nsample - 1) - 1 for size in sizes]
    ranks = [[int((dilation + 1) * slot) for slot in range(nsample)] for dilation in dilations]
    assert (idx.cpu() - firsts[:, None]).tolist() == ranks


@pytest.mark.parametrize("function", [pointops.interpolation, pointops.interpolation2])
def test_interpolation_uses_plain_distances_and_the_last_row(device, function):
    xyz, offset, new_xyz, new_offset = clouds()
    feat = torch.randn(len(xyz), 2)
    feat[-1] = 1e3
    idx = table(lambda x, y: nearest(x, y, 3), xyz, new_xyz, 3)
    weight = 1 / (distances(xyz, new_xyz, idx).double() + 1e-8)
    expected = (feat[idx] * (weight / weight.sum(1, True))[..., None]).sum(1)
    actual = function(*on(device, [xyz, new_xyz, feat, offset, new_offset])).cpu()
    assert_close(actual, expected.float())


def test_attention_steps(device):
    a, b, idx = torch.randn(5, 6), torch.randn(5, 6), torch.randint(5, (5, 3), dtype=torch.int32)
    position, weight = torch.randn(5, 3, 6), torch.randn(5, 3, 2)
    assert_equal(pointops.grouping2(*on(device, [a, idx])), a[idx])
    assert_equal(pointops.subtraction(*on(device, [a, b, idx])), a[:, None] - b[idx])
    expected = torch.einsum("nksw,nkw->nsw", (a[idx] + position).view(5, 3, 3, 2), weight).flatten(1)
    assert_close(pointops.aggregation(*on(device, [a, position, weight, idx])).cpu(), expected)

    query, key, scale = a.view(5, 2, 3), b.view(5, 2, 3), torch.randn(3, requires_grad=True)
    target, refer = torch.randint(5, (2, 8), dtype=torch.int32)
    relation = pointops.attention_relation_step(*on(device, [query, key, scale, target, refer])).cpu()
    assert not relation.requires_grad
    assert_close(relation, torch.einsum("egc,egc,c->eg", query[target], key[refer], scale))
    expected = torch.zeros(5, 2, 3).index_add(0, target, relation[..., None] * key[refer])
    assert_close(pointops.attention_fusion_step(*on(device, [relation, key, target, refer])).cpu(), expected)


def test_offsets_and_batch_vectors():
    batch = pointops.offset2batch(ends([2, 0, 1]))
    assert_equal(batch, torch.tensor([0, 0, 2]))
    assert_equal(pointops.batch2offset(batch), ends([2, 0, 1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16], ids=str)
def test_offsets_and_indices_of_any_dtype(dtype):
    xyz, offset, new_xyz, new_offset = clouds()
    expected = table(lambda x, y: nearest(x, y, 2), xyz, new_xyz, 2)
    assert_equal(pointops.knn_query(2, xyz, offset.to(dtype), new_xyz, new_offset.to(dtype))[0], expected)
    assert_equal(pointops.grouping(expected.to(dtype), xyz, xyz), xyz[expected])
    picks = pointops.farthest_point_sampling(xyz, *torch.tensor([[len(xyz)], [4]], dtype=dtype))
    assert picks.tolist() == sample(xyz, 4)


def test_bad_input_is_named():
    xyz, offset, new_xyz, new_offset = clouds()
    with pytest.raises(ValueError, match="offset must ascend from 0 to the number of rows"):
        pointops.knn_query(2, xyz, offset[:-1])
    with pytest.raises(ValueError, match=r"new_offset must have shape \[4\]"):
        pointops.knn_query(2, xyz, offset, new_xyz, new_offset[-1:])
    with pytest.raises(AssertionError, match="min_radius must be below max_radius"):
        pointops.ball_query(2, 0.1, 0.2, xyz, offset)
    with pytest.raises(NotImplementedError, match="has knn_query"):
        pointops.knnquery(2, xyz, xyz, offset, offset)
