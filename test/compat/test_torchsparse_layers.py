"""Tensors, feature-wise and bird's-eye layers, utilities and backbones."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

from compat.dialects import both_dialects, random_tensor, sites_of, written
from points_kernels.compat import torchsparse, torchsparse_legacy
from points_kernels.nn import SyncBatchNorm, convert_sync_batchnorm
from support.clouds import assert_equal
from support.routes import plain_paths


def kmaps(x):
    return getattr(x, "_caches", x).kmaps


@both_dialects
def test_a_tensor_holds_anything(ts):
    x = ts.SparseTensor(np.arange(5), np.zeros((7, 3)), [2, 2, 1])
    x.F, x.C, x.s = "labels", None, 4
    x = pickle.loads(pickle.dumps(x))
    assert (x.feats, x.coords, x.stride) == ("labels", None, (4, 4, 4))


@both_dialects
def test_conversions_mutate_and_sums_do_not(ts):
    class Labelled(ts.SparseTensor):
        def __init__(self, other, label):
            super().__init__(other.F, other.C)

    x = before = Labelled(random_tensor(ts), "road")
    assert x.half().detach().cpu().to("cpu") is x
    assert x.F.dtype == torch.float16
    x += random_tensor(ts, dtype=torch.float16)
    assert x.C is before.C
    assert kmaps(x) is kmaps(before)
    assert not torch.equal(x.F, before.F)


def test_point_tensor():
    queries = {}
    points = torchsparse_legacy.PointTensor(torch.ones(2, 1), torch.zeros(2, 4), idx_query=queries)
    total = (points + points).detach().to("cpu")
    assert total.F.tolist() == [[2], [2]]
    assert total.idx_query is queries
    assert total.additional_features is points.additional_features
    assert points.additional_features == {"idx_query": {}, "counts": {}}
    assert hasattr(torchsparse.tensor, "PointTensor")
    assert not hasattr(torchsparse, "PointTensor")


def test_dense_cat_and_generative_add():
    coords = torch.tensor([[1, 2, 0, 3], [0, 1, 1, 1]], dtype=torch.int32)
    a = torchsparse.SparseTensor(torch.tensor([[1.0], [2]], requires_grad=True), coords, 1, (3, 3, 2, 4))
    dense = torchsparse.cat((a, a + a)).dense()
    assert dense.shape == (3, 3, 2, 4, 2)
    assert (dense[1, 2, 0, 3].tolist(), dense.sum().item()) == ([1, 2], 9)
    assert torch.autograd.grad(dense.sum(), a.F)[0].tolist() == [[3], [3]]
    b = torchsparse.SparseTensor(torch.tensor([[10.0], [20]]), torch.tensor([[1, 2, 0, 3], [1, 0, 0, 0]]))
    total = torchsparse.generative_add(a, b)
    assert total.C.tolist() == [[0, 1, 1, 1], [1, 0, 0, 0], [1, 2, 0, 3]]
    assert total.F.tolist() == [[2], [20], [11]]
    with pytest.raises(AssertionError, match="spatial_range"):
        b.dense()


@both_dialects
def test_activations(ts):
    x, functional = random_tensor(ts), ts.nn.functional
    for name in ("ReLU", "LeakyReLU", "SiLU"):
        layer = getattr(ts.nn, name)()
        assert isinstance(layer, getattr(nn, name))
        assert_equal(layer(x).F, getattr(nn, name)()(x.F))
        assert kmaps(layer(x)) is kmaps(x)
    assert_equal(functional.silu(x, inplace=False).F, nn.functional.silu(x.F))
    expected = nn.functional.leaky_relu(x.F, 0.1)
    assert functional.leaky_relu(x).F is x.F
    assert_equal(x.F, expected)
    assert_equal(functional.relu(x).F, expected.clamp(min=0))


@both_dialects
def test_batch_norm_and_its_conversion(ts):
    x, model, plain = random_tensor(ts), nn.Sequential(ts.nn.BatchNorm(3)), nn.BatchNorm1d(3)
    assert isinstance(model[0], nn.BatchNorm1d)
    weight = model[0].weight
    for _ in range(3):
        with plain_paths():
            assert_equal(model(x).F, plain(x.F))
        torch.testing.assert_close(model[0].state_dict(), plain.state_dict())
        assert isinstance(convert_sync_batchnorm(model)[0], SyncBatchNorm)
    assert model[0].weight is weight
    assert ts.nn.BatchNorm(3)(random_tensor(ts, 1)).F.isfinite().all()


@both_dialects
def test_norms_and_pools_work_cloud_by_cloud(ts):
    x = random_tensor(ts, channels=4, stride=2, dtype=torch.float64)
    x.C[:, 0 if ts is torchsparse else 3] *= 2  # cloud 1 is empty
    batch = sites_of(x)[:, 0]
    pairs = [
        (ts.nn.GroupNorm(2, 4), nn.GroupNorm(2, 4)),
        (ts.nn.InstanceNorm(4, affine=True), nn.InstanceNorm1d(4, affine=True)),
    ]
    for ours, theirs in pairs:
        nn.init.normal_(ours.weight)
        theirs.load_state_dict(ours.state_dict())
        out = ours.double()(x).F
        for cloud in (0, 2):
            torch.testing.assert_close(out[batch == cloud], theirs.double()(x.F[batch == cloud].T[None])[0].T)
    for pool, reduce in [(ts.nn.GlobalAvgPool(), torch.mean), (ts.nn.GlobalMaxPool(), torch.amax)]:
        first, last = (reduce(x.F[batch == cloud], 0) for cloud in (0, 2))
        torch.testing.assert_close(pool(x), torch.stack([first, first * 0, last]))


@both_dialects
def test_crop(ts):
    x = random_tensor(ts)
    xyz = sites_of(x)[:, 1:]
    above, below = (xyz >= torch.tensor([-2, 0, -3])).all(1), (xyz < torch.tensor([2, 3, 0])).all(1)
    for low, high, keep in [((-2, 0, -3), (2, 3, 0), above & below), (None, (2, 3, 0), below)]:
        out = ts.nn.SparseCrop(low, high)(x)
        assert_equal(out.C, x.C[keep])
        assert_equal(out.F, x.F[keep])
        assert kmaps(out) is not kmaps(x)


def above_ground(ts, device="cpu"):
    """A tensor of stride 2, with sites from 0 to 3 and two rows at one of them."""
    x = random_tensor(ts, 40, side=4, dtype=torch.float64)
    sites = sites_of(x) - sites_of(x).amin(0)
    sites[1] = sites[0]
    return ts.SparseTensor(x.F.clone(), written(ts, sites, 2), 2).to(device), x.F, sites.long()


@both_dialects
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_sparse_bev(ts, dim, device):
    x, feats, sites = above_ground(ts, device)
    heights = sites[:, 1 + dim].clone()
    sites[:, 1 + dim] = 0
    conv = ts.nn.ToBEVConvolution(3, 2, 4, stride=2, dim=dim, bias=True).double()
    nn.init.normal_(conv.bias)
    products = torch.einsum("nc,ncd->nd", feats, conv.kernel[heights]) + conv.bias
    for layer, step, rows, reduce in [
        (ts.nn.ToBEVReduction(dim), 1, feats, torch.mean),
        (conv.to(device), 2, products, torch.sum),
    ]:
        cells, inverse = (sites // torch.tensor([1, step, step, step])).unique(dim=0, return_inverse=True)
        out = layer(x)
        assert out.s == (2 * step,) * 3
        assert_equal(sites_of(out), cells.int())
        expected = torch.stack([reduce(rows[inverse == cell], 0) for cell in range(len(cells))])
        torch.testing.assert_close(out.F.cpu(), expected)


@both_dialects
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_dense_bev(ts, dim):
    x, feats, sites = above_ground(ts)
    shape, offset = [5, 6, 7], [-2, -3, -4]
    shape[dim], plane = 4, [axis for axis in range(3) if axis != dim]
    conv = ts.nn.ToDenseBEVConvolution(3, 2, shape, offset, dim, bias=True).double()
    nn.init.normal_(conv.bias)
    summed, stacked = (torch.zeros(2, c, *(shape[a] for a in plane), dtype=torch.float64) for c in (2, 12))
    for row, (cloud, *site) in zip(feats, sites.tolist(), strict=True):
        cell = [(2 * c - corner) // 2 for c, corner in zip(site, offset, strict=True)]
        height = min(cell[dim], 3)
        summed[cloud, :, cell[plane[0]], cell[plane[1]]] += row @ conv.kernel[site[dim]] + conv.bias[0]
        stacked[cloud, 3 * height : 3 * height + 3, cell[plane[0]], cell[plane[1]]] += row
    torch.testing.assert_close(conv(x), summed)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), conv.kernel) for out in (conv(x), summed))
    )
    torch.testing.assert_close(ts.nn.ToBEVHeightCompression(3, shape, offset, dim)(x), stacked)
    assert_equal(conv.state_dict()["offset"], torch.tensor([[-2, -3, -4, 0]], dtype=torch.int32))
    assert set(conv.state_dict()) == {"kernel", "bias", "offset", "shape"}


@both_dialects
def test_bev_refuses_voxels_that_it_cannot_place(ts):
    x, _, _ = above_ground(ts)
    with pytest.raises(ValueError, match="heights must be from 0 to 2, got 0 to 3"):
        ts.nn.ToBEVConvolution(3, 2, 3)(x)
    with pytest.raises(ValueError, match="must lie within"):
        ts.nn.ToBEVHeightCompression(3, (2, 4, 4))(x)


def test_kernel_offsets():
    offsets = torchsparse.nn.utils.get_kernel_offsets
    assert offsets(3).dtype == torch.int32
    assert offsets(3)[:4].tolist() == [[-1, -1, -1], [0, -1, -1], [1, -1, -1], [-1, 0, -1]]
    assert offsets((5, 1, 3))[4:6].tolist() == [[2, 0, -1], [-2, 0, 0]]
    assert offsets((2, 1, 4), (1, 1, 2), 3)[2:5].tolist() == [[0, 0, 6], [0, 0, 12], [3, 0, -6]]


def test_quantize():
    points = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    quantize, size = torchsparse.utils.quantize.sparse_quantize, (0.5, 1, 2)
    expected = np.unique(
        np.floor(points / size).astype(np.int32), axis=0, return_index=True, return_inverse=True
    )
    for ours, theirs in zip(
        quantize(points, size, return_index=True, return_inverse=True), expected, strict=True
    ):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    np.testing.assert_array_equal(quantize(points, size), expected[0])
    np.testing.assert_array_equal(quantize(points, size, return_inverse=True)[1], expected[2])
    assert torchsparse.utils.make_divisible(9, 4) == 12


@both_dialects
def test_collate(ts):
    def sample(value):
        x = ts.SparseTensor(np.array([value]), np.array([[5, 6, 7]], np.int32))
        return {"inner": {"x": x}, "pose": np.full(2, value), "name": str(value)}

    batch = ts.utils.collate.sparse_collate_fn([sample(8), sample(9)])
    assert_equal(sites_of(batch["inner"]["x"]), torch.tensor([[0, 5, 6, 7], [1, 5, 6, 7]], dtype=torch.int32))
    assert batch["inner"]["x"].F.tolist() == [8, 9]
    assert (batch["pose"].tolist(), batch["name"]) == ([[8, 8], [9, 9]], ["8", "9"])
    with pytest.raises(AssertionError, match="strides"):
        ts.utils.collate.sparse_collate([random_tensor(ts), random_tensor(ts, stride=2)])


@both_dialects
@pytest.mark.parametrize(
    ("name", "entries", "parameters", "keys"),
    [
        ("SparseResNet21D", 126, 2_693_920, "0.0.0.kernel 0.1.main.3.kernel 4.0.1.running_var"),
        (
            "SparseResUNet42",
            294,
            21_721_472,
            "stem.4.bias encoders.0.0.0.kernel encoders.3.1.shortcut.0.kernel decoders.0.upsample.0.kernel"
            " decoders.3.fuse.1.main.4.weight",
        ),
    ],
    ids=["resnet", "unet"],
)
def test_backbone_checkpoints(ts, name, entries, parameters, keys):
    with torch.device("meta"):
        model = getattr(ts.backbones, name)()
    assert len(model.state_dict()) == entries
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert set(keys.split()) <= set(model.state_dict())


@both_dialects
def test_backbone_outputs(ts):
    x = random_tensor(ts, 300, 4, side=40)
    outputs = ts.backbones.SparseResUNet42(width_multiplier=0.1)(x)
    assert [out.s[0] for out in outputs] == [1, 2, 4, 8, 16, 8, 4, 2, 1]
    assert [out.F.shape[1] for out in outputs] == [3, 3, 6, 12, 25, 25, 12, 9, 9]
    assert_equal(outputs[-1].C, x.C)
    outputs = ts.backbones.resnet.SparseResNet21D(width_multiplier=0.25)(x)
    assert [out.s for out in outputs] == [(1, 1, 1), (2, 2, 2), (4, 4, 4), (8, 8, 8), (8, 16, 8)]
