"""Files that releases wrote. Every later release must read them, so they are never regenerated."""

import functools
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

from points_kernels import models, sparse
from stored import samples
from support.clouds import assert_equal

HERE = Path(__file__).parent
VERSIONS = (1, 2)
LATER = VERSIONS[1:]  # format 1 has files of other kinds in some places, and tests of its own at the end


def load(name, version, weights_only=True):
    return torch.load(HERE / f"{name}.v{version}.pt", weights_only=weights_only)


@functools.cache
def results(version):
    return load("results", version)


def signatures(version):
    return json.loads((HERE / f"signatures.v{version}.json").read_text())


def each(section, versions=VERSIONS):
    pairs = [
        (version, name) for version in versions for name in results(version)[section] if name != "program"
    ]
    return pytest.mark.parametrize(("version", "name"), pairs)


def run(version, name, model, device="cpu"):
    inputs = {key: tensor.to(device, copy=True) for key, tensor in results(version)["inputs"].items()}
    return samples.MODELS[name].run(model, **inputs)


@each("outputs")
def test_a_whole_model_gives_the_stored_output_and_trains(device, version, name):
    model = load("models", version, weights_only=False)[name].to(device)
    torch.testing.assert_close(run(version, name, model, device).cpu(), results(version)["outputs"][name])
    if parameters := list(model.parameters()):
        grads = torch.autograd.grad(run(version, name, model.train(), device).square().sum(), parameters)
        assert all(grad.isfinite().all() for grad in grads)


@each("outputs", LATER)
def test_a_state_dict_gives_the_stored_output(version, name):
    model = samples.MODELS[name].make().eval()
    model.load_state_dict(load("state_dicts", version)[name])
    with torch.no_grad():
        torch.testing.assert_close(run(version, name, model), results(version)["outputs"][name])


@pytest.mark.parametrize("version", VERSIONS)
def test_pickled_tensors_go_through_a_layer_that_needs_their_caches(version):
    stored = load("compat_tensors", version, weights_only=False)
    actual = {name: samples.feats_of(layer(x)) for name, (x, layer, _) in stored.items()}
    torch.testing.assert_close(actual, {name: expected for name, (*_, expected) in stored.items()})


@pytest.mark.parametrize("version", LATER)
def test_a_sparse_tensor_loads_as_weights_only(version):
    _, up, expected = load("compat_tensors", version, weights_only=False)["native"]
    fine = up(load("sparse_tensor", version))
    assert_equal(fine.coords, results(version)["inputs"]["coords"])
    torch.testing.assert_close(fine.feats, expected)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["models", "compat_tensors"])
def test_a_pickle_imports_all_that_it_needs(version, name):
    script = f"import torch; assert torch.load({str(HERE / f'{name}.v{version}.pt')!r}, weights_only=False)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(sparse.__file__).parents[2])


@pytest.mark.parametrize("version", VERSIONS)
def test_every_class_that_a_model_can_hold_keeps_its_path(version):
    assert [path for path in signatures(version)["classes"] if not isinstance(resolve_name(path), type)] == []


@each("programs", LATER)
def test_an_exported_program_gives_the_stored_outputs(version, name):
    with zipfile.ZipFile(HERE / f"programs.v{version}.zip") as archive:
        program = torch.export.load(io.BytesIO(archive.read(f"{name}.pt2")))
    inputs, expected = results(version)["programs"][name]
    torch.testing.assert_close(program.module()(*inputs), expected)


@pytest.mark.parametrize("version", LATER)
def test_every_op_that_a_program_can_name_keeps_its_arguments(version):
    for text in signatures(version)["ops"]:
        old = torch._C.parse_schema(text)
        new = getattr(torch.ops.points_kernels, old.name.removeprefix("points_kernels::")).default._schema
        assert new.is_backward_compatible_with(old), f"{old} became {new}"


def test_a_program_of_format_1_gives_the_stored_outputs():
    inputs = results(1)["inputs"]
    outputs = torch.export.load(HERE / "program.v1.pt2").module()(inputs["feats"], inputs["xyz"])
    torch.testing.assert_close(outputs, results(1)["outputs"]["program"])


def networks():
    return nn.ModuleDict(
        {
            "layers": nn.Sequential(
                sparse.Conv3d(2, 4, (3, 2, 1), groups=2),
                sparse.BatchNorm(4),
                sparse.Conv3d(4, 4, 1),
                sparse.GroupNorm(2, 4),
                sparse.ConvTranspose3d(4, 3, (2, 2, 1), (2, 2, 1)),
                sparse.Linear(3, 3),
                sparse.ConvTranspose3d(3, 2, 2, 2),
            ),
            "unet": models.SparseUNet(2, 3, channels=(2, 3)),
            "pointnet": models.PointNet2Segmenter(1, 3, npoints=[8], radii=[0.5], channels=[4], nsample=4),
        }
    )


def test_a_tensor_of_format_1_keeps_its_contents():
    x, expected = load("sparse_tensor", 1), load("expected", 1)
    assert x.stride == (4, 4, 2)
    assert_equal(x.feats, expected["feats"])
    assert_equal(x.coords, expected["coords"])


def test_a_state_dict_of_format_1_gives_the_stored_outputs(device):
    nets, x, expected = networks().eval().to(device), load("sparse_tensor", 1).to(device), load("expected", 1)
    nets.load_state_dict(load("state_dict", 1))
    xyz = expected["xyz"].to(device)
    upsampled = nets.layers(x)  # through both ancestors
    assert_equal(upsampled.coords, expected["finest_coords"])
    outputs = {"layers": upsampled.feats, "unet": nets.unet(x), "pointnet": nets.pointnet(xyz, xyz.mT[:, 2:])}
    torch.testing.assert_close(outputs, expected["outputs"], check_device=False)
