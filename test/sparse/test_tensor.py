import copy
import gc
import io
import pickle
import weakref
from collections import Counter

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from points_kernels.sparse import Conv3d, ConvTranspose3d, SparseTensor, cat
from support import oracles
from support.clouds import assert_equal, voxel_coords


@pytest.fixture
def x():
    return SparseTensor(torch.randn(80, 2), voxel_coords(80))


class CountOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op.name()] += 1
        return op(*args, **(kwargs or {}))


def test_from_points_averages_features(device):
    points, feats = (
        torch.tensor([[0.1, 0, 0], [torch.nan, 0, 0], [-0.1, 0, 0], [0.4, 0, 0]]),
        torch.arange(4.0)[:, None],
    )
    x, inverse = SparseTensor.from_points(points.to(device), feats.to(device), 0.5)
    assert x.coords.tolist() == [[0, -1, 0, 0], [0, 0, 0, 0]]
    assert (x.feats.tolist(), inverse.tolist(), x.stride) == ([[2], [1.5]], [1, -1, 0, 1], (1, 1, 1))


@pytest.mark.parametrize("rows", [0, 1, 60])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_coalesce(device, rows, reduce):
    coords, feats = voxel_coords(9)[torch.randint(9, (rows,))], torch.randn(rows, 3)
    merged = SparseTensor(feats.to(device), coords.to(device), 2).coalesce(reduce)
    sites, inverse = coords.unique(dim=0, return_inverse=True)
    assert_equal(merged.coords, sites)
    torch.testing.assert_close(
        merged.feats.cpu(), oracles.scatter(feats, inverse, len(sites) + 1, reduce)[:-1]
    )
    assert merged.stride == (2, 2, 2)


def test_edits_to_coordinates_spoil_nothing():
    coords, feats, conv = voxel_coords(80), torch.randn(80, 2), Conv3d(2, 2)
    original, x = coords.clone(), SparseTensor(feats, coords)
    for exposed in (coords, x.coords, pytree.tree_leaves(x)[1]):
        exposed.zero_()
    assert_equal(x.coords, original)
    assert_equal(conv(x).feats, conv(SparseTensor(feats, original)).feats)
    with pytest.raises(AttributeError):
        x.feats = feats


@pytest.mark.parametrize("size", [1, 3])
def test_maps_built_in_inference_mode_serve_training(x, size):
    net = torch.nn.Sequential(Conv3d(2, 2, size), Conv3d(2, 2, 2, 2), ConvTranspose3d(2, 2, 2, 2))
    with torch.inference_mode():
        evaluated = net(x).feats
    trained = net(x).feats
    trained.sum().backward()
    assert_equal(trained, evaluated)


def test_each_map_is_built_once_per_geometry(x):
    same, dilated, down, up = (
        Conv3d(2, 2),
        Conv3d(2, 2, dilation=2),
        Conv3d(2, 2, 2, 2),
        ConvTranspose3d(2, 2, 2, 2),
    )
    with CountOps() as counter:
        for _ in range(2):
            same(up(down(dilated(same(x.to(torch.float64) + x)))))
    assert counter.calls["points_kernels::window_map"] == 3  # the way up is the way down, reversed


def test_maps_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        a, b = (SparseTensor(torch.randn(30, 2), voxel_coords(30)) for _ in range(2))
        onto, coarse = ConvTranspose3d(2, 2), Conv3d(2, 2, 2, 2)(Conv3d(2, 2)(a))
        results = [onto(a, b), onto(b, a), onto(a, a), ConvTranspose3d(2, 2, 2, 2)(coarse)]
        sets = [weakref.ref(tensor._sites) for tensor in (a, b, coarse)]
        del a, b, coarse, results
        assert [found() for found in sets] == [None] * 3
    finally:
        gc.enable()


