"""Files that format version 1 wrote. Every later release must read them, so they are never regenerated."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from points_kernels import models, sparse
from stored import samples
from support.clouds import assert_equal


def load(name, weights_only=True):
    return torch.load(Path(__file__).with_name(f"{name}.v1.pt"), weights_only=weights_only)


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


def test_a_pickled_tensor_keeps_its_contents():
    x, expected = load("sparse_tensor"), load("expected")
    assert x.stride == (4, 4, 2)
    assert_equal(x.feats, expected["feats"])
    assert_equal(x.coords, expected["coords"])


def test_a_state_dict_gives_the_stored_outputs(device):
    nets, x, expected = networks().eval().to(device), load("sparse_tensor").to(device), load("expected")
    nets.load_state_dict(load("state_dict"))
    xyz = expected["xyz"].to(device)
    upsampled = nets.layers(x)  # through both ancestors
    assert_equal(upsampled.coords, expected["finest_coords"])
    outputs = {"layers": upsampled.feats, "unet": nets.unet(x), "pointnet": nets.pointnet(xyz, xyz.mT[:, 2:])}
    torch.testing.assert_close(outputs, expected["outputs"], check_device=False)


@pytest.mark.parametrize("name", sorted(load("results")["outputs"].keys() - {"program"}))
def test_a_whole_model_gives_the_stored_output_and_trains(device, name):
    model, results = load("models", weights_only=False)[name].to(device), load("results")
    inputs = {key: tensor.to(device) for key, tensor in results["inputs"].items()}
    torch.testing.assert_close(samples.run(name, model, **inputs).cpu(), results["outputs"][name])
    if parameters := list(model.parameters()):
        grads = torch.autograd.grad(samples.run(name, model.train(), **inputs).square().sum(), parameters)
        assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("name", ["spconv", "torchsparse", "torchsparse_legacy"])
def test_a_compatibility_layers_tensor_upsamples_through_its_stored_caches(name):
    coarse, up, expected = load("compat_tensors", weights_only=False)[name]
    torch.testing.assert_close(samples.feats_of(up(coarse)), expected)


@pytest.mark.parametrize("name", ["models", "compat_tensors"])
def test_a_pickle_imports_all_that_it_needs(name):
    path = Path(__file__).with_name(f"{name}.v1.pt")
    script = f"import torch; assert torch.load({str(path)!r}, weights_only=False)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(sparse.__file__).parents[2])


def test_an_exported_program_gives_the_stored_outputs():
    program, results = torch.export.load(Path(__file__).with_name("program.v1.pt2")), load("results")
    outputs = program.module()(results["inputs"]["feats"], results["inputs"]["xyz"])
    torch.testing.assert_close(outputs, results["outputs"]["program"])
