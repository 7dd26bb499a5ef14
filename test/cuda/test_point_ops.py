"""What is particular to the GPU's point ops: the choice of kernel, syncs, asserts and the order of sums."""

import pytest
import torch
from torch.utils._pytree import tree_map

import points_kernels as pk
from emulator import ORDERS, emulated
from points_kernels.sparse import Conv3d, SparseTensor
from support import oracles
from support.clouds import KINDS, assert_equal, batch_of


@pytest.mark.parametrize("kind", KINDS)
def test_sampling_large_clouds_by_pruning(device, kind):
    sizes = [9000, 0, 35, 17_000]
    xyz = KINDS[kind](sum(sizes))
    first_rows = torch.tensor([0, *sizes]).cumsum(0)
    picks = [oracles.furthest_point_sample(cloud, 30, 7) for cloud in xyz.split(sizes)]
    expected = torch.cat(
        [torch.where(p < 0, -1, p + first) for p, first in zip(picks, first_rows, strict=False)]
    )
    assert_equal(
        pk.furthest_point_sample(xyz.to(device), 30, batch=batch_of(sizes).to(device), start=7), expected
    )


def test_sampling_with_more_groups_than_a_warp_has_lanes(on_gpu):
    xyz = torch.rand(33 * 16384 + 5, 3)
    with on_gpu() as gpu:
        picks = pk.furthest_point_sample(xyz.to(gpu.device), 4)
    assert gpu.launched("sample_pruned_kernel")
    assert_equal(picks, oracles.furthest_point_sample(xyz, 4))


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_tree_over_packed_clouds(on_gpu, kind):
    batch_x, batch_y = batch_of([20, 3000, 1, 0, 33, 66_000]), batch_of([3, 5, 2, 2, 3, 15])
    x = KINDS[kind](len(batch_x))
    y, batches = x[torch.randint(len(x), batch_y.shape)], {"batch_x": batch_x, "batch_y": batch_y}
    with on_gpu() as gpu:
        clouds, moved = tree_map(lambda tensor: tensor.to(gpu.device), ((x, y), batches))
        nearest, lowest = pk.knn(*clouds, 7, **moved), pk.ball_query(0.2, 9, *clouds, **moved)
    assert gpu.launched("search_list_kernel<.*Tree") and not gpu.launched("Scan")
    exactly = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(tuple(nearest), oracles.search(x, y, 7, **batches), **exactly)
    torch.testing.assert_close(tuple(lowest), oracles.search(x, y, 9, 0.2, False, **batches), **exactly)


@pytest.mark.parametrize("kind", ["random", "line", "outlier", "coincident"])
def test_search_work_grows_far_slower_than_the_cloud(kind):
    def reads(points):
        x = KINDS[kind](points)
        with emulated(multiprocessors=1) as gpu:
            pk.knn(x, x[:70], 8)
        return next(launch.bytes_read for launch in gpu.launches if "search_list" in launch.kernel)

    assert reads(64_000) < 2 * reads(4000)


def test_sampling_work_per_pick_is_a_small_share_of_the_cloud():
    xyz = torch.rand(30_000, 3)

    def reads(picks):
        with emulated() as gpu:
            pk.furthest_point_sample(xyz, picks)
        return gpu.launches[-1].bytes_read

    assert (reads(300) - reads(200)) / 100 < (reads(2) - reads(1)) / 3


def test_fixed_size_ops_never_sync():
    x, batch = torch.rand(9000, 3), batch_of([600, 8400])
    features = torch.rand(9000, 4, requires_grad=True)
    with emulated() as gpu:
        picks = pk.furthest_point_sample(x, 16, batch=batch, batch_size=2)
        centres, batches = x[picks], {"batch_x": batch, "batch_y": batch[picks]}
        groups = pk.grouping_operation(features, pk.ball_query(0.1, 8, x, centres, **batches).idx)
        carried = pk.knn_interpolate(features, x, centres, **batches) + pk.gather_operation(features, picks)
        pk.scatter(carried + groups.sum(1), batch[picks], 2, "max").sum().backward()
    assert gpu.launches and gpu.syncs == 0


def test_sparse_ops_sync_only_for_sizes_and_validation():
    with emulated() as gpu:
        coords = pk.voxelize(torch.rand(300, 3), 0.2).coords
        assert gpu.syncs == 2  # the box, and the number of voxels
        x, conv = SparseTensor(torch.rand(len(coords), 2), coords), Conv3d(2, 2)
        conv(conv(x)).feats.sum().backward()
        assert gpu.syncs == 2  # Python reads the box, and a small kernel's pairs go uncounted
        coarse = Conv3d(2, 2, 2, 2)(x)
        assert gpu.syncs == 3  # the number of sites
        large = Conv3d(2, 2, 5)
        large(large(coarse)).feats.sum().backward()
        assert gpu.syncs == 4  # the number of pairs, once for both layers