def through_torch_save(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "round_trip",
    [
        through_torch_save,
        copy.deepcopy,
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: pytree.tree_map(torch.clone, t),
    ],
)
def test_copies_keep_stride_and_ancestors(x, round_trip):
    with torch.no_grad():
        coarse, up = Conv3d(2, 2, 2, (2, 1, 2))(x), ConvTranspose3d(2, 2, 2, (2, 1, 2))
    restored = round_trip(coarse)
    assert restored.stride == (2, 1, 2)
    assert_equal(up(restored).coords, x.coords)
    assert_equal(up(restored).feats, up(coarse).feats)


def test_pickles_hold_no_maps_and_name_a_public_path(x):
    Conv3d(2, 2, 5)(x)
    assert set(x.__getstate__()) == {"version", "feats", "coords", "stride", "ancestors"}
    assert b"points_kernels.sparse\nSparseTensor" in pickle.dumps(x, protocol=2)


def test_a_newer_pickle_is_refused(x):
    with pytest.raises(ValueError, match="format version 1, got 2"):
        copy.copy(x).__setstate__({**x.__getstate__(), "version": 2})


def test_pinning_keeps_the_contents(x, monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: pinned.append(t.shape) or t.clone())
    assert_equal(x.pin_memory().coords, x.coords)
    assert pinned == [(80, 2), (80, 4)]


def test_arithmetic_and_cat_act_row_by_row(x):
    y = SparseTensor(torch.randn(80, 2), x.coords)
    assert_equal((2 * (x + y) - x * y).feats, 2 * (x.feats + y.feats) - x.feats * y.feats)
    assert_equal(cat([x, y, x]).feats, torch.cat([x.feats, y.feats, x.feats], 1))
    total, before = x, x.feats.clone()
    total += y
    assert_equal(x.feats, before)


F, C = torch.rand(2, 3), torch.tensor([[0, 0, 0, 0], [0, 1, 1, 1]])
X = SparseTensor(F, C)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SparseTensor(F, C[:, :3]), ValueError, r"coords must have shape \[2, 4\], got \[2, 3\]"),
        (lambda: SparseTensor(F[:1], C), ValueError, r"coords must have shape \[1, 4\], got \[2, 4\]"),
        (lambda: SparseTensor(F, C.float()), TypeError, "coords .* got torch.float32"),
        (lambda: SparseTensor(F.long(), C), TypeError, "feats .* got torch.int64"),
        (lambda: SparseTensor(F, C - 1), ValueError, "batch ids of at least 0, got -1"),
        (lambda: SparseTensor(F, C << 31), ValueError, "coords must fit int32, got 2147483648"),
        (lambda: SparseTensor(F, C << 21), ValueError, r"under 2\^62 cells"),
        (lambda: SparseTensor(F, C, 0), ValueError, "stride .* got 0"),
        (lambda: X.with_feats(F[:1]), ValueError, r"feats must have shape \[2, C\]"),
        (lambda: X.to(torch.int32), TypeError, "feats .* got torch.int32"),
        (lambda: X + SparseTensor(F, C.flip(0)), ValueError, "same coordinates"),
        (lambda: X + SparseTensor(F, C, 2), ValueError, "same stride"),
        (lambda: X + X.with_feats(F[:, :2]), ValueError, "same channels, got 3 and 2"),
        (lambda: cat([X, SparseTensor(F[:1], C[:1])]), ValueError, "cat: .* same coordinates"),
        (lambda: cat([X, F]), TypeError, r"cat: tensors\[1\] must be a SparseTensor"),
        (lambda: cat([]), ValueError, "cat: .* at least one"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_largest_box_has_one_cell_under_2_to_the_62():
    def spanning(x, y):
        coords = torch.tensor([[0, 0, 0, 0], [0, x - 1, y - 1, 0]]) - torch.tensor([0, 2**30, 2**30, 0])
        return SparseTensor(torch.ones(2, 1), coords.int())

    assert len(spanning(2**31 - 1, 2**31 + 1).coords) == 2
    with pytest.raises(ValueError, match=r"under 2\^62 cells, got 1 x 2147483648 x 2147483648 x 1"):
        spanning(2**31, 2**31)


def test_a_tree_map_cannot_round_the_coordinates(x):
    with pytest.raises(TypeError, match="coords must stay integers"):
        pytree.tree_map(torch.Tensor.half, x)
