"""Shows that two systems give the same indices: one writes its own to a file, and the other compares.

Usage: python test/indices.py write|compare FILE
"""

import sys

import torch

import points_kernels as pk
from points_kernels import _C
from points_kernels.topology.kernel import ONES, BoxKernel
from points_kernels.topology.sites import Sites
from support.clouds import KINDS

SIZES = 300, 6000  # on either side of the change from scanning to trees


def make_clouds():
    """They go in the file too, since torch's random floats may differ by system."""
    torch.manual_seed(0)
    clouds = {f"{kind}, {size} points": make(size) for kind, make in KINDS.items() for size in SIZES}
    clouds["street"] = pk.io.street_scene().xyz / 20
    return {
        f"{name}, {dtype}": xyz.to(dtype)
        for name, xyz in clouds.items()
        for dtype in (torch.float32, torch.float64)
    }


def pairs(source, target, kernel):
    found = source.kernel_map(target, kernel, planned=False)
    return found.tap_starts, found.source_rows[found.sources], found.target_rows[found.targets]


def indices(xyz):
    picks = pk.furthest_point_sample(xyz, 200)
    centres, voxels = xyz[picks], pk.voxelize(xyz.clamp(-100, 100), 0.05)  # a grid cannot span the outliers
    fine = Sites(voxels.coords)
    coarse = fine.downsampled((2, 2, 2))
    return {
        "sampling": (picks,),
        "knn": tuple(pk.knn(xyz, centres, 16)),
        "ball query": tuple(pk.ball_query(0.2, 32, xyz, centres)),
        "radius search": tuple(pk.radius_search(xyz, centres, 0.1)),
        "voxels": (voxels.coords, voxels.inverse, voxels.counts),
        "kernel map": pairs(fine, fine, BoxKernel((3, 3, 3), ONES, ONES, ONES)),
        "strided kernel map": (
            coarse.coords,
            *pairs(fine, coarse, BoxKernel((3, 3, 3), (2, 2, 2), ONES, ONES)),
        ),
    }


def write(path):
    torch.save({name: (xyz, indices(xyz)) for name, xyz in make_clouds().items()}, path)


def compare(path):
    """The searches' distances must be the same bits too."""
    recorded = torch.load(path)
    actual = {name: indices(xyz) for name, (xyz, _) in recorded.items()}
    expected = {name: results for name, (_, results) in recorded.items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    print(f"{sys.platform}, {_C.build_info()['cpu_isa']}: the same indices for all {len(recorded)} clouds")


if __name__ == "__main__":
    command, file = sys.argv[1:]
    {"write": write, "compare": compare}[command](file)
