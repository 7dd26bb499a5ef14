"""The point-voxel functions, and a network built from them."""

import itertools

import pytest
import torch
from torch import nn

from compat.dialects import both_dialects, sites_of, written
from points_kernels.compat import torchsparse, torchsparse_legacy
from points_kernels.compat.torchsparse.nn import functional
from support.clouds import assert_equal, voxel_coords


def fnv(ts, row):
    value = 14695981039346656037
    for column in row:
        value = (value ^ column % 2**32) * 1099511628211 % 2**64
    return (value + 2**63) % 2**64 - 2**63 if ts is torchsparse else (value >> 60) ^ value % 2**60


@both_dialects
def test_hash(ts, device):
    sites, offsets = voxel_coords(30), ts.nn.utils.get_kernel_offsets((3, 2, 1))
    coords = written(ts, sites).to(device)
    assert ts.nn.functional.sphash(coords).tolist() == [fnv(ts, row) for row in coords.tolist()]
    moved = [written(ts, sites + nn.functional.pad(offset, (1, 0))).tolist() for offset in offsets]
    expected = [[fnv(ts, row) for row in rows] for rows in moved]
    assert ts.nn.functional.sphash(coords, offsets.to(device)).tolist() == expected


def test_query_and_count():
    queries = torch.tensor([[5, 9], [-(2**63), 6]])
    assert functional.sphashquery(queries, torch.tensor([7, 5, -(2**63), 5])).tolist() == [[1, -1], [2, -1]]
    assert functional.sphashquery(queries, queries[0, :0]).tolist() == [[-1, -1], [-1, -1]]
    assert_equal(functional.spcount(torch.tensor([2, -1, 0, 2, -7]), 4), torch.tensor([1, 0, 2, 0]).int())


def test_voxelize_divides_by_the_given_counts_and_keeps_its_dtype():
    feats, idx = torch.tensor([[100.2], [7], [100.2], [3]]), torch.tensor([0, -2, 0, 1])
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(
            functional.spvoxelize(feats, idx, torch.tensor([2, 3, 0])), torch.tensor([[100.2], [1], [0]])
        )
    large = torch.full((4, 1), 60_000.0).half()
    assert_equal(functional.spvoxelize(large, idx * 0.0, torch.tensor([4])), large[:1])


@both_dialects
def test_trilinear_weights(ts):
    points, idx = torch.randn(9, 4).double() * 5, torch.randint(-1, 3, (9, 8))
    corners = (points[:, None, :3] / 4).floor() + torch.tensor(list(itertools.product((0, 1), repeat=3)))
    expected = (1 - (points[:, None, :3] / 4 - corners).abs()).prod(2) * (idx >= 0)
    expected /= expected.sum(1, keepdim=True) + 1e-8
    as_dialect = torch.t if ts is torchsparse_legacy else torch.clone
    weights = as_dialect(ts.nn.functional.calc_ti_weights(points, as_dialect(idx), scale=4))
    torch.testing.assert_close(weights, expected)

    feats = torch.randn(3, 2).double().requires_grad_()
    out = functional.spdevoxelize(feats, idx.int(), weights.requires_grad_())
    torch.testing.assert_close(out, (feats[idx] * expected[..., None]).sum(1))
    assert_equal(functional.spdevoxelize(feats, idx.float(), weights), out)
    out.sum().backward()
    assert weights.grad is None


def lookup(queries, sites, size=1, stride=1):
    table = torchsparse.backend.GPUHashTable(torch.zeros(0), torch.zeros(0))
    table.insert_coords(sites.roll(-1, 1))
    return table.lookup_coords(
        queries.roll(-1, 1), torch.tensor([size] * 3), torch.tensor([stride] * 3), size**3
    )


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (2, 1), (3, 2)])
def test_hash_table(size, stride):
    sites, queries = voxel_coords(200, 5), voxel_coords(20, 5)
    rows = {tuple(site): row + 1 for row, site in enumerate(sites.tolist())}
    offsets = torchsparse.nn.utils.get_kernel_offsets(size)
    expected = [[rows.get((int(q[0]), *(q[1:] * stride + o).tolist()), 0) for o in offsets] for q in queries]
    assert_equal(lookup(queries, sites, size, stride), torch.tensor(expected, dtype=torch.int32))


