"""The MinkowskiEngine layer's convolution and pooling, against their definitions."""

import math

import numpy as np
import pytest
import torch

from points_kernels.compat import MinkowskiEngine as ME
from support.clouds import assert_equal
from support.minkowski_oracle import (
    assert_holds,
    convolved,
    cross,
    cube,
    floored,
    moved,
    random_tensor,
    table_of,
)

# Size, stride, dilation and shape. Layers with fewer axes take the first.
WINDOWS = [
    ((3, 2, 1), (1, 1, 1), (1, 2, 1), cube),
    ((2, 2, 2), (2, 2, 2), (1, 1, 1), cube),
    ((3, 4, 2), (3, 2, 1), (2, 1, 1), cube),
    ((1, 1, 1), (2, 3, 2), (1, 1, 1), cube),
    ((5, 3, 3), (2, 1, 3), (1, 2, 1), cross),
]
windows = pytest.mark.parametrize("window", WINDOWS, ids=lambda w: f"{w[:3]} {w[3].__name__}")
# The number of axes, and whether the coordinates are multiples of the tensor stride.
layouts = pytest.mark.parametrize(("ndim", "aligned"), [(1, True), (2, False), (3, True), (3, False)])


def generator(window, ndim):
    size, stride, dilation = (values[:ndim] for values in window[:3])
    return ME.KernelGenerator(
        size, stride, dilation, region_type=ME.RegionType(window[3] is cross), dimension=ndim
    )


def layer_of(kind, window, ndim, *channels, **options):
    return kind(*channels, kernel_generator=generator(window, ndim), dimension=ndim, **options).double()


def offsets_of(window, tensor_stride):
    ndim = len(tensor_stride)
    return window[3](window[0][:ndim], np.multiply(window[2][:ndim], tensor_stride).tolist())


def strided_sites(x, window):
    stride = np.multiply(x.tensor_stride, window[1][: x.D]).tolist()
    sites = table_of(x) if stride == x.tensor_stride else {floored(site, stride) for site in table_of(x)}
    return sites, stride


def input_of(ndim, aligned, stride=(2, 1, 3), **options):
    return random_tensor(ndim, stride[:ndim], None if aligned else 1, **options)


@windows
@layouts
def test_convolution(device, window, ndim, aligned):
    x, conv = input_of(ndim, aligned, device=device), layer_of(ME.MinkowskiConvolution, window, ndim, 2, 3)
    out, (sites, stride) = conv.to(device)(x), strided_sites(x, window)
    assert out.tensor_stride == stride
    assert_holds(out, convolved(x, sites, offsets_of(window, x.tensor_stride), conv.kernel))


@windows
@layouts
def test_expansion_reaches_every_multiple_of_the_stride(window, ndim, aligned):
    """The original picks wrong negative sites at stride 3."""
    x = input_of(ndim, aligned)
    conv = layer_of(ME.MinkowskiConvolution, window, ndim, 2, 3, expand_coordinates=True)
    offsets, stride = offsets_of(window, x.tensor_stride), strided_sites(x, window)[1]
    reached = {moved(site, offset) for site in table_of(x) for offset in offsets}
    sites = {site for site in reached if floored(site, stride) == site}
    assert_holds(conv(x), convolved(x, sites, offsets, conv.kernel))


@windows
@layouts
@pytest.mark.parametrize("onto", ["new sites", "the finer set", "raw coordinates"])
def test_transposed_convolution(window, ndim, aligned, onto):
    """With raw coordinates, the original gives tensor stride 0 and wrong values."""
    fine = input_of(ndim, aligned)
    coarse_stride = np.multiply(fine.tensor_stride, window[1][:ndim]).tolist()
    manager = fine.coordinate_manager if onto == "the finer set" else None
    x = input_of(ndim, aligned, coarse_stride, manager=manager)
    kind = (
        ME.MinkowskiGenerativeConvolutionTranspose
        if onto == "new sites"
        else ME.MinkowskiConvolutionTranspose
    )
    up, offsets = layer_of(kind, window, ndim, 2, 3), offsets_of(window, fine.tensor_stride)
    out = up(x, fine.C if onto == "raw coordinates" else None)
    assert out.tensor_stride == fine.tensor_stride
    if onto != "new sites":
        assert_equal(out.C, fine.C)
    reached = {moved(site, offset) for site in table_of(x) for offset in offsets}
    assert_holds(
        out, convolved(x, reached if onto == "new sites" else table_of(fine), offsets, up.kernel, True)
    )


