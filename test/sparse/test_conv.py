"""Sparse convolution against torch's dense one."""

import pytest
import torch

from points_kernels.sparse import Conv3d, ConvTranspose3d, SparseTensor, conv3d, conv_transpose3d
from support.clouds import FLOATS, assert_equal, voxel_coords
from support.dense_reference import assert_matches_dense
from support.oracles import DenseGrid

# Kernel size, stride, padding and dilation.
GEOMETRIES = [
    (3, 1, 1, 1),
    (1, 1, 0, 1),
    (1, 1, 1, 1),
    (1, 2, 0, 1),
    (2, 1, 0, 1),
    (2, 2, 0, 1),
    (3, 2, 1, 1),
    (3, 3, 0, 1),
    (4, 1, 1, 1),
    (3, 1, 2, 2),
    (3, 2, 0, 2),
    ((1, 3, 5), (2, 1, 3), (0, 2, 1), (1, 2, 1)),
]
MODES = ["plain", "expand", "onto-target", "generative"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_geometries(device, mode, geometry):
    assert_matches_dense(device, mode, geometry)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("channels", "groups"),
    [
        ((1, 1), 1),
        ((4, 32), 1),
        ((96, 19), 1),
        ((40, 112), 1),
        ((6, 9), 3),
        ((32, 80), 2),
        ((5, 10), 5),
        ((19, 19), 19),
        ((72, 72), 72),
    ],
    ids=str,
)
def test_channels_and_dtypes(device, channels, groups, dtype):
    assert_matches_dense(
        device, "plain", GEOMETRIES[0], channels, groups, (dtype, dtype), voxel_coords(150, 5)
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("groups", [2, 4])
def test_groups_in_every_mode(device, mode, groups):
    assert_matches_dense(device, mode, (2, 2, 0, 1), (4, 4), groups)


@pytest.mark.parametrize("mode", ["plain", "onto-target"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_features_with_float32_weights(device, mode, dtype):
    assert_matches_dense(device, mode, GEOMETRIES[0], (8, 16), dtypes=(dtype, torch.float32))


@pytest.mark.parametrize("geometry", [(3, 1, 1, 1), (2, 2, 0, 1)], ids=str)
@pytest.mark.parametrize("groups", [1, 8])
def test_many_tiles(device, geometry, groups):
    assert_matches_dense(device, "plain", geometry, (8, 8), groups, coords=voxel_coords(5000, 24))


@pytest.mark.full_if_emulated
def test_a_large_kernel(device):
    assert_matches_dense(device, "plain", (12, 1, 5, 1), (2, 1), coords=voxel_coords(60, clouds=1))


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "padding"),
    [
        (3, 1, 1, 1),
        (2, 1, 1, 0),
        (4, 1, 1, 1),
        (2, 2, 1, 0),
        (3, 2, 1, 1),
        (3, 3, 1, 0),
        (1, 2, 1, 0),
        (3, 1, 2, 2),
    ],
)
def test_default_padding(size, stride, dilation, padding):
    x, layer = (
        SparseTensor(torch.randn(90, 2), voxel_coords(90)),
        Conv3d(2, 3, size, stride, dilation=dilation),
    )
    assert layer.padding == (padding,) * 3
    assert_equal(conv3d(x, layer.weight, layer.bias, stride, dilation=dilation).feats, layer(x).feats)


def test_upsampling_returns_to_each_ancestor(device):
    x = SparseTensor(torch.randn(200, 2, device=device), voxel_coords(200, 12).to(device))
    strides = [(2, 2, 1), (2, 2, 2)]
    levels = [x]
    for stride in strides:
        levels.append(Conv3d(2, 2, 3, stride).to(device)(levels[-1]))
    y = Conv3d(2, 2, expand=True).to(device)(levels.pop())
    for stride in reversed(strides):
        layer, level = ConvTranspose3d(2, 2, 3, stride).to(device), levels.pop()
        y, explicit = layer(y), layer(y, level)
        assert y.stride == level.stride
        assert torch.equal(y.coords, level.coords) and torch.equal(y.feats, explicit.feats)


def test_transposing_at_stride_one_mirrors_the_kernel(device):
    x = SparseTensor(torch.randn(90, 2, device=device), voxel_coords(90).to(device))
    weight = torch.randn(3, 3, 3, 2, 4, device=device)
    torch.testing.assert_close(conv_transpose3d(x, weight).feats, conv3d(x, weight.flip(0, 1, 2)).feats)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("groups", [1, 3])
def test_duplicates_read_the_first_row_and_all_get_its_result(device, transposed, groups):
    sites, site_of_row = voxel_coords(40, 4), torch.cat([torch.arange(40), torch.randint(40, (70,))])
    feats = torch.randn(110, 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(3, 3, 3, 3 // groups, 3, dtype=torch.float64, requires_grad=True)
    x = SparseTensor(feats.to(device), sites[site_of_row].to(device))
    with pytest.warns(UserWarning, match=r"70 duplicate .* coalesce\(\)") as caught:
        out = (conv_transpose3d if transposed else conv3d)(x, weight.to(device), groups=groups).feats.cpu()
        conv3d(x, weight.to(device), groups=groups, stride=2)
    assert len(caught) == 1

    grid = DenseGrid(3, 1, 1, 1)
    dense = (grid.conv_transpose if transposed else grid.conv)(feats[:40], sites, weight, groups)
    expected, grad = grid.read(*dense, sites[site_of_row]), torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, (feats, weight), grad) for y in (out, expected)))


