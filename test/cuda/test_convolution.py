"""What is particular to the GPU's convolution: tensor cores, splits, plans and memory."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import cross_entropy

from emulator import ORDERS, emulated
from points_kernels.compat import torchsparse
from points_kernels.models import SparseUNet
from points_kernels.ops.conv import sparse_conv
from points_kernels.sparse import Conv3d, ConvTranspose3d, SparseTensor, conv3d
from points_kernels.topology.kernel import BoxKernel
from points_kernels.topology.sites import Sites
from support.clouds import FLOATS, voxel_coords
from support.dense_reference import assert_matches_dense
from support.precision import allow_tf32

CUBE, CPU = (3, 1, 1, 1), torch.device("cpu")
TENSOR_CORES = r"Tiling<.*, true> >"


def pairs_of(coords, size=3, stride=1, transposed=False):
    kernel = BoxKernel((size,) * 3, (stride,) * 3, ((size - 1) // 2,) * 3, (1, 1, 1))
    sites = target = Sites.copy_of(coords)
    if transposed:
        target = sites.expanded(kernel, transposed=True)
    elif stride > 1:
        target = sites.downsampled(kernel.stride)
    return sites.kernel_map(target, kernel, transposed=transposed)


@pytest.mark.filterwarnings("ignore:.*duplicate coordinates")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2), (5, 3), (6, 2)])
def test_kernel_maps_equal_the_cpus(on_gpu, size, stride, transposed):
    coords = voxel_coords(300)[torch.randint(300, (400,))]
    expected = pairs_of(coords, size, stride, transposed)
    with on_gpu() as gpu:
        actual = pairs_of(coords.to(gpu.device), size, stride, transposed)
    assert gpu.launched("write_pairs_kernel" if transposed or size > 5 else "list_pairs_kernel")
    used = int(actual.tap_starts[-1])
    found = actual.sources[:used], actual.targets[:used], *actual[2:5]
    torch.testing.assert_close(found, expected[:5], rtol=0, atol=0, check_device=False)


@pytest.mark.filterwarnings("ignore:.*duplicate coordinates")
@pytest.mark.parametrize("size", [(4, 4, 2), (5, 5, 5)], ids=str)
def test_links_from_a_window_equal_those_from_its_sorted_pairs(on_gpu, size):
    coords = voxel_coords(300, 7)[torch.randint(300, (400,))]
    with on_gpu() as gpu:
        sites = Sites.copy_of(coords.to(gpu.device))
        pairs = sites.kernel_map(sites, BoxKernel(size, (1, 1, 1), (2, 1, 3), (1, 1, 2)))
        assert torch.equal(pairs.plan, pairs._replace(plan=None).planned(backward=False).plan)
    assert gpu.launched("link_neighbours_kernel") and gpu.launched("list_links_kernel")


@pytest.mark.filterwarnings("ignore:.*duplicate coordinates")
def test_work_grows_in_proportion_to_the_rows_of_padding():
    def reads(rows):
        feats, coords = torch.ones(rows, 1, requires_grad=True), torch.zeros(rows, 4, dtype=torch.int32)
        with emulated() as gpu:
            down = Conv3d(1, 1, 2, 2)(Conv3d(1, 1)(SparseTensor(feats, coords)))
            ConvTranspose3d(1, 1, 2, 2)(down).feats.sum().backward()
        return sum(launch.bytes_read for launch in gpu.launches)

    assert reads(512) < 5 * reads(128)


@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("edge", [-(2**31), 2**31 - 4])
def test_a_window_that_reaches_past_int32_finds_the_cpus_pairs(on_gpu, axis, edge):
    coords = voxel_coords(60, 4)
    coords[:, axis] = (coords[:, axis].long() - coords[:, axis].min() + edge).int()
    expected = pairs_of(coords, 5)
    with on_gpu() as gpu:
        actual = pairs_of(coords.to(gpu.device), 5)
    torch.testing.assert_close(actual[:5], expected[:5], rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("size", "groups"), [(3, 1), (5, 1), (4, 2)])
@pytest.mark.parametrize("row_bytes", [8, 24])
def test_narrow_layers_share_a_step_among_several_taps(on_gpu, dtype, size, groups, row_bytes):
    channels = groups * row_bytes // dtype.itemsize, groups * 35
    with on_gpu() as gpu:
        geometry = size, 1, 1, 1
        assert_matches_dense(
            gpu.device, "plain", geometry, channels, groups, (dtype, dtype), voxel_coords(70, 5)
        )
    assert gpu.launched("conv_kernel<true") and gpu.launched("pad_groups_kernel")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("multiprocessors", "split"), [(2, False), (4, True)])
def test_deep_tiles(dtype, multiprocessors, split):
    channels = 384 // dtype.itemsize - 3, 200  # an odd number of steps, of which the last is not full
    with allow_tf32(), emulated(multiprocessors=multiprocessors) as gpu:
        geometry, coords = ((3, 3, 1), 1, (1, 1, 0), 1), voxel_coords(140, 6)
        assert_matches_dense(CPU, "plain", geometry, channels, 1, (dtype, dtype), coords, torch.float16)
    launches = [launch for launch in gpu.launches if "128, 128, 8" in launch.kernel]
    assert launches[0].blocks == (8 if split else 4)


@pytest.mark.parametrize("multiprocessors", [1, 3, 100])
@pytest.mark.parametrize(("channels", "groups"), [((3, 5), 1), ((8, 8), 1), ((5, 5), 5)], ids=str)
def test_long_taps_are_cut_into_slabs(multiprocessors, channels, groups):
    with emulated(multiprocessors=multiprocessors) as gpu:
        geometry = (3, 3, 1), 1, (1, 1, 0), (1, 20, 1)  # six of the taps have no pairs
        assert_matches_dense(CPU, "plain", geometry, channels, groups, coords=voxel_coords(1100, 12))
    assert gpu.launched("add_slabs_kernel")


@pytest.mark.parametrize(("size", "channels", "groups"), [(3, (5, 70), 1), (2, (80, 12), 2)], ids=str)
def test_under_autocast_a_step_packs_its_weights_once_and_keeps_none(on_gpu, size, channels, groups):
    coords, feats = voxel_coords(70, 4), torch.randn(70, channels[0]).bfloat16()
    weight = torch.randn(size, size, size, channels[0] // groups, channels[1])

    def step(weight):
        leaf = feats.to(weight.device, copy=True).requires_grad_()
        with torch.autocast(weight.device.type, torch.bfloat16):
            out = conv3d(SparseTensor(leaf, coords.to(weight.device)), weight, groups=groups).feats
        return out, *torch.autograd.grad(out, leaf, out.detach())

    with on_gpu() as gpu:
        weight = weight.to(gpu.device)
        step(weight)
        weight.data.mul_(-3)
        actual = step(weight)
    assert sum("pack_weights_kernel" in launch.kernel for launch in gpu.launches) == 2
    with on_gpu() as gpu:
        torch.testing.assert_close(actual, step(weight.bfloat16()), rtol=0, atol=0)


def test_saved_weights_that_a_hook_has_misaligned_are_packed_again(on_gpu):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    with on_gpu() as gpu:
        feats = torch.randn(50, 8, device=gpu.device).bfloat16().requires_grad_()
        x = SparseTensor(feats, voxel_coords(50, 4).to(gpu.device))
        weight, grads = torch.randn(3, 3, 3, 8, 8, device=gpu.device), []
        for unpack in (torch.clone, shifted):
            with saved_tensors_hooks(torch.clone, unpack), torch.autocast(gpu.device.type, torch.bfloat16):
                out = conv3d(x, weight).feats
            grads += torch.autograd.grad(out, feats, out.detach())
    assert torch.equal(*grads)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_256_channels(device, dtype):
    assert_matches_dense(device, "plain", (2, 1, 0, 1), (256, 256), 1, (dtype, dtype), voxel_coords(70, 4))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("channels", [(16, 40), (35, 70)], ids=str)
def test_a_gpu_without_tensor_core_instructions(dtype, channels):
    with allow_tf32(), emulated(architecture=75) as gpu:
        assert_matches_dense(CPU, "plain", CUBE, channels, 1, (dtype, dtype), voxel_coords(70, 4))
    assert gpu.launched("conv_kernel") and not gpu.launched(TENSOR_CORES)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("size", "channels"), [(3, (160, 24)), (4, (70, 9))], ids=str)
def test_few_tiles_split_the_reduction(on_gpu, dtype, size, channels):
    with on_gpu(multiprocessors=100) as gpu:
        assert_matches_dense(
            gpu.device, "plain", (size, 1, 1, 1), channels, 1, (dtype, dtype), voxel_coords(70, 4, 2)
        )
    assert gpu.launched("sum_splits_kernel")


def test_features_that_start_off_a_vector_boundary(device):
    storage, weight = (
        torch.randn(1 + 60 * 16, device=device).half(),
        torch.randn(3, 3, 3, 16, 8, device=device),
    )
    feats, coords = storage[1:].view(60, 16), voxel_coords(60, 4).to(device)
    shifted, aligned = (conv3d(SparseTensor(each, coords), weight).feats for each in (feats, feats.clone()))
    assert torch.equal(shifted, aligned)


def test_results_do_not_depend_on_thread_order():
    feats, weight = torch.randn(300, 8, requires_grad=True), torch.randn(3, 3, 3, 8, 8, requires_grad=True)
    coords, results = voxel_coords(300, 6), []
    for order in ORDERS:
        with emulated(order):
            out = conv3d(SparseTensor(feats, coords), weight).feats
            results.append((out, torch.autograd.grad(out, (feats, weight), out.detach())))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_a_large_kernel_needs_no_table_of_rows_by_taps():
    coords = voxel_coords(300, 60, 1)
    with emulated() as gpu:
        conv3d(SparseTensor(torch.ones(300, 2), coords), torch.ones(12, 12, 12, 2, 1))
        launches = [launch for launch in gpu.launches if "pack_weights" not in launch.kernel]
        pairs = pairs_of(coords, 12)
    assert sum(part.numel() for part in pairs if isinstance(part, torch.Tensor)) < 300 * 12**3 / 20
    assert max(launch.blocks * launch.threads for launch in launches) < 300 * 12**3 / 4


@pytest.mark.parametrize("value", [-5, 2**31 - 1])
@pytest.mark.parametrize("part", range(6))
@pytest.mark.parametrize("groups", [1, 4])
def test_a_broken_map_or_plan_is_a_device_assert(groups, part, value):
    feats, weight = torch.rand(40, 4), torch.rand(27, 4 // groups, 4, requires_grad=True)
    with emulated():
        pairs = pairs_of(voxel_coords(40, 3))
        broken = pairs._replace(
            **{"plan": None, pairs._fields[part]: pairs[part].index_fill(0, torch.tensor(1), value)}
        )
        with pytest.raises(RuntimeError, match=r"device assert: .*kernel map"):
            sparse_conv(feats, weight, None, broken, groups)
        if part < 5:
            with pytest.raises(RuntimeError, match=r"device assert: .*kernel map"):
                sparse_conv(feats, weight, None, broken._replace(plan=pairs.plan), groups).sum().backward()


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 2**-7)])
def test_a_unet_trains_with_the_cpus_losses(on_gpu, autocast, tolerance):
    coords, feats, labels = voxel_coords(150, 6), torch.randn(150, 3), torch.randint(4, (150,))

    def losses(device):
        torch.manual_seed(1)
        model = SparseUNet(3, 4, channels=(8, 16)).to(device)
        optimiser = torch.optim.SGD(model.parameters(), 0.3)
        for _ in range(4):
            optimiser.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = cross_entropy(model(SparseTensor(feats, coords).to(device)).float(), labels.to(device))
            loss.backward()
            optimiser.step()
            yield loss.item()

    expected = list(losses(CPU))
    with on_gpu() as gpu:
        assert list(losses(gpu.device)) == pytest.approx(expected, rel=tolerance)
    assert gpu.launched("weight_grad_kernel") and expected[-1] < 0.9 * expected[0]


def native_layers(device):
    x = SparseTensor(torch.rand(80, 2, requires_grad=True), voxel_coords(80, 4)).to(device)
    net = torch.nn.Sequential(Conv3d(2, 2), Conv3d(2, 2, 2, 2), ConvTranspose3d(2, 2, 2, 2)).to(device)
    return lambda: net(x).feats


def torchsparse_layers(device):
    x = torchsparse.SparseTensor(torch.rand(80, 2, requires_grad=True), voxel_coords(80, 4)).to(device)
    net = torch.nn.Sequential(torchsparse.nn.Conv3d(2, 2), torchsparse.nn.Conv3d(2, 2, 2, 2)).to(device)
    return lambda: net(x).feats


@pytest.mark.parametrize("evaluation", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layers", [native_layers, torchsparse_layers])
def test_a_map_built_in_evaluation_gains_its_backward_plan_once(on_gpu, layers, evaluation):
    with on_gpu() as gpu:
        forward = layers(gpu.device)
        with evaluation():
            forward()
        forward().sum().backward()
    assert gpu.launched("mask_key_kernel")
    with on_gpu() as gpu:
        forward().sum().backward()
    assert gpu.launched("weight_grad_kernel") and not gpu.launched("mask_key_kernel")
