"""The entry point, and what it refuses."""

import sys

import pytest
import torch

import points_kernels as pk
from points_kernels.sparse import SparseTensor, conv3d
from support.onnx_graphs import Function, runner


def test_an_exported_program_keeps_its_checks_at_a_later_opset():
    model = Function(lambda feats, coords: pk.sparse.to_dense(SparseTensor(feats, coords), 2, batch_size=1))
    feats, coords = torch.tensor([[3.0], [4]]), torch.tensor([[0, 1, 1, 1], [0, 0, 0, 1]])
    program = torch.export.export(model, (feats, coords))
    run = runner(pk.onnx.export(program, opset_version=21, optimize=False).model_proto)
    assert run(feats, coords)[0].flatten().tolist() == [0, 4, 0, 0, 0, 0, 0, 3]
    with pytest.raises(Exception, match="every voxel must lie within shape"):
        run(feats, torch.tensor([[0, 1, 1, 1], [0, 0, 0, 2]]))


def convolve(xyz, size):
    return conv3d(SparseTensor(xyz, xyz.new_zeros(9, 4).int()), xyz.new_ones(size, size, size, 3, 1)).feats


@pytest.mark.parametrize(
    ("function", "options", "name"),
    [
        (lambda xyz: pk.estimate_normals(xyz, 4), {}, "estimate_normals"),
        (lambda xyz: pk.gather_operation(xyz.bfloat16(), torch.arange(2)), {}, "gather in bfloat16"),
        (lambda xyz: convolve(xyz, 11), {}, "1331 taps"),
        (torch.sin, {"opset_version": 17}, "opset_version=17"),
        (torch.sin, {"dynamo": False}, "dynamo=False"),
    ],
)
def test_refusals_name_their_cause(function, options, name, tmp_path):
    with pytest.raises(NotImplementedError, match=f"{name}.* cannot be exported to ONNX"):
        pk.onnx.export(Function(function).eval(), (torch.rand(9, 3),), tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("points_kernels.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(vars(pk), "onnx", raising=False)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="needs the `onnx` extra"):
        pk.onnx.export(torch.nn.Identity())
