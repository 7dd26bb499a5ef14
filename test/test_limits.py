"""Beyond each limit in docs/limits.md, the refusal is immediate and clear.

The calls run in a child process with little memory, so one that allocated first would fail differently.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import points_kernels as pk
from points_kernels import sparse
from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.compat.torch_points_kernels.gridding import GriddingFunction

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

HEADROOM = 2**28  # bytes
XYZ, HUGE = torch.zeros(9, 3), 2**31 - 2


def voxels(*coords):
    return sparse.SparseTensor(torch.ones(len(coords), 1), torch.tensor(coords))


def all_pairs(points):
    return pk.radius_search(*torch.rand(2, points, 3), 2)


def grow(rows):
    return sparse.Conv3d(1, 1, 64, expand=True)(voxels(*((0, 99 * x, 0, 0) for x in range(rows))))


def read_overstated_file():
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "scan.npy")).open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (HUGE, 3)}
        )
        file.flush()
        pk.io.read_points(path)


ONE = (0, 0, 0, 0)
REFUSALS = {
    "ValueError: knn: k must be from 1 to": lambda: pk.knn(XYZ, XYZ, 2**31),
    "RuntimeError: knn: out of memory for a tensor of shape": lambda: pk.knn(XYZ, XYZ, HUGE),
    "RuntimeError: ball_query: out of memory for a tensor of shape": lambda: pk.ball_query(1, HUGE, XYZ, XYZ),
    "RuntimeError: scatter: out of memory for a tensor of shape": lambda: pk.scatter(
        XYZ, XYZ[:, 0].long(), HUGE
    ),
    "ValueError: furthest_point_sample: npoint must be at most the 9": lambda: pk.furthest_point_sample(
        XYZ, HUGE
    ),
    "ValueError: global_pool: batch and batch_size must describe 0 to 16777216": lambda: sparse.global_pool(
        voxels((2**24, 0, 0, 0))
    ),
    "ValueError: voxelize: the cell of points[0] is beyond int32": lambda: pk.voxelize(XYZ + 1, 2**-31),
    "ValueError: SparseTensor: coords must fit int32": lambda: voxels((0, 2**31, 0, 0)),
    "ValueError: SparseTensor: coords must fit a box of under 2^62": lambda: voxels(ONE, (0, *[2**21] * 3)),
    "ValueError: Conv3d: kernel_size must give at most 262144 taps": lambda: sparse.Conv3d(64, 64, 1000),
    "ValueError: MaxPool3d: kernel_size must give at most 262144 taps": lambda: sparse.MaxPool3d(65),
    "ValueError: SubMConv3d: kernel_size must give at most 262144 taps": lambda: spconv.SubMConv3d(
        64, 64, 1001
    ),
    "ValueError: Conv3d: dilation must keep the kernel within int32": lambda: sparse.Conv3d(
        1, 1, dilation=HUGE
    ),
    "ValueError: sparse convolution: an output coordinate is beyond int32": lambda: sparse.Conv3d(
        1, 1, expand=True
    )(voxels((0, 2**31 - 1, 0, 0))),
    "ValueError: to_dense: shape must give a result of at most 2^40": lambda: sparse.to_dense(
        voxels(ONE), HUGE
    ),
    "ValueError: gridding: scale must be at most 645, got 646": lambda: pk.gridding(XYZ[None], 646),
    "ValueError: gridding: scale must be at most 645, got 2147483646": lambda: GriddingFunction.apply(
        XYZ[None], HUGE
    ),
    "ValueError: cubic_feature_sampling: neighborhood_size must give a result": lambda: (
        pk.cubic_feature_sampling(XYZ[None], torch.ones(1, 1, 2, 2, 2), HUGE)
    ),
    "ValueError: instance_iou: the ids in gt_instances must give a result": lambda: pk.instance_iou(
        [], torch.tensor([2**62] * 4), torch.arange(4)
    ),
    "ValueError: radius_search: the result would hold about 10000000000 pairs, over the limit": lambda: (
        all_pairs(100_000)
    ),
    "RuntimeError: radius_search: out of memory for 400000000 pairs; use a": lambda: all_pairs(20_000),
    "ValueError: sparse convolution: growing 9000 voxels by a kernel of size": lambda: grow(9000),
    "MemoryError: sparse convolution: out of memory, since growing 1000 voxels": lambda: grow(1000),
    "ValueError: kernel_map: the map would hold at least": lambda: sparse.MaxPool3d(63, 1)(
        voxels(*torch.ones(1, 42, 42, 42).nonzero().tolist())
    ),
    "scan.npy: truncated": read_overstated_file,
}


def outcome(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


@pytest.fixture(scope="module")
def outcomes():
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=env, timeout=300))


@pytest.mark.parametrize("expected", REFUSALS)
def test_refusal_under_a_memory_cap(outcomes, expected):
    assert expected in outcomes[expected]


if __name__ == "__main__":
    torch.set_num_threads(1)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + HEADROOM, mapped + HEADROOM))
    print(json.dumps({expected: outcome(call) for expected, call in REFUSALS.items()}))
