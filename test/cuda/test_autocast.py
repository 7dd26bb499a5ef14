"""CUDA's autocast rules, on fake tensors. These have no values, so a hidden sync would fail here too."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import points_kernels as pk
from points_kernels.sparse import SparseTensor, conv3d, conv_transpose3d


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def narrow(request):
    """torch.autocast("cuda") would turn itself off without a GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", request.param)
    with FakeTensorMode(shape_env=ShapeEnv()):
        yield request.param
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", before)


def fake(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_point_ops_keep_their_dtype_and_distances_stay_wide(narrow, dtype):
    features, xyz, idx = (
        fake(2, 5, 9, dtype=dtype),
        fake(2, 9, 3, dtype=dtype),
        fake(2, 4, 3, dtype=torch.int64),
    )
    moved = [
        pk.gather_operation(features, fake(2, 4, dtype=torch.int64)),
        pk.grouping_operation(features, idx),
        pk.three_interpolate(features, idx, fake(2, 4, 3)),
        pk.knn_interpolate(features, xyz, xyz),
        pk.scatter(fake(9, 5, dtype=dtype), fake(9, dtype=torch.int64), 3),
    ]
    assert {(result.dtype, result.device.type) for result in moved} == {(dtype, "cuda")}
    distances = [pk.knn(xyz, xyz, 2).dist2, pk.ball_query(1, 2, xyz, xyz).dist2, pk.three_nn(xyz, xyz).dist]
    assert {result.dtype for result in distances} == {torch.promote_types(dtype, torch.float32)}
    assert pk.furthest_point_sample(xyz, 3).dtype == torch.int64


@pytest.mark.parametrize("conv", [conv3d, conv_transpose3d])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_convolution_takes_the_autocast_dtype_and_spares_float64(narrow, conv, dtype):
    x = SparseTensor(fake(9, 4, dtype=dtype), fake(9, 4, dtype=torch.int32))
    x._sites._unreported_duplicates = None  # the warning's count needs values
    out = conv(x, fake(3, 3, 3, 4, 6), fake(6))
    assert out.dtype == (dtype if dtype == torch.float64 else narrow) and out.device.type == "cuda"
