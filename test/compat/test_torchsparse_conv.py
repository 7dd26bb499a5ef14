"""Tap order, anchors and output sites, against recorded outputs and torch's dense convolution."""

import copy
import gc
import math
import pickle
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from compat.dialects import both_dialects, floored, random_tensor, reached, sites_of, taps_of, triple, written
from points_kernels.compat import torchsparse, torchsparse_legacy
from points_kernels.compat._common.coords import CoordsBinding, CoordsFormat
from points_kernels.compat.torchsparse.nn import functional
from points_kernels.topology.sites import Sites
from support.clouds import assert_equal, assert_rounded, voxel_coords
from support.oracles import DenseGrid

HASHMAP = {"kmap_mode": "hashmap"}
MINKOWSKI = {"kmap_mode": "hashmap", "downsample_mode": "minkowski"}
# Kernel size and stride.
SHAPES = [(3, 1), (2, 1), (4, 1), ((3, 1, 5), 1), ((3, 2, 1), 1), (1, 2), (2, 2), (3, 2), (3, 3), (4, 2)]
SHAPES += [((1, 3, 1), (1, 2, 1)), ((3, 2, 3), (1, 2, 1))]


@pytest.fixture(autouse=True)
def default_settings():
    yield
    functional.clear_global_conv_config()
    functional.set_kmap_mode("hashmap_on_the_fly")
    functional.set_downsample_mode("spconv")
    torchsparse.tensor.set_allow_negative_coordinates(False)