@windows
def test_channelwise_convolution(window):
    x, conv = input_of(3, True), layer_of(ME.MinkowskiChannelwiseConvolution, window, 3, 2)
    offsets = offsets_of(window, x.tensor_stride)
    assert_holds(conv(x), convolved(x, strided_sites(x, window)[0], offsets, conv.kernel.diag_embed()))


@pytest.mark.parametrize(
    "window", [*WINDOWS, ((3, 3, 3), (3, 3, 3), (1, 1, 1), cube)], ids=lambda w: str(w[:3])
)
@layouts
@pytest.mark.parametrize(
    ("kind", "reduce", "empty"),
    [("Sum", torch.sum, 0), ("Avg", torch.mean, 0), ("Max", torch.amax, torch.finfo(torch.float64).min)],
)
def test_pooling(window, ndim, aligned, kind, reduce, empty):
    x = input_of(ndim, aligned)
    table, (sites, stride), expected = table_of(x), strided_sites(x, window), {}
    for site in sites:
        members = [moved(site, offset) for offset in offsets_of(window, x.tensor_stride)]
        if window[0][:ndim] == window[1][:ndim]:
            members = [member for member in table if floored(member, stride) == site]
        rows = [table[member] for member in members if member in table]
        expected[site] = reduce(torch.stack(rows), 0) if rows else x.F.new_full((2,), empty)
    assert_holds(
        getattr(ME, f"Minkowski{kind}Pooling")(1, kernel_generator=generator(window, ndim), dimension=ndim)(
            x
        ),
        expected,
    )


@pytest.mark.parametrize("size", [2, 3])
def test_transposed_pooling_onto_new_sites_copies_the_parent_to_its_cell(size):
    """At size 3 the original aborts."""
    x = random_tensor(2, stride=size)
    out, parents = ME.MinkowskiPoolingTranspose(size, size, dimension=2)(x), table_of(x)
    assert len(out) == len(x) * size**2
    assert_holds(out, {site: parents[floored(site, (size, size))] for site in table_of(out)})


def test_transposed_pooling_sums_overlapping_windows():
    fine = random_tensor()
    x = ME.MinkowskiAvgPooling(2, 2, dimension=3)(fine)
    identities = torch.eye(2, dtype=torch.float64).expand(27, 2, 2)
    expected = convolved(x, table_of(fine), cube((3, 3, 3), (1, 1, 1)), identities, transposed=True)
    assert_holds(ME.MinkowskiPoolingTranspose(3, 2, dimension=3)(x), expected)


def test_raw_output_sites_get_the_layers_stride_and_serve_the_next_layer():
    x, sites = random_tensor(), random_tensor(stride=2).C
    down, after = (ME.MinkowskiConvolution(2, 2, 3, stride, dimension=3).double() for stride in (2, 1))
    out = down(x, sites)
    assert out.tensor_stride == ME.MinkowskiSumPooling(3, 2, dimension=3)(x, sites).tensor_stride == [2, 2, 2]
    assert_holds(after(out), convolved(out, table_of(out), cube((3, 3, 3), (2, 2, 2)), after.kernel))
    assert table_of(down(x)).keys() == {floored(site, (2, 2, 2)) for site in table_of(x)}


def test_output_sites_may_have_another_stride_or_manager():
    x, conv = random_tensor(stride=2), ME.MinkowskiConvolution(2, 2, 3, dimension=3).double()
    for manager in (x.coordinate_manager, None):
        target = random_tensor(stride=3, manager=manager)
        out = conv(x, target)
        assert_equal(out.C, target.C)
        assert_holds(out, convolved(x, table_of(target), cube((3, 3, 3), (2, 2, 2)), conv.kernel))
    assert conv(x, ME.SparseTensor(x.F, x.C, 2)).coordinate_map_key == x.coordinate_map_key
    assert_equal(ME.MinkowskiConvolution(2, 2, 1, dimension=3)(x, target).C, x.C)


def test_keys_decide_which_sets_are_shared():
    x = random_tensor()
    down, up = (
        ME.MinkowskiAvgPooling(2, 2, dimension=3),
        ME.MinkowskiConvolutionTranspose(2, 2, 2, 2, dimension=3),
    )
    pruned = ME.MinkowskiPruning()(x, x.C[:, 1] >= 0)
    assert down(x).coordinate_map_key == ME.CoordinateMapKey([2, 2, 2], "") != down(pruned).coordinate_map_key
    assert (down(pruned).C[:, 1] >= 0).all()
    assert up(down(pruned)).coordinate_map_key == x.coordinate_map_key
    grow = ME.MinkowskiGenerativeConvolutionTranspose(2, 2, 2, 2, dimension=3)
    again = ME.SparseTensor(x.F, x.C, coordinate_manager=x.coordinate_manager)
    results = x, again, pruned, grow(down(x)), grow(down(x)), x + again, x + again
    assert len({result.coordinate_map_key for result in results}) == len(results)


