"""torch.compile and torch.export of whole models. `test_agreement.py` compiles each op."""

import copy
import io
from functools import partial

import pytest
import torch
from torch.export import Dim

from points_kernels import sparse
from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.models import PointNet2Segmenter, SparseUNet
from points_kernels.sparse import SparseTensor
from support.agreement import Calling
from support.clouds import voxel_coords


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


MODELS = {
    "pointnet2": (
        partial(PointNet2Segmenter, 3, 4, npoints=[20], radii=[0.3], channels=[8], nsample=5),
        lambda count: (torch.rand(2, count, 3).double(), torch.randn(2, 3, count).double()),
    ),
    "sparse_unet": (
        partial(SparseUNet, 3, 4, channels=(6, 8)),
        lambda count: (SparseTensor(torch.randn(count, 3).double(), voxel_coords(count)),),
    ),
}


def step(run, model, inputs):
    logits = run(*inputs)
    return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters())), model.state_dict()


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("name", MODELS)
def test_models_compile_whole_and_once(name, backend):
    make, inputs_of = MODELS[name]
    model = make().double()
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend=backend)
    for count in (70, 91, 333):
        inputs = inputs_of(count)
        with torch.compiler.set_stance("default" if count == 70 else "fail_on_recompile"):
            actual = step(compiled, twin, inputs)
        torch.testing.assert_close(actual, step(model, model, inputs))


def test_compiled_inference_does_not_spoil_training():
    net = torch.nn.Sequential(
        sparse.Conv3d(3, 2), sparse.Conv3d(2, 2, 2, 2), sparse.Conv3d(2, 2, expand=True)
    )
    x = copy.deepcopy(SparseTensor(torch.randn(50, 3), voxel_coords(50)))  # a copy is not yet sorted
    with torch.inference_mode():
        evaluated = torch.compile(net, fullgraph=True, backend="aot_eager")(x).feats
    trained = net(x).feats
    trained.sum().backward()
    torch.testing.assert_close(trained, evaluated)


class FromParts(SparseUNet):
    def forward(self, feats, coords):
        return super().forward(SparseTensor(feats, coords))


POINTS = Dim("points", min=20)
EXPORTS = {
    "pointnet2": (*MODELS["pointnet2"], ({1: POINTS}, {2: POINTS})),
    "sparse_unet": (*MODELS["sparse_unet"], ([{0: POINTS}, {0: POINTS}],)),
    "sparse_unet, fixed size": (*MODELS["sparse_unet"], None),
    "sparse_unet from parts": (
        partial(FromParts, 3, 4, channels=(6, 8)),
        lambda count: (torch.randn(count, 3).double(), voxel_coords(count)),
        ({0: POINTS}, {0: POINTS}),
    ),
}


@pytest.mark.parametrize(
    ("name", "strict"),
    [
        ("pointnet2", False),
        pytest.param("pointnet2", True, marks=pytest.mark.full),
        ("sparse_unet", False),
        pytest.param("sparse_unet, fixed size", True, marks=pytest.mark.full),
        ("sparse_unet from parts", True),
    ],
)
def test_models_export(name, strict):
    make, inputs_of, shapes = EXPORTS[name]
    model, file = make().double().eval(), io.BytesIO()
    torch.export.save(torch.export.export(model, inputs_of(70), dynamic_shapes=shapes, strict=strict), file)
    exported, inputs = torch.export.load(file).module(), inputs_of(123 if shapes else 70)
    torch.testing.assert_close(step(exported, exported, inputs)[:2], step(model, model, inputs)[:2])


class SpconvBlock(torch.nn.Module):
    """As in detectors, it has one norm in a container, and calls another itself."""

    def __init__(self):
        super().__init__()
        self.down = spconv.SparseSequential(spconv.SparseConv3d(2, 3, 2, 2), torch.nn.BatchNorm1d(3))
        self.conv, self.norm = spconv.SubMConv3d(3, 3, 3), torch.nn.BatchNorm1d(3)

    def forward(self, feats, coords):
        x = spconv.SparseConvTensor(feats, coords + coords.new_tensor([0, 3, 2, 4]), [8, 8, 8], 2)
        return self.norm(self.conv(self.down(x)).features)


@pytest.mark.parametrize("training", [False, True])
def test_torchs_norms_export_after_a_strided_spconv_layer(training):
    model, (example, inputs) = (
        SpconvBlock().train(training),
        ((torch.randn(count, 2), voxel_coords(count)) for count in (30, 70)),
    )
    exported = torch.export.export(model, example, dynamic_shapes=({0: POINTS}, {0: POINTS})).module()
    torch.testing.assert_close(exported(*inputs), model(*inputs))


def test_export_leaves_no_fakes_in_a_tensor_that_the_model_holds():
    x = SparseTensor(torch.randn(30, 2), voxel_coords(30))
    net = torch.nn.Sequential(
        sparse.Conv3d(2, 2), sparse.Conv3d(2, 2, 2, 2), sparse.ConvTranspose3d(2, 2, 2, 2)
    )
    model, expected = Calling(lambda feats: net(x.with_feats(feats)).feats), net(copy.deepcopy(x)).feats
    exported = torch.export.export(model, (x.feats,)).module()
    torch.testing.assert_close([exported(x.feats), model(x.feats)], [expected] * 2)


def test_an_exported_program_builds_each_map_once():
    net = torch.nn.Sequential(sparse.Conv3d(2, 2), sparse.Conv3d(2, 2))
    program = torch.export.export(net, (SparseTensor(torch.randn(30, 2), voxel_coords(30)),))
    assert sum("window_map" in str(node.target) for node in program.graph.nodes) == 1
