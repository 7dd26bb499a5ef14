from collections import defaultdict

import numpy as np
import pytest
import torch

from points_kernels.sparse import Conv3d, ConvTranspose3d, MaxPool3d, SparseTensor, collate, prune, union
from support.clouds import assert_equal, voxel_coords


def sample(rows, channels=2, clouds=1, stride=1):
    feats = torch.randn(rows, channels, requires_grad=True)
    return SparseTensor(feats, voxel_coords(rows, 4, clouds), stride)


@pytest.mark.parametrize("sizes", [(60, 50), (0, 5)])
def test_union(device, sizes):
    a, b = (sample(rows, clouds=2) for rows in sizes)
    sums = defaultdict(int)
    for x in (a, b):
        for site, row in zip(x.coords.tolist(), x.feats, strict=True):
            sums[tuple(site)] += row
    out = union(a.to(device), b.to(device))
    assert list(map(tuple, out.coords.tolist())) == sorted(sums)
    assert_equal(out.feats, torch.stack([sums[site] for site in sorted(sums)]))
    assert all((grad == 1).all() for grad in torch.autograd.grad(out.feats.sum(), (a.feats, b.feats)))


@pytest.mark.parametrize("share", [0, 0.5])
def test_prune(device, share):
    x, keep = sample(40), torch.rand(40) < share
    out = prune(x.to(device), keep.to(device))
    assert_equal(out.coords, x.coords[keep])
    assert_equal(out.feats, x.feats[keep])
    assert_equal(torch.autograd.grad(out.feats.sum(), x.feats)[0], keep[:, None].expand(-1, 2).float())
    assert Conv3d(2, 3).to(device)(out).feats.shape == (keep.sum(), 3)


def test_results_keep_their_ancestors(device):
    samples = [sample(30).to(device), sample(20).to(device)]
    coarse = collate([MaxPool3d(2)(x) for x in samples])
    thinned = union(prune(coarse, coarse.feats[:, 0] > 0), sample(9, stride=2).to(device))
    assert_equal(ConvTranspose3d(2, 2, 2, stride=2).to(device)(thinned).coords, collate(samples).coords.cpu())


def test_collate():
    clouds = [sample(rows) for rows in (5, 0, 3)]
    samples = [
        {"pair": (x, np.full(len(x.feats), at)), "id": at, "weight": torch.tensor(0.5), "name": "scan"}
        for at, x in enumerate(clouds)
    ]
    batch = collate(samples)
    x, labels = batch.pop("pair")
    assert x.coords[:, 0].tolist() == labels.tolist() == [0] * 5 + [2] * 3
    assert_equal(x.coords[:, 1:], torch.cat([cloud.coords[:, 1:] for cloud in clouds]))
    assert_equal(x.feats, torch.cat([cloud.feats for cloud in clouds]))
    assert batch.pop("name") == ["scan"] * 3
    torch.testing.assert_close(batch, {"id": torch.arange(3), "weight": torch.full((3,), 0.5)})
    assert not clouds[2].coords[:, 0].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: union(sample(3), sample(3, stride=2)), "union: the tensors must have the same stride"),
        (
            lambda: union(sample(3), sample(3, 5)),
            "union: the tensors must have the same channels, got 2 and 5",
        ),
        (lambda: prune(sample(3), torch.ones(4, dtype=torch.bool)), r"prune: keep must have shape \[3\]"),
        (lambda: collate([sample(100, clouds=2)]), "collate: each sample must be one cloud.*got 1"),
        (lambda: collate([{"a": 1}, {"a": 1, "b": 2}]), "collate: samples must have the same keys"),
        (lambda: collate([]), "collate: samples must hold at least one"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_collate_takes_flipped_arrays_and_lists_arrays_of_text():
    labels, names = collate([(np.arange(2)[::-1], np.array(["scan"]))] * 2)
    assert labels.tolist() == [1, 0, 1, 0] and [name.tolist() for name in names] == [["scan"]] * 2


def test_collate_refuses_samples_of_different_forms():
    with pytest.raises(TypeError, match="collate: every sample must be a mapping"):
        collate([{"a": 1}, 3])
    with pytest.raises(ValueError, match="collate: samples must have the same length"):
        collate([(1, 2), (1,)])
