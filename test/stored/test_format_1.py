"""Files that format version 1 wrote. Every later release must read them, so they are never regenerated."""

from pathlib import Path

import torch
from torch import nn

from points_kernels import models, sparse
from support.clouds import assert_equal


def load(name):
    return torch.load(Path(__file__).with_name(f"{name}.v1.pt"), weights_only=True)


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
