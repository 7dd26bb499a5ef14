"""Long runs keep their memory flat, and threads do not disturb one another."""

import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import torch
from torch import nn

import points_kernels as pk
from points_kernels import sparse
from points_kernels.compat import MinkowskiEngine as ME
from points_kernels.compat import torchsparse, torchsparse_legacy
from points_kernels.compat.spconv import pytorch as spconv
from support.clouds import voxel_coords


def training(net, loss_of):
    optimiser = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)

    def step():
        optimiser.zero_grad()
        loss_of(torch.rand(int(torch.randint(20, 400, ())), 3)).square().mean().backward()
        optimiser.step()

    return step


def sparse_training():
    net = nn.Sequential(sparse.Conv3d(3, 4, 3, 2), sparse.BatchNorm(4), sparse.ConvTranspose3d(4, 3, 2, 2))

    def loss_of(points):
        x, _ = sparse.SparseTensor.from_points(points, points, 0.1)
        return sparse.devoxelize(net(x) * x, points, 0.1)

    return training(net, loss_of)


def point_training():
    net = pk.models.PointNet2Segmenter(0, 3, npoints=[16], radii=[0.3], channels=[4], nsample=4)
    return training(net, lambda points: pk.chamfer_dist(net(points[None]).mT, points[None]))


def compat_training():
    def down_and_up(ts):
        return nn.Sequential(ts.nn.Conv3d(3, 3, 2, 2), ts.nn.Conv3d(3, 3, 2, 2, transposed=True))

    keyed = spconv.SparseConv3d(3, 3, 3, 2, indice_key="a"), spconv.SparseInverseConv3d(3, 3, 3, "a")
    net = nn.ModuleList(
        [*map(down_and_up, (torchsparse, torchsparse_legacy)), spconv.SparseSequential(*keyed)]
    )

    def loss_of(feats):
        coords = voxel_coords(len(feats)) + torch.tensor([0, 4, 4, 4]).int()
        feats = net[0](torchsparse.SparseTensor(feats, coords)).F
        feats = net[1](torchsparse_legacy.SparseTensor(feats, coords.roll(-1, 1))).F
        return net[2](spconv.SparseConvTensor(feats, coords, [12] * 3, 2)).features

    return training(net, loss_of)


def minkowski_training():
    net = nn.Sequential(
        ME.MinkowskiConvolution(3, 4, 2, 2, dimension=3),
        ME.modules.resnet_block.BasicBlock(4, 4, dimension=3),
        ME.MinkowskiSyncBatchNorm(4),
        ME.MinkowskiGenerativeConvolutionTranspose(4, 3, 2, 2, dimension=3),
    )

    def loss_of(points):
        field = ME.TensorField(points, ME.utils.batched_coordinates([points * 10], torch.float32))
        x = field.sparse()
        out = net(x)
        return (ME.MinkowskiPruning()(out, out.F[:, 0] > 0) + x).slice(field).F

    return training(net, loss_of)


def one_tensor_meeting_new_ones():
    """A tensor that outlives its partners must not keep them, or the maps onto them."""
    coords, up = voxel_coords(10_000, 30), sparse.ConvTranspose3d(1, 1, (2, 1, 1))
    kept = sparse.SparseTensor(torch.rand(10_000, 1), coords)
    return lambda: up(kept, kept * sparse.SparseTensor(torch.rand(10_000, 1), coords))


def quantising():
    points = torch.rand(100_000, 3).numpy() * 10
    return lambda: torchsparse.utils.sparse_quantize(points, 0.2, return_index=True, return_inverse=True)


STEPS = {
    sparse_training: 2000,
    point_training: 2000,
    compat_training: 500,
    minkowski_training: 500,
    one_tensor_meeting_new_ones: 300,
    quantising: 100,
}


def usage():
    """Resident bytes, and the objects that only the garbage collector could free."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), len(gc.get_objects())


def growth(step, steps):
    for _ in range(50):
        step()
    before = usage()
    for _ in range(steps):
        step()
    return [now - then for now, then in zip(usage(), before, strict=True)]


@pytest.fixture(scope="module")
def growths():
    """Measured in a new process, where no memory freed by earlier tests can hide a leak."""
    # Left to itself, glibc keeps more or less of what is freed, by the history of sizes.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MALLOC_MMAP_THRESHOLD_": "65536"}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=env))


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", [loop.__name__ for loop in STEPS])
def test_memory_stays_flat_without_the_garbage_collector(growths, name):
    resident, objects = growths[name]
    assert resident < 2**21
    assert objects < 50


def test_threads_that_share_tensors_agree_with_serial_calls(device):
    points, coords = torch.rand(200, 3).to(device), voxel_coords(200).to(device)
    weight, threads = torch.randint(3, (2, 2, 2, 3, 3)).float().to(device), 4

    def work(x, legacy, wait=lambda: None):
        own = weight.clone().requires_grad_()
        wait()  # so that the threads race to build the same maps
        out = sparse.conv_transpose3d(sparse.conv3d(x, own, stride=2), own, stride=2) + x
        [grad] = torch.autograd.grad(out.feats.sum(), own)
        coarse = torchsparse_legacy.nn.functional.conv3d(legacy, weight.flatten(0, 2), 2, stride=2)
        searches = (
            pk.knn(points, points[:20], 4),
            pk.furthest_point_sample(points, 8),
            pk.voxelize(points, 0.2),
        )
        return out.feats, grad, coarse.F, coarse.C, searches

    def fresh():
        feats = (points * 4).round()  # whole numbers add exactly in any order
        return sparse.SparseTensor(feats, coords), torchsparse_legacy.SparseTensor(feats, coords.roll(-1, 1))

    expected, start = work(*fresh()), Barrier(threads, timeout=60)
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            shared = fresh()
            for job in [pool.submit(work, *shared, start.wait) for _ in range(threads)]:
                torch.testing.assert_close(job.result(), expected, rtol=0, atol=0)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    gc.disable()
    print(json.dumps({loop.__name__: growth(loop(), steps) for loop, steps in STEPS.items()}))