@pytest.mark.parametrize(
    ("make", "shape", "fan"),
    [
        (lambda: ME.MinkowskiConvolution(16, 64, 3, bias=True, dimension=2), (9, 16, 64), 9 * 16),
        (lambda: ME.MinkowskiConvolution(16, 64, 1, bias=True, dimension=1), (16, 64), 16),
        (lambda: ME.MinkowskiConvolutionTranspose(16, 64, 1, 2, bias=True, dimension=1), (1, 16, 64), 64),
        (lambda: ME.MinkowskiChannelwiseConvolution(64, 3, bias=True, dimension=3), (27, 64), 27 * 64),
    ],
)
def test_parameters(make, shape, fan):
    conv = make()
    assert (conv.kernel.shape, conv.bias.shape) == (shape, (1, 64))
    for parameter in conv.parameters():
        assert 0.9 < parameter.abs().max() * math.sqrt(fan) <= 1


def test_the_manager_lists_a_kernel_map():
    x = random_tensor()
    manager, key = x.coordinate_manager, x.coordinate_map_key
    coarse = manager.stride(key, 2)
    inputs, outputs = list(table_of(x)), list(map(tuple, manager.get_coordinates(coarse).tolist()))
    expected = {
        (tap, inputs.index(moved(site, offset)), row)
        for row, site in enumerate(outputs)
        for tap, offset in enumerate(cube((3, 3, 3), (1, 1, 1)))
        if moved(site, offset) in inputs
    }
    pairs = manager.kernel_map(key, coarse, stride=2, kernel_size=3)
    assert {(tap, *pair) for tap, rows in pairs.items() for pair in rows.T.tolist()} == expected
    parents = [[row, outputs.index(floored(site, (2, 2, 2)))] for row, site in enumerate(inputs)]
    assert torch.stack(manager.stride_map(key, coarse), 1).tolist() == parents
    assert sorted(manager.kernel_map(1, 2, 2, 2, is_pool=True)[0].T.tolist()) == parents


def test_bad_input():
    x, conv = random_tensor(), ME.MinkowskiConvolution
    pooled = ME.MinkowskiGlobalAvgPooling()(x)
    edge = ME.SparseTensor(torch.ones(1, 2), torch.tensor([[0, 2**31 - 2]], dtype=torch.int32), 2)
    for error, message, call in [
        (ValueError, "fit int32", lambda: conv(2, 2, 3, expand_coordinates=True, dimension=1)(edge)),
        (NotImplementedError, "at most 3 spatial axes", lambda: conv(2, 2, 3, dimension=4)),
        (NotImplementedError, "CUSTOM", lambda: ME.KernelGenerator(3, region_type=2, dimension=3)),
        (ValueError, "dimension, the number of spatial axes, must be given", lambda: conv(2, 2, 3)),
        (ValueError, "kernel_size must be from 1", lambda: conv(2, 2, dimension=3)),
        (ValueError, "stride must be one value or 3, got 2", lambda: conv(2, 2, 3, (1, 2), dimension=3)),
        (ValueError, "must be odd", lambda: ME.KernelGenerator(2, region_type=1, dimension=3)),
        (ValueError, "at most 262144 taps", lambda: conv(2, 2, 1000, dimension=3)),
        (ValueError, "expects 4 input channels, but the input has 2", lambda: conv(4, 2, 3, dimension=3)(x)),
        (ValueError, "has 2 spatial axes, but the input has 3", lambda: conv(2, 2, 3, dimension=2)(x)),
        (ValueError, "kernel must be on the device", lambda: conv(2, 2, 3, dimension=3).to("meta")(x)),
        (ValueError, "tensor stride 0", lambda: conv(2, 2, 3, dimension=3)(pooled)),
        (
            ValueError,
            "no coordinates under",
            lambda: conv(2, 2, 3, dimension=3)(x, ME.CoordinateMapKey([5] * 3)),
        ),
        (TypeError, "input must be a SparseTensor", lambda: conv(2, 2, 3, dimension=3)(x.F)),
        (RuntimeError, "stride must divide", lambda: ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(x)),
    ]:
        with pytest.raises(error, match=message):
            call()
