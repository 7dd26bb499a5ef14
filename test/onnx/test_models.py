"""Whole models, exported at one size and run at others. Eager code takes the fused paths."""

import onnx
import pytest
import torch
from torch import nn

import points_kernels as pk
from benchmarks.detector import Backbone
from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.models import PointNet2Segmenter, SparseUNet
from points_kernels.sparse import SparseTensor
from support.clouds import batch_of, voxel_coords, with_non_finite
from support.onnx_graphs import assert_agree, exported, runner


def trained(model):
    """With norms that are not the identity."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            for tensor in (norm.running_var, norm.weight):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (norm.running_mean, norm.bias):
                nn.init.normal_(tensor, std=0.1)
    return model.eval()


@torch.no_grad()
def assert_runs_as_eager(run, model, *inputs):
    assert_agree(run(*inputs), [model(*inputs)])


@pytest.mark.full
def test_sparse_unet_through_a_file(tmp_path):
    model, rows = trained(SparseUNet(3, 5, channels=(8, 16))), torch.export.Dim("rows")
    example = SparseTensor(torch.randn(40, 3), voxel_coords(40))
    names = {"input_names": ["feats", "coords"], "output_names": ["logits"]}
    pk.onnx.export(model, (example,), tmp_path / "unet.onnx", dynamic_shapes=([{0: rows}] * 2,), **names)
    proto = onnx.load(tmp_path / "unet.onnx")
    assert [slot.name for slot in (*proto.graph.input, *proto.graph.output)] == ["feats", "coords", "logits"]
    run = runner(proto)
    for count in (0, 1, 9000):
        inputs = torch.randn(count, 3), voxel_coords(count, 24)
        assert_runs_as_eager(run, lambda *parts: model(SparseTensor(*parts)), *inputs)


def test_fused_layers_on_raw_points():
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = pk.sparse.Sequential(pk.sparse.Conv3d(2, 4), pk.sparse.BatchNorm(4), pk.sparse.ReLU())

        def forward(self, xyz, feats, batch):
            x, inverse = SparseTensor.from_points(xyz, feats, 0.1, batch)
            return pk.gather_operation(self.net(x).feats, inverse)

    def inputs(*sizes):
        return with_non_finite(sum(sizes)), torch.randn(sum(sizes), 2), batch_of(sizes)

    model = trained(Segmenter())
    run = exported(model, inputs(20, 30), ["n"] * 3)
    for sizes in [(3000, 0, 500), (0,)]:
        assert_runs_as_eager(run, model, *inputs(*sizes))


def small_segmenter():
    return trained(PointNet2Segmenter(2, 5, npoints=[40, 8], radii=[0.2, 0.5], channels=[8, 16], nsample=6))


@pytest.mark.full
def test_dense_pointnet():
    model = small_segmenter()
    run = exported(model, (torch.rand(2, 60, 3), torch.randn(2, 2, 60)), ["bn", "b.n"])
    for clouds, count in [(1, 40), (3, 700)]:
        assert_runs_as_eager(run, model, torch.rand(clouds, count, 3), torch.randn(clouds, 2, count))


@pytest.mark.full
def test_packed_pointnet():
    def inputs(*sizes):
        return torch.rand(sum(sizes), 3), torch.randn(sum(sizes), 2), batch_of(sizes)

    model = small_segmenter()
    run = exported(model, inputs(50, 60), ["n"] * 3)
    for sizes in [(700, 0, 2, 90), (1,), (0,)]:
        assert_runs_as_eager(run, model, *inputs(*sizes))


@pytest.mark.full
def test_norms_fold_into_products_when_the_rows_depend_on_the_data():
    layer = trained(pk.nn.SetAbstraction(0, 4, [0.5], [3], [[4, 8]]))
    program = pk.onnx.export(layer, (torch.rand(20, 3), None, batch_of([8, 12])))
    operators = [node.op_type for node in program.model.graph]
    assert operators.count("Gemm") == 2 and "BatchNormalization" not in operators


@pytest.mark.full
def test_spconv_detector_on_raw_points():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.voxelise = pk.nn.Voxelization(0.1, (0, 0, 0, 2, 1.6, 1), 3, max_voxels=900)
            self.backbone = Backbone(4, (11, 16, 20), widths=(4, 8), blocks=1)

        def forward(self, points):
            voxels, cells, counts = self.voxelise(points)
            return self.backbone(voxels.sum(1) / counts[:, None], nn.functional.pad(cells, (1, 0)))

    model = trained(Detector())
    run = exported(model, (torch.rand(50, 4),), ["n"])
    for count in (0, 1, 400, 20_000):
        assert_runs_as_eager(run, model, torch.rand(count, 4) * 2.2 - 0.1)


@pytest.mark.full
def test_spconv_inverse_layers_edited_indices_and_the_grids_bounds():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = spconv.SparseConv2d(2, 3, 2, 2, indice_key="down", record_voxel_count=True)
            self.up = spconv.SparseInverseConv2d(3, 2, 2, indice_key="down")

        def forward(self, features, indices):
            out = self.up(self.down(spconv.SparseConvTensor(features, indices, (8, 8), 2)))
            out.indices[:, 1] += 1
            return out.dense()

    def inputs(count):
        return torch.randn(count, 2), (torch.rand(2, 7, 8) < 2).nonzero()[torch.randperm(112)[:count]].int()

    model = Net()
    run = exported(model, inputs(10), ["n", "n"])
    assert_runs_as_eager(run, model, *inputs(60))
    with pytest.raises(Exception, match="every voxel must lie within shape"):
        run(torch.ones(1, 2), torch.tensor([[0, 0, 8]], dtype=torch.int32))