class PointVoxelNet(nn.Module):
    """SPVCNN's plan: a voxel U-Net that trades features with a point branch at each resolution."""

    def __init__(self, ts, width=8):
        super().__init__()
        self.ts, blocks = ts, ts.backbones.modules
        self.stem = blocks.SparseConvBlock(3, width, 3)
        self.down = nn.Sequential(
            blocks.SparseConvBlock(width, width, 2, 2), blocks.SparseResBlock(width, width, 3)
        )
        self.up = blocks.SparseConvTransposeBlock(width, width, 2, 2)
        self.fuse = blocks.SparseResBlock(2 * width, width, 3)
        self.branches = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(2))
        self.head = nn.Linear(width, 2)

    def corners(self, points, x, size):
        """`[N, size³]` rows of `x`, found as each dialect's users find them."""
        cells = (points / torch.tensor([1, *x.s])).floor().int()
        if self.ts is torchsparse:
            return lookup(cells, x.C, size) - 1
        spf, offsets = self.ts.nn.functional, self.ts.nn.utils.get_kernel_offsets(size, x.s)
        return spf.sphashquery(spf.sphash(written(self.ts, cells, x.s), offsets), spf.sphash(x.C)).T

    def to_voxels(self, points, feats, x):
        spf, rows = self.ts.nn.functional, self.corners(points, x, 1)[:, 0]
        out = self.ts.SparseTensor(spf.spvoxelize(feats, rows, spf.spcount(rows, len(x.C))), x.C, x.s)
        if self.ts is torchsparse:
            out._caches = x._caches
        else:
            out.cmaps, out.kmaps = x.cmaps, x.kmaps
        return out

    def to_points(self, points, x):
        spf, rows = self.ts.nn.functional, self.corners(points, x, 2)
        if self.ts is torchsparse:
            return spf.spdevoxelize(x.F, rows, spf.calc_ti_weights(points[:, 1:], rows, x.s[0]))
        return spf.spdevoxelize(x.F, rows, spf.calc_ti_weights(points[:, 1:], rows.T, x.s[0]).T)

    def forward(self, points, feats):
        empty = self.ts.SparseTensor(None, written(self.ts, points.floor().int().unique(dim=0)))
        fine = self.stem(self.to_voxels(points, feats, empty))
        feats = self.to_points(points, fine)
        coarse = self.down(self.to_voxels(points, feats, fine))
        feats = self.to_points(points, coarse) + self.branches[0](feats)
        out = self.fuse(self.ts.cat([self.up(self.to_voxels(points, feats, coarse)), fine]))
        assert_equal(sites_of(out), sites_of(fine))
        return self.head(self.to_points(points, out) + self.branches[1](feats))


def test_a_point_voxel_network_trains_alike_in_both_dialects():
    xyz = torch.randn(600, 3).double() * 3
    points, labels = (
        torch.cat([torch.arange(600)[:, None] // 300, xyz], dim=1),
        (xyz.norm(dim=1) < 4.5).long(),
    )
    histories = []
    for ts in (torchsparse, torchsparse_legacy):
        torch.manual_seed(1)
        net, losses = PointVoxelNet(ts).double(), []
        optimiser = torch.optim.Adam(net.parameters(), 0.02)
        for _ in range(30):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(net(points, xyz), labels)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        assert all(parameter.grad.any() for parameter in net.parameters())
        assert losses[-1] < losses[0] / 4
        histories.append(losses)
    torch.testing.assert_close(*histories)


@both_dialects
def test_corner_weights_refuse_a_scale_of_zero(ts):
    with pytest.raises(ValueError, match="scale must be above 0"):
        ts.nn.functional.calc_ti_weights(torch.rand(8, 3), torch.zeros(8, 8).long(), 0)