@pytest.mark.parametrize("conv", [conv3d, conv_transpose3d])
def test_size_one_layers_act_row_by_row(device, conv):
    feats, weight = torch.randn(5, 3, device=device), torch.randn(1, 1, 1, 3, 3, device=device)
    x = SparseTensor(feats, torch.zeros(5, 4, dtype=torch.int32, device=device))
    torch.testing.assert_close(conv(x, weight).feats, feats @ weight[0, 0, 0])


def test_neighbours_at_the_edges_of_the_largest_box(device):
    low, high = -(2**31), 2**31 - 1
    rows = [
        [0, low, 0, 0],
        [0, low + 1, 0, 0],
        [0, high, 0, 0],
        [0, high, 2**30 - 2, 0],
        [0, high - 1, 2**30 - 3, 0],
    ]
    x = SparseTensor(torch.ones(5, 1, device=device), torch.tensor(rows, device=device))
    weight = torch.ones(5, 5, 5, 1, 1, device=device)
    assert conv3d(x, weight).feats.flatten().tolist() == [2, 2, 1, 2, 2]
    with pytest.raises(ValueError, match="beyond int32"):
        conv3d(x, weight, expand=True)


@pytest.mark.parametrize(
    "options", [{}, {"stride": 2}, {"expand": True}, {"kernel_size": 1}, {"groups": 4}], ids=str
)
def test_no_voxels(device, options):
    feats = torch.empty(0, 4, device=device, requires_grad=True)
    down = Conv3d(4, 4, **options).to(device)
    up = ConvTranspose3d(4, 2, stride=down.stride).to(device)
    out = up(down(SparseTensor(feats, torch.empty(0, 4, dtype=torch.int32, device=device)))).feats
    out.sum().backward()
    assert out.shape == (0, 2) and feats.grad.shape == (0, 4)
    assert all((p.grad == 0).all() for p in (*down.parameters(), *up.parameters()))


@pytest.mark.parametrize("channels", [(0, 3), (3, 0)], ids=str)
def test_no_channels(device, channels):
    feats = torch.ones(9, channels[0], device=device, requires_grad=True)
    weight, bias = torch.ones(3, 3, 3, *channels, device=device), torch.ones(channels[1], device=device)
    out = conv3d(SparseTensor(feats, voxel_coords(9).to(device)), weight, bias).feats
    out.sum().backward()
    assert out.tolist() == [[1] * channels[1]] * 9 and feats.grad.tolist() == [[0] * channels[0]] * 9


X = SparseTensor(torch.rand(6, 4), voxel_coords(6))
COARSE, W = SparseTensor(X.feats, X.coords, 2), torch.rand(2, 2, 2, 4, 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Conv3d(32, 8)(X), ValueError, "conv3d: .* expects 32 input channels, but x has 4"),
        (lambda: conv3d(X.feats, W), TypeError, "conv3d: x must be a SparseTensor, got Tensor"),
        (lambda: conv3d(X, W[0]), ValueError, r"conv3d: weight must have shape .* got \[2, 2, 4, 6\]"),
        (lambda: conv3d(X, W[:0]), ValueError, "conv3d: kernel_size .* got 0"),
        (lambda: conv3d(X, W.to("meta")), ValueError, "conv3d: weight must be on the device of x"),
        (lambda: conv3d(X, W, torch.rand(4)), ValueError, r"conv3d: bias must have shape \[6\], got \[4\]"),
        (lambda: conv3d(X, W[..., :1, :], groups=4), ValueError, "conv3d: groups must divide .* 6 output"),
        (lambda: conv3d(X, W, stride=0), ValueError, "conv3d: stride .* got 0"),
        (lambda: conv3d(X, W, padding=-1), ValueError, "conv3d: padding .* got -1"),
        (lambda: conv3d(X, W, dilation=(1, 2)), ValueError, "conv3d: dilation must be one value or three"),
        (
            lambda: conv_transpose3d(X, W, stride=2),
            ValueError,
            "must divide x.stride.* target=.* generative=True",
        ),
        (
            lambda: conv_transpose3d(COARSE, W, stride=2),
            ValueError,
            "no ancestor.* target=.* generative=True",
        ),
        (lambda: conv_transpose3d(COARSE, W, stride=2, target=COARSE), ValueError, "target must have stride"),
        (
            lambda: conv_transpose3d(X, W, target=X, generative=True),
            ValueError,
            "either target or generative",
        ),
        (lambda: Conv3d(4, 6, groups=4), ValueError, "Conv3d: groups must divide 4 and 6"),
        (lambda: Conv3d(4, 4, 1000), ValueError, "Conv3d: kernel_size must give at most"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
