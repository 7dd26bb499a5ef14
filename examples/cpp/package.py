"""Compiles a sparse U-Net, from raw points to logits, into a package that segment.cpp runs."""

import argparse

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package

import points_kernels as pk


class Segmenter(nn.Module):
    """Maps `[N, 4]` rows of x, y, z and intensity to `[N, classes]` logits."""

    def __init__(self, classes: int = 20, voxel_size: float = 0.1) -> None:
        super().__init__()
        self.voxel_size = voxel_size
        self.unet = pk.models.SparseUNet(2, classes, channels=(16, 32, 64))

    def forward(self, points: Tensor) -> Tensor:
        x, inverse = pk.sparse.SparseTensor.from_points(points[:, :3], points[:, 2:], self.voxel_size)
        return pk.gather_operation(self.unet(x), inverse)


def package(model: nn.Module, path: str) -> None:
    """The package serves any number of points from two up."""
    with torch.no_grad():
        example, any_size = torch.rand(1000, 4), {0: torch.export.Dim("points", min=2)}
        program = torch.export.export(model.eval(), (example,), dynamic_shapes=(any_size,))
        aoti_compile_and_package(program, package_path=path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", metavar="MODEL.pt2")
    parser.add_argument("--weights", metavar="FILE", help="a Segmenter's state dict (default: untrained)")
    options = parser.parse_args()
    segmenter = Segmenter()
    if options.weights:
        segmenter.load_state_dict(torch.load(options.weights))
    package(segmenter, options.out)
