"""The emulator catches each bug in planted.cu, whichever order the threads run in."""

import pytest
import torch

import points_kernels as pk
from emulator import ORDERS, emulated, emulated_ops

# In the order of planted.cu's enum, with what the emulator must say.
BUGS = {
    "missing barrier": "race on shared|uninitialised shared",
    "missing barrier before reuse": "race on shared",
    "missing syncwarp": "race on shared",
    "plain add": "race on global",
    "race between blocks": "race on global",
    "uninitialised shared": "uninitialised shared",
    "uninitialised global": "uninitialised global",
    "read past end": "read out of bounds",
    "write past end": "write out of bounds",
    "write past shared": "write out of bounds",
    "write to input": "write to an input",
    "misaligned": "misaligned",
    "divergent barrier": "different __syncthreads",
    "barrier after exit": "deadlock: 32 threads wait at __syncthreads",
    "lane leaves early": "deadlock: .* 31 wait for their warp",
    "mixed warp operations": "different warp operations",
    "short async wait": "uninitialised shared",
    "too much shared": "too much shared memory",
    "failed assert": "device assert: .*the planted assert",
    "huge block": "invalid block size",
    "empty grid": "invalid grid size",
    "wrong stream": "stream other than the current one",
    "no guard": "not guarded",
}
DYNAMIC_BUGS = {
    "missing barrier": "race on shared|uninitialised shared",
    "write past end": "write out of bounds",
    "over 48 KB unasked": "too much shared memory",
    "no size": "asked for no dynamic shared memory",
}
VALUES = torch.arange(128.0)
TOTALS = VALUES.view(2, 64).sum(0).flip(0).view(32, 2).flip(1).flatten()
planted = torch.ops.points_kernels_emulated


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("bug", BUGS)
def test_catches_the_bug_and_then_runs_the_right_kernel(order, bug):
    with emulated(order):
        with pytest.raises(RuntimeError, match=f"emulator: .*({BUGS[bug]})"):
            planted.planted_bug(VALUES, list(BUGS).index(bug) + 1)
        assert torch.equal(planted.planted_bug(VALUES, 0), TOTALS)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("bug", DYNAMIC_BUGS)
def test_checks_dynamic_shared_memory_too(order, bug):
    with emulated(order):
        with pytest.raises(RuntimeError, match=f"emulator: .*({DYNAMIC_BUGS[bug]})"):
            planted.planted_dynamic(VALUES[:64], list(DYNAMIC_BUGS).index(bug) + 1)
        assert torch.equal(planted.planted_dynamic(VALUES[:64], 0), VALUES[:64].flip(0))


def test_an_old_gpu_has_less_shared_memory():
    with emulated(architecture=75), pytest.raises(RuntimeError, match="too much shared memory for this GPU"):
        planted.planted_dynamic(VALUES[:64], 0)


def test_an_old_gpu_lacks_the_new_instructions():
    with emulated(architecture=75), pytest.raises(RuntimeError, match="needs sm_80"):
        planted.planted_bug(VALUES, 0)


def test_thread_orders_differ():
    turns = {}
    for order in ORDERS:
        with emulated(order):
            turns[order] = planted.planted_order(VALUES).tolist()
    assert turns["ascending"] == turns["descending"][::-1] == sorted(turns["shuffled"]) == list(range(128))
    assert turns["shuffled"] not in (turns["ascending"], turns["descending"])


def test_ops_are_routed_only_inside_the_context():
    x = torch.rand(10, 3)
    with emulated() as gpu:
        pk.knn(x, x, 2)
    launches = list(gpu.launches)
    pk.knn(x, x, 2)
    assert gpu.launched("search_list_kernel<float, Scan") and gpu.launches == launches


def test_every_op_has_a_cuda_kernel():
    """Otherwise a test under emulation could be comparing the CPU with itself."""
    names = [op.split("::") for op in torch._C._dispatch_get_all_op_names()]
    declared = {name for namespace, name in names if namespace == "points_kernels"}
    # The first takes CPU tensors on any device, and the second only calls `voxelize`.
    assert declared - emulated_ops() == {"grow_clusters", "mlp", "mlp_grad", "train_mlp", "voxelize_on_grid"}
