"""Convolution in half precision, and its repeatability on large clouds."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from points_kernels import sparse
from points_kernels.sparse import Conv3d, SparseTensor
from support.clouds import assert_equal, voxel_coords


def test_half_convolution_of_a_large_scan_has_finite_gradients():
    x, _ = SparseTensor.from_points(torch.rand(100_000, 3) * 10, torch.randn(100_000, 4).half(), 0.2)
    conv = Conv3d(4, 8).half()
    conv(x).feats.float().square().mean().backward()
    assert all(
        p.grad.dtype == torch.float16 and p.grad.isfinite().all() and p.grad.any() for p in conv.parameters()
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_agrees_in_training_evaluation_and_float64(device, dtype):
    x, conv = SparseTensor(torch.rand(60, 4), voxel_coords(60)).to(device), Conv3d(4, 8).to(device)
    with torch.autocast(device.type, dtype):
        trained = conv(x).feats
        with torch.inference_mode():
            evaluated = conv.eval()(x).feats
        exact = conv.double()(x.to(torch.float64)).feats
    assert_equal(evaluated, trained.cpu())
    torch.testing.assert_close(trained.double(), exact, rtol=0, atol=2 * torch.finfo(dtype).eps)


def test_many_duplicates_give_one_warning_and_the_same_result_every_run():
    coords = functional.pad((torch.rand(100_000, 3) * 20).int(), (1, 0))
    feats, conv = torch.randn(100_000, 2), Conv3d(2, 2)
    sites, first, inverse = map(torch.from_numpy, np.unique(coords, True, True, axis=0))
    expected = conv(SparseTensor(feats[first], sites)).feats[inverse.flatten()]
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"{100_000 - len(sites)} duplicate coordinates") as caught:
            x = SparseTensor(feats, coords)
            assert_equal(conv(x).feats, expected)
            conv(x)
        assert len(caught) == 1


def test_a_large_cloud_gives_the_same_bits_every_time_alone_or_in_a_batch():
    clouds = [SparseTensor(torch.randn(10_000, 4), voxel_coords(10_000, 100, 1)) for _ in range(2)]
    conv = Conv3d(4, 32, 3, 2).eval()
    alone = conv(clouds[0])
    for _ in range(20):
        joined = conv(sparse.collate(clouds))
        own = joined.coords[:, 0] == 0
        assert torch.equal(joined.coords[own], alone.coords) and torch.equal(joined.feats[own], alone.feats)
