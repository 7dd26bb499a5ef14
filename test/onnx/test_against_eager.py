"""Graphs against eager mode, on input that a runtime treats in its own way. Many calls share each graph."""

import math

import pytest
import torch

import points_kernels as pk
from points_kernels import sparse
from support.clouds import voxel_coords
from support.onnx_graphs import SPOILERS, assert_calls_agree, exported, exported_calls, spoilt


def orderings(x):
    edges = x[:, 0].sort().values
    return {
        "max": (*x.max(0), *x.max(1, keepdim=True), x.max(), x.amax((0, 1)), x.argmax(), x.argmax(0)),
        "min": (*x.min(-1), x.min(), x.amin(0, keepdim=True), x.argmin(keepdim=True)),
        "sort": (*x.sort(dim=0, stable=True), *x.sort(descending=True, stable=True), edges),
        "topk": (x.topk(2, 0).values, x.topk(2, largest=False).values),
        "masks": (*(x > 0).sort(dim=0, descending=True, stable=True), *(x > 0).max(0)),
        "searchsorted": (torch.searchsorted(edges, x), torch.searchsorted(edges, x, right=True)),
    }


@pytest.fixture(scope="module")
def ordered():
    return exported_calls(orderings, (torch.randn(9, 5),), ["n"])


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_torchs_orderings(ordered, spoiler):
    for rows in (2, 37, 300):
        assert_calls_agree(ordered, orderings, spoilt(torch.randn(rows, 5), spoiler), tolerance=0)


def test_points_on_the_faces_of_cells_are_floored_as_in_eager_mode():
    def cells(x):
        sizes = x.new_tensor([0.1, -0.3, 0])
        return {"div": (torch.div(x, sizes, rounding_mode="floor"),), "//": (x // 0.1, x // sizes)}

    run = exported_calls(cells, (torch.randn(9, 3),), ["n"])
    assert_calls_agree(run, cells, (torch.arange(-300, 300) / 10)[:, None].repeat(1, 3), tolerance=0)


def test_counts_from_a_ratio():
    def counts(xyz):
        rows = xyz.shape[0]
        sizes = math.ceil(0.07 * rows), math.floor(rows * 0.29), torch.sym_int(rows / 10 * 7 - 0.1)
        return {"fps": (pk.furthest_point_sample(xyz, ratio=0.07),), "Python": tuple(map(torch.ones, sizes))}

    run = exported_calls(counts, (torch.rand(64, 3),), ["n"])
    assert len(run(torch.rand(100, 3))["fps"][0]) == 7
    for rows in (1, 7, 100, 200, 300, 3000):
        assert_calls_agree(run, counts, torch.rand(rows, 3))


def test_long_sums_do_not_drift():
    def sums(x):
        cloud = torch.zeros_like(x[:, 0]).long()
        return pk.scatter(x, cloud, 1)[0], x.mean(0), pk.scatter(x, cloud, 1, "sum")[0], x.sum(0)

    x = torch.rand(2_000_000, 2) + 100
    mean, total = x.double().mean(0), x.double().sum(0)
    results = exported(sums, (x[:9].clone(),), ["n"])(x)
    torch.testing.assert_close(
        torch.stack(results).double(), torch.stack([mean, mean, total, total]), rtol=1e-7, atol=0
    )


@pytest.fixture(scope="module")
def layers():
    abstraction = pk.nn.SetAbstraction(2, 8, [0.5], [4], [[4, 4]]).eval()
    voxelization = pk.nn.Voxelization(0.25, [0, 0, 0, 1, 1, 1], 3).eval()
    untracked = sparse.BatchNorm(2, track_running_stats=False)
    on_voxels = {
        "convolution": sparse.Sequential(
            sparse.Conv3d(2, 3, (3, 1, 1)), sparse.BatchNorm(3), sparse.ReLU()
        ).eval(),
        "max pool": sparse.MaxPool3d(2),
        "average pool": sparse.AvgPool3d(2),
        "batch norm": untracked.eval(),
        "instance norm": sparse.InstanceNorm(2).eval(),
        "group norm": sparse.GroupNorm(1, 2).eval(),
    }

    def calls(xyz, feats, coords):
        x = sparse.SparseTensor(feats, coords)
        return {
            "set abstraction": abstraction(xyz[None], feats.T[None])[:2],
            "voxelization": voxelization(torch.cat([xyz, feats], 1)),
            "interpolation": (pk.knn_interpolate(feats, xyz, xyz * 0.9),),
            "global pool": tuple(sparse.global_pool(x, reduce) for reduce in ("max", "mean")),
            **{name: (layer(x).feats,) for name, layer in on_voxels.items()},
        }

    modules = [abstraction, voxelization, *on_voxels.values()]
    example = torch.rand(20, 3), torch.randn(20, 2), voxel_coords(20)
    return exported_calls(calls, example, ["n"] * 3, modules), calls


@pytest.mark.full
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_our_layers(layers, spoiler):
    for rows in (12, 300):
        xyz, feats, coords = torch.rand(rows, 3), torch.randn(rows, 2), voxel_coords(rows)
        assert_calls_agree(*layers, xyz, spoilt(feats, spoiler), coords, tolerance=1e-3)
        assert_calls_agree(*layers, spoilt(xyz, spoiler), feats, coords)


def test_sampling_from_a_random_start():
    run = exported(
        lambda xyz: pk.furthest_point_sample(xyz, 4, start="random"), (torch.rand(2, 9, 3),), ["bn"]
    )
    xyz = torch.rand(200, 6, 3)
    [picks] = run(xyz)
    assert set(picks[:, 0].tolist()) == set(range(6))
    assert torch.equal(picks, pk.furthest_point_sample(xyz, 4, start=picks[:, 0]))
