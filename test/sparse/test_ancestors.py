"""Where a transposed convolution returns to, after tensors have been combined."""

import operator

import pytest
import torch

from points_kernels import sparse
from points_kernels.sparse import SparseTensor
from support.clouds import assert_equal, voxel_coords

WEIGHT = torch.ones(2, 2, 2, 1, 1)
JOINS = {
    "union": sparse.union,
    "+": operator.add,
    "*": operator.mul,
    "cat": lambda a, b: sparse.cat([a, b]).with_feats(a.feats),
}


def down(coords):
    return sparse.conv3d(SparseTensor(torch.ones(len(coords), 1), coords), WEIGHT, stride=2)


def restored(x):
    return sparse.conv_transpose3d(x, WEIGHT, stride=2).coords


def test_a_union_returns_to_the_sites_of_both():
    a, b = voxel_coords(95), voxel_coords(595)
    for x in sparse.union(down(a), down(b)), sparse.union(down(b), down(a)):
        assert_equal(restored(x), torch.cat([a, b]).unique(dim=0))


@pytest.mark.parametrize("join", JOINS)
def test_either_operand_may_bring_the_ancestors(join):
    fine = voxel_coords(60)
    coarse = down(fine)
    skip = SparseTensor(coarse.feats, coarse.coords, stride=2)
    assert_equal(restored(JOINS[join](skip, coarse)), fine)
    assert_equal(restored(JOINS[join](coarse, skip)), fine)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("join", ["union", "+"])
def test_equal_ancestors_keep_their_order_and_others_merge(join, compiled):
    def call(a, b):
        return restored(JOINS[join](down(a), down(b)))

    torch.compiler.reset()
    call = torch.compile(call, fullgraph=True, backend="eager", dynamic=True, disable=not compiled)
    even = voxel_coords(30) * 2
    odd = even + torch.tensor([0, 1, 0, 0], dtype=torch.int32)
    assert_equal(call(even, even.clone()), even)
    assert_equal(call(even, odd), torch.cat([even, odd]).unique(dim=0))
