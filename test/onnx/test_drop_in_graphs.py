"""Export through the drop-in layers, against eager mode. Many calls share each graph."""

import pytest
import torch

import points_kernels as pk
from points_kernels.compat import MinkowskiEngine, pointops, pyg_lib, pytorch3d, torch_cluster, torch_scatter
from points_kernels.compat._common import pointnet2_batch as pointnet2_batch_cuda
from points_kernels.compat.pointnet2_ops import pointnet2_utils
from support.calls import TABLE
from support.clouds import batch_of, voxel_coords
from support.onnx_graphs import SPOILERS, Function, assert_calls_agree, exported_calls, spoilt


def reductions(x, index, indptr):
    large = (index[:, None] - 2) * (2**40 + 1) + torch.arange(x.shape[0])[:, None]
    return {
        "sum": (torch_scatter.scatter_add(x, index, 0, dim_size=6), torch_scatter.scatter_add(x.T, index)),
        "mean": (torch_scatter.scatter_mean(x, index, 0),),
        "extremes": (
            *torch_scatter.scatter_max(x, index, 0),
            *torch_scatter.scatter_min(x, index, 0, None, 6),
        ),
        "integers": (
            torch_scatter.scatter_mean(large, index, 0),
            *torch_scatter.scatter_max(large, index, 0),
        ),
        "softmax": (torch_scatter.scatter_softmax(x, index, 0),),
        "std": (torch_scatter.scatter_std(x, index, 0, dim_size=6),),
        "pointers": (*torch_scatter.segment_max_csr(x, indptr), torch_scatter.segment_csr(large, indptr)),
    }


def groups(rows):
    return torch.randint(5, (rows,)), torch.tensor([0, rows // 3, rows // 3, rows])


@pytest.fixture(scope="module")
def reduced():
    return exported_calls(reductions, (torch.randn(9, 3), *groups(9)), ["n", "n", ""])


@pytest.mark.full
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_torch_scatter(reduced, spoiler):
    for rows in (0, 1, 200):
        assert_calls_agree(
            reduced, reductions, spoilt(torch.randn(rows, 3), spoiler), *groups(rows), tolerance=1e-3
        )


@pytest.mark.full
@pytest.mark.parametrize("stray", [-1, 6])
def test_torch_scatter_keeps_its_checks(reduced, stray):
    with pytest.raises(Exception, match=r"index must be at least 0|index is out of range"):
        reduced(torch.ones(1, 3), torch.tensor([stray]), groups(1)[1])


def searches(xyz, batch, ptr):
    ends = ptr[1:].int()
    neighbours, distances = pointops.knn_query(3, xyz, ends)
    return {
        "fps": (torch_cluster.fps(xyz, None, 0.3, False), torch_cluster.fps(xyz, batch, 0.3, False)),
        "knn": (torch.ops.pyg.knn(xyz, xyz, ptr, ptr, 4), torch_cluster.knn_graph(xyz, 3, batch)),
        "radius": (torch_cluster.radius_graph(xyz, 0.3, batch, max_num_neighbors=200),),
        "nearest": (pyg_lib.ops.nearest(xyz.nan_to_num(0, 0, 0) * 0.9, xyz.nan_to_num(0, 0, 0), ptr, ptr),),
        "grid": (torch_cluster.grid_cluster(xyz.nan_to_num(0, 0, 0), torch.full((3,), 0.25)),),
        "pointops sampling": (pointops.farthest_point_sampling(xyz, ends, ends // 2 + 3),),
        "pointops groups": (neighbours, distances, pointops.grouping(neighbours, xyz, xyz, with_xyz=True)),
        "pointnet2_ops sampling": (pointnet2_utils.furthest_point_sample(xyz[None], 8),),
    }


def clouds(*sizes):
    return batch_of(sizes), torch.tensor([0, *sizes]).cumsum(0)


@pytest.fixture(scope="module")
def searched():
    return exported_calls(searches, (torch.rand(30, 3), *clouds(10, 20)), ["n", "n", "b"])


@pytest.mark.full
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_sampling_and_searches(searched, spoiler):
    for sizes in [(1,), (3,), (150, 0, 2, 90)]:
        assert_calls_agree(searched, searches, spoilt(torch.rand(sum(sizes), 3), spoiler), *clouds(*sizes))


def compiled_modules(xyz, lengths):
    """What PyTorch3D's and OpenPCDet's own Python calls."""
    (clouds, points, _), centres = xyz.shape, xyz * 0.9
    balls = xyz.new_zeros(clouds, points, 2, dtype=torch.int32)
    groups = xyz.new_zeros(clouds, 3, points, 2)
    pointnet2_batch_cuda.ball_query_wrapper(clouds, points, points, 0.3, 2, centres, xyz, balls)
    pointnet2_batch_cuda.group_points_wrapper(clouds, 3, points, points, 2, xyz.mT, balls, groups)
    return {
        "OpenPCDet": (balls, groups),
        "knn": pytorch3d.knn_points_idx(centres, xyz, lengths, lengths, 2, 3, -1),
        "ball": pytorch3d.ball_query(centres, xyz, lengths, lengths, 3, 0.3),
    }


@pytest.mark.full
def test_pytorch3d_and_openpcdet():
    run = exported_calls(compiled_modules, (torch.rand(2, 9, 3), torch.tensor([9, 4])), ["bn", "b"])
    for spoiler in SPOILERS:
        xyz = spoilt(torch.rand(120, 3), spoiler).view(3, 40, 3)
        assert_calls_agree(run, compiled_modules, xyz, torch.tensor([40, 2, 0]))


@pytest.mark.full
def test_pyg_libs_ops_keep_their_checks():
    def edges(xyz, ptr):
        return {"knn": (torch.ops.pyg.knn(xyz, xyz, ptr, ptr, 2),)}

    run = exported_calls(edges, (torch.rand(9, 3), torch.tensor([0, 4, 9])), ["n", ""])
    with pytest.raises(Exception, match="must ascend from 0 to the number of rows"):
        run(torch.rand(9, 3), torch.tensor([0, 4, 8]))


@pytest.mark.full
@pytest.mark.parametrize("name", ["legacy torchsparse convolutions", "torchsparse bird's-eye view"])
def test_torchsparses_layers_that_read_values_are_refused_by_name(name):
    function, inputs = TABLE[name].prepare()
    with pytest.raises(NotImplementedError, match=r"torchsparse.* cannot be exported"):
        pk.onnx.export(Function(function).eval(), tuple(inputs))


@pytest.mark.parametrize("axes", [{}, pytest.param({0: torch.export.Dim.DYNAMIC}, marks=pytest.mark.full)])
def test_a_call_that_counts_rows_in_python_is_refused_by_name(axes):
    model = Function(lambda feats, coords: MinkowskiEngine.SparseTensor(feats, coords).F)
    with pytest.raises(NotImplementedError, match=r"MinkowskiEngine's SparseTensor.* cannot be exported"):
        pk.onnx.export(model.eval(), (torch.rand(9, 3), voxel_coords(9)), dynamic_shapes=((axes, axes),))
