"""What each rank of `test_distributed.py` runs. New processes can import this, but not a test file."""

import os
from datetime import timedelta

import torch
from torch import distributed, func, nn
from torch.nn.parallel import DistributedDataParallel

from points_kernels.compat import MinkowskiEngine as ME
from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.models import PointNet2Segmenter, SparseUNet
from points_kernels.nn import SyncBatchNorm, convert_sync_batchnorm
from points_kernels.sparse import SparseTensor, collate
from support.clouds import voxel_coords
from support.routes import ROUTES
from support.systems import GLOO_SETTINGS


def sparse_unet(*sizes):
    clouds = [SparseTensor(torch.randn(rows, 3).double(), voxel_coords(rows, clouds=1)) for rows in sizes]
    return SparseUNet(3, 4, channels=(4, 6)), [(x,) for x in (*clouds, collate(clouds))]


def split(model, sizes, *shapes):
    joined = [torch.randn(sum(sizes), *shape).double() + 3 for shape in shapes]
    return model, [*zip(*(tensor.split(sizes) for tensor in joined), strict=True), joined]


def pointnet2(*sizes):
    model = PointNet2Segmenter(2, 4, npoints=[10], radii=[1], channels=[6], nsample=4)
    return split(model, sizes, (30, 3), (2, 30))


def encoder(*sizes):
    return split(nn.Sequential(nn.Linear(3, 4), SyncBatchNorm(4, momentum=None)), sizes, (3,))


class Spconv(spconv.SparseSequential):
    def forward(self, feats):
        indices = torch.arange(len(feats))[:, None] * torch.tensor([0, 1, 0, 0])
        return super().forward(spconv.SparseConvTensor(feats, indices, [9, 1, 1], 1)).features


def spconv_block(*sizes):
    return split(Spconv(nn.Linear(3, 4), spconv.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4)), sizes, (3,))


def spconv_norm(*sizes):
    return split(Spconv(spconv.SubMConv3d(3, 4, 3), spconv.SparseBatchNorm(4)), sizes, (3,))


class Minkowski(nn.Sequential):
    def forward(self, feats, coords):
        return super().forward(ME.SparseTensor(feats, coords)).F


def minkowski_unet(*sizes):
    model = Minkowski(
        ME.MinkowskiConvolution(3, 4, 2, 2, dimension=3),
        ME.modules.resnet_block.BasicBlock(4, 4, dimension=3),
        ME.MinkowskiConvolutionTranspose(4, 4, 2, 2, dimension=3),
        ME.MinkowskiSyncBatchNorm(4),
    )
    feats = [torch.randn(rows, 3).double() for rows in sizes]
    cells = [voxel_coords(rows, clouds=1) for rows in sizes]
    joined = ME.utils.sparse_collate([cloud[:, 1:] for cloud in cells], feats)[::-1]
    return model, [*zip(feats, cells, strict=True), joined]


def minkowski_converter(model):
    return DistributedDataParallel(ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model))


def torch_converter(model):
    """DistributedDataParallel refuses torch's norm on the CPU, so it converts what is already wrapped."""
    return nn.SyncBatchNorm.convert_sync_batchnorm(DistributedDataParallel(model))


def our_converter(model):
    return DistributedDataParallel(convert_sync_batchnorm(model))


def compiled(model):
    return DistributedDataParallel(torch.compile(model, fullgraph=True, backend="aot_eager"))


# A model with each rank's inputs and then the joined ones; the ranks' sizes; how the model is wrapped.
CASES = {
    "sparse, unequal ranks": (sparse_unet, (90, 25), our_converter),
    "sparse, an empty rank": (sparse_unet, (0, 60), our_converter),
    "sparse, torch's converter": (sparse_unet, (40, 0), torch_converter),
    "dense, unequal ranks": (pointnet2, (1, 2), our_converter),
    "dense, an empty rank": (pointnet2, (2, 0), our_converter),
    "spconv, an empty rank": (spconv_block, (0, 7), our_converter),
    "spconv, its own norm": (spconv_norm, (0, 7), our_converter),
    "MinkowskiEngine, unequal ranks": (minkowski_unet, (90, 25), minkowski_converter),
    "MinkowskiEngine, an empty rank": (minkowski_unet, (0, 60), our_converter),
    "MinkowskiEngine, torch's converter": (minkowski_unet, (40, 30), torch_converter),
    "a row on each rank": (encoder, (1, 1), our_converter),
    "one row in all": (encoder, (0, 1), our_converter),
    "no rows at all": (encoder, (0, 0), our_converter),
    "compiled": (encoder, (5, 3), compiled),
}


def train(name, rank=None):
    """Gradients and statistics after two passes on one rank's inputs, or on the joined ones."""
    torch.manual_seed(0)
    make, sizes, wrap = CASES[name]
    model, inputs = make(*sizes)
    run = model.double() if rank is None else wrap(model.double())
    for _ in range(2):
        loss = run(*inputs[-1 if rank is None else rank]).sin().sum()
        (loss if rank is None else loss * len(sizes)).backward()  # the ranks' gradients are averaged
    return [p.grad for p in model.parameters()], model.state_dict()


def train_unsynchronised(rank):
    """Each rank keeps its own statistics, so its norms are fused unless the plain paths are forced."""
    results = []
    for route in ROUTES:
        torch.manual_seed(0)
        model, inputs = sparse_unet(90, 25)
        run = DistributedDataParallel(model.double())
        for _ in range(2):
            with route():
                run(*inputs[rank]).sin().sum().backward()
        results.append(([p.grad for p in model.parameters()], model.state_dict()))
    return results


def transformed(rank=None):
    """Derivatives of a synchronised norm along two steps that all ranks share. The ranks' shares add up."""
    torch.manual_seed(0)
    rows = slice(None) if rank is None else (slice(3), slice(3, None))[rank]
    x, directions = torch.randn(8, 2).double()[rows], torch.randn(8, 2, 2).double()[rows]
    norm, steps = SyncBatchNorm(2, track_running_stats=False).double(), torch.zeros(2).double()

    def loss(steps):
        return norm(x + directions @ steps).sin().sum()

    transforms = func.grad, func.jacfwd, func.hessian, lambda loss: func.jacfwd(func.jacfwd(loss))
    return [transform(loss)(steps) for transform in transforms]


def run_rank(rank, folder):
    torch.set_num_threads(1)
    os.environ.update(GLOO_SETTINGS)
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    results = {name: train(name, rank) for name in CASES}
    results["fused and plain"] = train_unsynchronised(rank)
    results["transformed"] = transformed(rank)
    own_group, _ = distributed.new_subgroups(1)
    results["alone"] = SyncBatchNorm(1, process_group=own_group)(torch.tensor([[0.0], [2]]) + 10 * rank)
    results["half"] = SyncBatchNorm(1)(torch.full((40_000, 1), 300.0 * rank, dtype=torch.float16)).unique()
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()