@pytest.mark.parametrize("deterministic", [False, True])
def test_only_deterministic_mode_makes_gradients_independent_of_thread_order(deterministic):
    features, idx, grad = (
        torch.zeros(3, 4, requires_grad=True),
        torch.randint(3, (500, 2)),
        torch.randn(500, 2, 4),
    )
    torch.use_deterministic_algorithms(deterministic)
    try:
        results = []
        for order in ORDERS:
            with emulated(order) as gpu:
                results += torch.autograd.grad(pk.grouping_operation(features, idx), features, grad)
    finally:
        torch.use_deterministic_algorithms(False)
    assert gpu.launched("spread_deterministic" if deterministic else "spread_atomic")
    assert all(torch.equal(results[0], other) for other in results) == deterministic


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_gradients_are_added_in_float32(device, dtype):
    features = torch.zeros(2, 1, dtype=dtype, device=device, requires_grad=True)
    pk.gather_operation(features, torch.ones(4096, dtype=torch.int64, device=device)).sum().backward()
    assert features.grad.tolist() == [[0], [4096]]


@pytest.mark.parametrize("route", ["atomic", "staged", "deterministic"])
def test_a_gradient_that_many_rows_share_does_not_drift(on_gpu, route):
    """A plain running sum would be off by 1 part in 400."""
    shape, idx = (1, 3, 2) if route == "staged" else (2, 3), torch.zeros(500, 500, dtype=torch.int64)
    terms = torch.tensor([0.1, -1 / 3, torch.inf])
    torch.use_deterministic_algorithms(route == "deterministic")
    try:
        with on_gpu() as gpu:
            features = torch.zeros(shape, device=gpu.device, requires_grad=True)
            groups = pk.grouping_operation(features, idx.expand(*shape[:-2], -1, -1).to(gpu.device))
            (groups.movedim(1 if route == "staged" else 2, -1) * terms.to(gpu.device)).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert gpu.launched(f"spread_{route}")
    sums = features.grad[0, :, 0] if route == "staged" else features.grad[0]
    torch.testing.assert_close(sums.cpu(), terms * idx.numel(), rtol=3e-5, atol=0)


def test_float32_atomics_flush_subnormals(on_gpu):
    """On hardware, this holds the emulator's model to account."""
    grad = torch.tensor([[2.0**-127], [2.0**-126]])
    with on_gpu() as gpu:
        features = torch.zeros(2, 1, device=gpu.device, requires_grad=True)
        pk.gather_operation(features, torch.arange(2, device=gpu.device)).backward(grad.to(gpu.device))
    assert features.grad.flatten().tolist() == [0, 2.0**-126]


def test_no_scatter_thread_walks_a_crowded_group_member_by_member():
    rows = 30_000
    features, index = torch.ones(rows, 1), (torch.randperm(rows) - rows // 2).clamp(min=0)
    with emulated() as gpu:
        sums = pk.scatter(features, index.where(index == 0, -1), rows // 2, "sum")
    assert sums[0] == rows // 2 + 1 and sums[1:].count_nonzero() == 0
    # Every group reads its two bounds. What remains is the one thread that has any members.
    assert gpu.launches[-1].bytes_read - 16 * (rows // 2) < 12 * 150


@pytest.mark.parametrize("offset", [1, 2, 4])
def test_gathering_rows_that_start_off_a_vector_boundary(device, offset):
    storage, idx = torch.randn(offset + 80).half(), torch.randint(-1, 10, (25,))
    features = storage.to(device)[offset:].view(10, 8)
    assert_equal(pk.gather_operation(features, idx.to(device)), oracles.group(features.cpu(), idx))


X, IDS, IDX = torch.rand(6, 3), batch_of([3, 3]), torch.tensor([[0, 6]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.grouping_operation(X, IDX), "an index must be -1 or one of the rows"),
        (lambda: pk.gather_operation(X, -IDX[0]), "an index must be -1 or one of the rows"),
        (lambda: pk.three_interpolate(X, IDX, IDX.float()), "an index must be -1 or one of the rows"),
        (lambda: pk.scatter(X, IDS, 1), "an index must be -1 or one of the rows"),
        (lambda: pk.knn(X, X, 1, batch_x=IDS.flip(0), batch_y=IDS), "must ascend"),
        (lambda: pk.knn(X, X, 1, batch_x=IDS), "only one of a search's two batch vectors"),
        (lambda: pk.voxelize(X, 1, batch=IDS - 1), "must not be negative"),
        (lambda: pk.voxelize(X, 1, batch=IDS << 31), "past int32"),
        (lambda: pk.furthest_point_sample(X, 1, batch=IDS, batch_size=1), "past batch_size"),
        (lambda: pk.furthest_point_sample(X, 4, batch=IDS), "npoint must be at most"),
        (lambda: pk.furthest_point_sample(X, 1, start=6), "start must be one of"),
    ],
)
def test_bad_contents_are_device_asserts(call, message):
    with emulated(), pytest.raises(RuntimeError, match=f"device assert: .*{message}"):
        call()


def test_a_dense_cloud_too_small_to_sample_is_refused_on_the_host():
    with emulated(), pytest.raises(ValueError, match="npoint must be at most the 6 points"):
        pk.furthest_point_sample(X[None], 7)