def centre(size):
    return [(taps - 1) // 2 for taps in triple(size)]


def tiles(size, stride):
    return all(step in (1, taps) for taps, step in zip(triple(size), triple(stride), strict=True))


def assert_is_dense_conv(layer, x, out, anchor, sites):
    grid = DenseGrid(layer.kernel_size, layer.stride, anchor, 1)
    dense = grid.conv_transpose if layer.transposed else grid.conv
    weight = taps_of(layer.kernel, layer.kernel_size)
    assert_equal(sites_of(out), sites)
    assert_rounded(out.F, grid.read(*dense(x.F, sites_of(x), weight), sites) + layer.bias, torch.float64, 256)


def assert_goes_down_and_up(ts, x, size, stride, anchor, sites, **options):
    down = ts.nn.Conv3d(3, 4, size, stride, bias=True, **options).double()
    options.pop("padding", None)  # a transposed layer takes the forward layer's
    up = ts.nn.Conv3d(4, 2, size, stride, bias=True, transposed=True, **options).double()
    coarse = down(x)
    assert coarse.s == tuple(own * step for own, step in zip(x.s, triple(stride), strict=True))
    assert_is_dense_conv(down, x, coarse, anchor, sites_of(x) if stride == 1 else sites)
    fine = up(coarse)
    assert (fine.s, fine.spatial_range) == (x.s, x.spatial_range)
    assert_is_dense_conv(up, coarse, fine, anchor, sites_of(x))
    return coarse


@pytest.mark.parametrize("case", ["k333_s111", "k222_s111", "k222_s222", "k313_s111", "k444_s111"])
def test_legacy_gives_what_torchsparse_2_0_recorded(device, case):
    with np.load(Path(__file__).with_name("torchsparse_legacy.npz")) as file:
        golden = {name.removeprefix(f"{case}/"): torch.from_numpy(file[name]) for name in file}
    size, stride = (tuple(map(int, part[1:])) for part in case.split("_"))
    conv3d = torchsparse_legacy.nn.functional.conv3d
    x = torchsparse_legacy.SparseTensor(golden["feats"], golden["coords"]).to(device)
    down = conv3d(x, golden["kernel"].to(device), size, stride=stride)
    up = conv3d(down, golden["up_kernel"].to(device), size, stride=stride, transposed=True)
    assert_equal(down.C, golden["out_coords"])
    assert_equal(up.C, golden["coords"])
    torch.testing.assert_close(down.F.cpu(), golden["out_feats"])
    torch.testing.assert_close(up.F.cpu(), golden["up_feats"])


@pytest.mark.parametrize("tensor_stride", [1, (2, 4, 1)], ids=str)
@pytest.mark.parametrize(("size", "stride"), SHAPES, ids=str)
def test_legacy(size, stride, tensor_stride):
    x = random_tensor(torchsparse_legacy, stride=tensor_stride, dtype=torch.float64)
    sites, anchor = floored(sites_of(x), stride), centre(size)
    if not tiles(size, stride):
        least = sites_of(x)[:, 1:].amin(0)
        above = lambda site: (torch.tensor(site) * torch.tensor(stride) >= least).all()  # noqa: E731
        sites = reached(sites_of(x), size, stride, lambda tap, axis: tap - anchor[axis], above)
    out = assert_goes_down_and_up(torchsparse_legacy, x, size, stride, anchor, sites)
    if stride != 1:
        assert_equal(torchsparse_legacy.nn.functional.spdownsample(x.C, stride, size, x.s), out.C)


@pytest.mark.parametrize("config", [None, HASHMAP, MINKOWSKI], ids=["default", "hashmap", "minkowski"])
@pytest.mark.parametrize(("padding", "spatial_range"), [(0, None), (1, None), (1, (2, 7, 6, 8))], ids=str)
@pytest.mark.parametrize(("size", "stride"), SHAPES, ids=str)
def test_2_1(size, stride, padding, spatial_range, config):
    x = random_tensor(torchsparse, dtype=torch.float64)
    axes = list(zip(triple(size), triple(stride), strict=True))
    pads = [(k - 1) // 2 if k % 2 and s == 1 else padding for k, s in axes]
    out_range, low, end = None, [-math.inf] * 3, [math.inf] * 3
    if spatial_range:
        x = torchsparse.SparseTensor(x.F, x.C - x.C.amin(0), spatial_range=spatial_range)
        end = [(r + 2 * p - k) // s + 1 for r, p, (k, s) in zip(spatial_range[1:], pads, axes, strict=True)]
        out_range, low = spatial_range if stride == 1 else (2, *end), [0] * 3

    if config is MINKOWSKI or (config and tiles(size, stride)):
        sites = floored(x.C, stride)
    else:
        inside = lambda site: all(a <= c < b for a, c, b in zip(low, site, end, strict=True))  # noqa: E731
        sites = reached(x.C, size, stride, lambda tap, axis: pads[axis] - tap, inside)
    anchor = pads if stride != 1 else centre(size) if math.prod(triple(size)) % 2 else 0
    anchor = centre(size) if config else anchor
    out = assert_goes_down_and_up(torchsparse, x, size, stride, anchor, sites, padding=padding, config=config)
    assert out.spatial_range == out_range
    if config and stride != 1:
        mode = config.get("downsample_mode", "spconv")
        assert_equal(functional.spdownsample(x.C, stride, size, pads, out_range, mode), out.C)


def test_negative_sites_can_be_kept_in_spite_of_a_range():
    x = torchsparse.SparseTensor(
        torch.ones(2, 1), torch.tensor([[0, -3, 0, 0], [0, 1, 0, 0]]), 1, (1, 4, 4, 4)
    )
    assert torchsparse.nn.Conv3d(1, 1, 2, 2)(x).C[:, 1].tolist() == [0]
    torchsparse.tensor.set_allow_negative_coordinates(True)
    assert torchsparse.nn.Conv3d(1, 1, 2, 2)(x).C[:, 1].tolist() == [-2, 0]


@pytest.mark.parametrize("size", [2, 3])
def test_generative_is_the_adjoint_and_enlarges_the_range(size):
    coords = torch.tensor([[0, 3, 3, 3], [0, 0, 0, 0], [0, 1, 0, 0]], dtype=torch.int32)
    x = torchsparse.SparseTensor(torch.randn(3, 2).double(), coords, 2, (1, 4, 4, 4))
    options = {"bias": True, "transposed": True, "generative": True}
    layer = torchsparse.nn.Conv3d(2, 3, size, 2, config=HASHMAP, **options).double()
    doubled = coords * torch.tensor([1, 2, 2, 2])
    sites = reached(doubled, size, 1, lambda tap, _: tap - (size - 1) // 2, lambda site: min(site) >= 0)
    out = layer(x)
    assert (out.s, out.spatial_range) == ((1, 1, 1), (1, 8, 8, 8))
    assert [0, 7, 7, 7] in out.C.tolist()
    assert_is_dense_conv(layer, x, out, centre(size), sites)

    with pytest.raises(ValueError, match="kmap_mode='hashmap'"):
        torchsparse.nn.Conv3d(2, 3, size, 2, **options)(x)
    with pytest.raises(AssertionError, match="spatial_range"):
        layer(torchsparse.SparseTensor(x.F, x.C, 2))


def test_a_layers_config_beats_the_global_one():
    x, layer = random_tensor(torchsparse), torchsparse.nn.Conv3d(3, 2, 4)
    results = {}
    for mode in ("hashmap", "hashmap_on_the_fly"):
        results[mode] = functional.conv3d(x, layer.kernel, 4, config={"kmap_mode": mode}).F
    config = functional.conv_config.get_default_conv_config(conv_mode=functional.get_conv_mode())
    config.kmap_mode, config["dataflow"] = "hashmap", functional.Dataflow.GatherScatter
    functional.conv_config.set_global_conv_config(copy.deepcopy(config))
    assert functional.get_global_conv_config() == config
    assert_equal(layer(x).F, results["hashmap"])
    own = functional.get_default_conv_config()
    assert_equal(functional.conv3d(x, layer.kernel, 4, config=own).F, results["hashmap_on_the_fly"])
    for wrong in ({"kmap_mode": "grid"}, {"kmap_mod": "hashmap"}):
        with pytest.raises(ValueError, match="kmap_mod"):
            functional.set_global_conv_config(wrong)


def test_stored_modes_warn_only_where_they_would_matter():
    x, shifted = random_tensor(torchsparse), torchsparse.nn.Conv3d(3, 2, 4)
    before = shifted(x).F
    functional.set_kmap_mode("hashmap")
    functional.set_conv_mode(2)
    assert (functional.get_kmap_mode(), functional.get_conv_mode()) == ("hashmap", functional.ConvMode.mode2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for size, stride, padding in [(3, 1, 0), (2, 2, 0), (3, 2, 1)]:
            torchsparse.nn.Conv3d(3, 2, size, stride, padding)(x)
    with pytest.warns(UserWarning, match="set_kmap_mode"):
        assert_equal(shifted(x).F, before)
    functional.set_downsample_mode("minkowski")
    with pytest.warns(UserWarning, match="set_downsample_mode"):
        torchsparse.nn.Conv3d(3, 2, 3, 2, 1)(x)
    with pytest.raises(AssertionError, match="grid"):
        functional.set_kmap_mode("grid")


@both_dialects
def test_dilation_is_ignored_with_a_warning(ts):
    x, kernel = random_tensor(ts), torch.randn(27, 3, 2)
    with pytest.warns(UserWarning, match="dilation=2 is ignored"):
        dilated = ts.nn.functional.conv3d(x, kernel, 3, dilation=2)
    assert_equal(dilated.F, ts.nn.functional.conv3d(x, kernel, 3).F)


@both_dialects
def test_parameters(ts):
    strided = ts.nn.Conv3d(4, 6, 1, 2)
    assert strided.kernel.shape == ((1, 4, 6) if ts is torchsparse else (4, 6))
    for shape in [(4, 6), (1, 4, 6)]:
        strided.load_state_dict({"kernel": torch.arange(24.0).view(shape)})
        assert strided.kernel.flatten().tolist() == list(range(24))
    assert ts.nn.Conv3d(4, 6, 1).kernel.shape == (4, 6)
    for transposed, fan in [(False, 27 * 4), (True, 27 * 64)]:
        layer = ts.nn.Conv3d(4, 64, transposed=transposed)
        assert (layer.kernel.shape, layer.kernel_volume, layer.bias) == ((27, 4, 64), 27, None)
        assert 0.99 < layer.kernel.abs().max() * math.sqrt(fan) <= 1


@both_dialects
def test_gradients_reach_a_sliced_kernel(ts):
    x = random_tensor(ts, 20, 2, side=3, dtype=torch.float64)

    def run(feats, kernel):
        x.F = feats
        down = ts.nn.functional.conv3d(x, kernel[:, :2, 1:], 3, stride=2)
        return ts.nn.functional.conv3d(down, kernel[:, 1:, :1], 3, stride=2, transposed=True).F

    inputs = x.F.clone().requires_grad_(), torch.randn(27, 3, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


@both_dialects
def test_upsampling_state_travels_in_the_caches(ts):
    x, up = random_tensor(ts), ts.nn.Conv3d(3, 2, 3, 2, transposed=True)
    coarse = ts.nn.Conv3d(3, 3, 3, 2, **({"padding": 1} if ts is torchsparse else {}))(x)
    fresh = ts.SparseTensor(coarse.F, coarse.C.clone(), coarse.s)
    with pytest.raises(ValueError, match=r"needs the coordinates at stride \(1, 1, 1\)"):
        up(fresh)
    if ts is torchsparse:
        fresh._caches = coarse._caches
    else:
        fresh.cmaps, fresh.kmaps = coarse.cmaps, coarse.kmaps
    coarse.F = fresh.F = coarse.F.detach()
    for same in (fresh, copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh))):
        assert_equal(up(same).C, x.C)
        assert_equal(up(same).F, up(coarse).F)


@both_dialects
def test_a_transposed_layer_builds_a_map_that_no_layer_left(ts):
    x = random_tensor(ts, dtype=torch.float64)
    up = ts.nn.Conv3d(3, 2, 3, 2, bias=True, transposed=True).double()
    anchor = 0 if ts is torchsparse else 1
    coarse = ts.nn.Conv3d(3, 3, 2, 2).double()(x)
    assert_is_dense_conv(up, coarse, up(coarse), anchor, sites_of(x))
    fresh = ts.SparseTensor(coarse.F, coarse.C, 2)
    (fresh._caches if ts is torchsparse else fresh).cmaps.setdefault((1, 1, 1), x.C[:9])
    assert_is_dense_conv(up, fresh, up(fresh), anchor, sites_of(x)[:9])


@both_dialects
def test_editing_the_input_afterwards_does_not_move_the_upsampled_rows(ts):
    x = random_tensor(ts)
    before, coarse = x.C.clone(), ts.nn.Conv3d(3, 3, 2, 2)(x)
    x.C += 1
    assert_equal(ts.nn.Conv3d(3, 3, 2, 2, transposed=True)(coarse).C, before)


def test_one_global_cache_serves_one_cloud_after_another():
    cache = torchsparse.utils.tensor_cache
    layers = torch.nn.Sequential(*(torchsparse.nn.Conv3d(3, 3, 2, 2, transposed=up) for up in (False, True)))
    inputs = [random_tensor(torchsparse, rows) for rows in (30, 50)]
    cache.set_tensor_cache_mode(cache.TensorCacheMode.GLOBAL_TENSOR_CACHE)
    try:
        first, second = (torchsparse.SparseTensor(x.F, x.C) for x in inputs)
        assert first._caches is second._caches
        assert_equal(layers(first).F, layers(inputs[0]).F)
        assert_equal(layers(second).F, layers(inputs[1]).F)
        cache.clear_global_tensor_cache()
        assert not torchsparse.SparseTensor(first.F, first.C)._caches.cmaps
    finally:
        cache.set_tensor_cache_mode(cache.TensorCacheMode.SEPARATE_TENSOR_CACHE)


@both_dialects
def test_maps_are_built_once_and_freed_without_the_collector(ts, monkeypatch):
    x, net = random_tensor(ts), ts.backbones.SparseResUNet(2, [2, 2], [2, 2], in_channels=3)
    built, build = [], Sites._build_map
    monkeypatch.setattr(Sites, "_build_map", lambda s, *a: built.append(weakref.ref(s)) or build(s, *a))
    gc.disable()
    try:
        out = net(x)
        assert len(built) == 3 + 2  # within each binding, and down; the way up is the same map reversed
        del x, out
        assert not any(sites() for sites in built)
    finally:
        gc.enable()


def test_the_version_counter_vouches_only_for_an_untouched_tensor():
    """Accelerators rely on it, to reuse a map without comparing coordinates."""
    coords = voxel_coords(9)
    binding = CoordsBinding(coords, CoordsFormat())
    assert binding._is_untouched(coords)
    assert not binding._is_untouched(coords.clone())
    coords[:, 1:] *= 2
    assert not binding._is_untouched(coords)
    with torch.inference_mode():
        uncounted = voxel_coords(9)
        binding = CoordsBinding(uncounted, CoordsFormat())
        assert not binding._is_untouched(uncounted)
        coarse = binding.after_stride((2, 2, 2), binding.sites.downsampled((2, 2, 2)))
        assert coarse._is_untouched(coarse.coords())


@both_dialects
def test_a_tensor_trains_after_inference_mode(ts):
    x, net = random_tensor(ts), ts.backbones.SparseResUNet(2, [2], [2], in_channels=3).eval()
    with torch.inference_mode():
        expected = net(x)[-1].F
    out = net(x)[-1].F
    out.sum().backward()
    assert_equal(out, expected)


@both_dialects
def test_empty_input(ts):
    x = random_tensor(ts, 0)
    for size, stride in [(3, 1), (2, 2), (3, 2), (1, 1)]:
        down, up = (ts.nn.Conv3d(3, 3, size, stride, transposed=flag) for flag in (False, True))
        out = up(down(x))
        out.F.sum().backward()
        assert (out.F.shape, out.C.shape) == ((0, 3), (0, 4))
        assert not down.kernel.grad.any()


@both_dialects
def test_bad_input(ts):
    x, layer = random_tensor(ts), ts.nn.Conv3d(3, 2)
    other = torchsparse_legacy if ts is torchsparse else torchsparse
    with pytest.raises(TypeError, match=f"input must be from {ts.__name__}.tensor"):
        layer(random_tensor(other))
    with pytest.raises(TypeError, match="coords must have one of the dtypes"):
        layer(ts.SparseTensor(x.F, x.C.float()))
    with pytest.raises(ValueError, match=r"coords must have shape \[80, 4\], got \[79, 4\]"):
        layer(ts.SparseTensor(x.F, x.C[1:]))
    with pytest.raises(ValueError, match=r"weight must have shape \[8, Cin, Cout\]"):
        ts.nn.functional.conv3d(x, layer.kernel, 2)
    with pytest.raises(ValueError, match="stride must divide"):
        ts.nn.Conv3d(3, 2, 2, 2, transposed=True)(x)
    if ts is torchsparse_legacy:
        with pytest.raises(ValueError, match="multiples of the stride"):
            layer(ts.SparseTensor(x.F, written(ts, sites_of(x)), 2))
    else:
        with pytest.raises(ValueError, match="too small"):
            ts.nn.Conv3d(3, 2, 3, 2)(ts.SparseTensor(x.F, x.C, spatial_range=(2, 9, 2, 9)))


def test_an_accelerator_notices_uncounted_edits_without_a_sync(monkeypatch):
    class OnAccelerator(torch.Tensor):
        is_cpu = False

    coords, native = voxel_coords(9), CoordsFormat()
    binding = CoordsBinding(coords, native)
    coords = coords.as_subclass(OnAccelerator)
    assert binding.matches(coords, native)
    with monkeypatch.context() as patch:
        patch.delattr(torch, "equal")  # which would wait for the device
        assert binding.matches(coords, native)
        coords.data[3, 1] += 1
        with pytest.raises(RuntimeError, match=r"edited through \.data"):
            binding.matches(coords, native)
    coords.data = voxel_coords(5)
    assert not binding.matches(coords, native)
