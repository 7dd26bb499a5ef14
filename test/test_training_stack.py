"""Worker processes, checkpointing, inference mode and copies."""

import copy
import multiprocessing
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import points_kernels as pk
from points_kernels import sparse
from points_kernels.sparse import SparseTensor
from support.clouds import voxel_coords
from support.worker_scans import Scans

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def assert_same(actual, expected):
    torch.testing.assert_close(*map(torch.utils._pytree.tree_leaves, (actual, expected)), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(method):
    expected = list(DataLoader(Scans(), 2, collate_fn=sparse.collate))
    options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 120}
    assert_same(list(DataLoader(Scans(), 2, collate_fn=sparse.collate, **options)), expected)


@pytest.mark.usefixtures("two_threads")
def test_a_forked_pool():
    expected = [Scans()[index] for index in range(2)]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert_same(pool.map_async(Scans().__getitem__, range(2)).get(120), expected)


class Everything(nn.Module):
    """Every sparse layer that the U-Net lacks."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(sparse.Linear(3, 4), sparse.GroupNorm(2, 4), sparse.AvgPool3d(2))
        self.up = nn.Sequential(
            sparse.LayerNorm(4), sparse.ConvTranspose3d(4, 3, 2, 2), sparse.InstanceNorm(3)
        )

    def forward(self, x):
        coarse = self.down(x)
        out = sparse.union(x, self.up(sparse.prune(coarse, coarse.feats[:, 0] > 0)))
        return sparse.devoxelize(out, x.feats, 1).sum() + sparse.to_dense(out, 7, (-3, -2, -4))


def voxels(device):
    return [SparseTensor(torch.randn(60, 3), voxel_coords(60)).to(device)]


NETWORKS = {
    "sparse_unet": lambda device: (pk.models.SparseUNet(3, 2, channels=(4, 4)), voxels(device)),
    "other layers": lambda device: (Everything(), voxels(device)),
    "pointnet2": lambda device: (
        pk.models.PointNet2Segmenter(0, 2, npoints=[8], radii=[0.5], channels=[4], nsample=4),
        [torch.rand(2, 30, 3).to(device)],
    ),
}


def step(model, out):
    return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))


@pytest.fixture
def deterministic():
    """Otherwise a GPU adds some gradients atomically, and no two steps round alike."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("name", NETWORKS)
def test_gradient_checkpointing(device, name):
    model, inputs = NETWORKS[name](device)
    # The first pass builds the maps, and its replay reuses them.
    out = checkpoint(model.to(device), *inputs, use_reentrant=False)
    assert_same(step(model, out), step(model, model(*inputs)))


@pytest.mark.parametrize("name", NETWORKS)
def test_training_after_inference_mode(device, name):
    model, inputs = NETWORKS[name](device)
    model.to(device).eval()
    with torch.inference_mode():
        evaluated = model(*inputs)
    torch.testing.assert_close(step(model, model(*inputs))[0], evaluated)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("name", NETWORKS)
def test_copies_of_a_used_model(name, duplicate):
    model, inputs = NETWORKS[name]("cpu")
    expected = step(pk.nn.convert_sync_batchnorm(model), model(*inputs))
    twin, inputs = duplicate((model, inputs))
    assert_same(step(twin, twin(*inputs)), expected)
