"""What is particular to the GPU's convolution: tensor cores, splits, plans and memory."""

import pytest
import torch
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
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2), (5, 3)])
def test_kernel_maps_equal_the_cpus(on_gpu, size, stride, transposed):
    coords = voxel_coords(300)[torch.randint(300, (400,))]
    expected = pairs_of(coords, size, stride, transposed)
    with on_gpu() as gpu:
        actual = pairs_of(coords.to(gpu.device), size, stride, transposed)
    assert gpu.launched("write_pairs_kernel" if transposed or size > 3 else "list_pairs_kernel")
    used = int(actual.tap_starts[-1])
    found = actual.sources[:used], actual.targets[:used], *actual[2:5]
    torch.testing.assert_close(found, expected[:5], rtol=0, atol=0, check_device=False)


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
