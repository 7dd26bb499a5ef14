import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import points_kernels as pk
from points_kernels.sparse import Conv3d, SparseTensor
from support import renamed_torch
from support.clouds import voxel_coords
from support.scripts import run_script


def test_importing_loads_no_extra_no_compiler_and_no_compatibility_layer():
    script = (
        "import sys, torch; old = set(sys.modules); import points_kernels; print(*set(sys.modules) - old)"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(pk.__file__).parents[1], text=True
    ).split()
    extras = "laspy", "plyfile", "pypcd4", "matplotlib", "onnx"
    unwanted = (*extras, "sympy", "torch._dynamo", "points_kernels.compat", "points_kernels.onnx")
    assert "points_kernels._C" in loaded and [name for name in loaded if name.startswith(unwanted)] == []


# Without one of these, the import warns, and the networks give what they gave.
WARNED_OF = [
    "torch._C._AutoDispatchBelowAutograd",
    "torch._C._any_requires_grad",
    "torch._C._are_functorch_transforms_active",
    "torch._C._TorchDispatchModeKey",
    "torch._C._get_dispatch_mode",
    "torch._C._get_fp32_precision_getter",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._dynamo.eval_frame._FrameAction",
    "torch._C._functorch.is_legacy_batchedtensor",
    "torch._C._functorch.set_single_level_autograd_function_allowed",
    "torch._assert_async",
    "torch.Tensor._version",
    "torch.autograd.Function._compiled_autograd_key",
    "torch.autograd.forward_ad._current_level",
    "torch.nn.modules.module._global_forward_hooks",
    "torch.utils._pytree.register_pytree_node",
]
NOT_MISSED = [
    "torch._C._is_tracing",
    "torch.autograd.function._SingleLevelFunction",
    "torch.nn.modules.batchnorm._BatchNorm",
]


def gradient():
    features = torch.rand(1, 2, 5, requires_grad=True)
    pk.gather_operation(features, torch.tensor([[1]])).sum().backward()


def tangent():
    with forward_ad.dual_level():
        pk.gather_operation(forward_ad.make_dual(*torch.rand(2, 1, 2, 5)), torch.tensor([[1]]))


def transformed_convolution():
    coords, conv = voxel_coords(9), Conv3d(2, 2)
    torch.func.grad(lambda feats: conv(SparseTensor(feats, coords)).feats.sum())(torch.rand(9, 2))


def tensors_for_record_stream():
    list(SparseTensor(torch.rand(9, 2), voxel_coords(9))._sites.tensors())


# Without one of these, one feature is refused when it is used.
NEEDED_BY = {
    "torch._C._after_autograd_keyset": gradient,
    "torch.autograd.forward_ad._set_fwd_grad_enabled": tangent,
    "torch._C._functorch.is_functorch_wrapped_tensor": transformed_convolution,
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack": transformed_convolution,
    "torch.utils._pytree.tree_leaves": tensors_for_record_stream,
}


@pytest.fixture(scope="module")
def usual_results():
    return renamed_torch.results()


def warnings_without(paths, folder, expected):
    run = run_script(renamed_torch.__file__, folder / "results.pt", *paths)
    assert run.returncode == 0, run.stderr
    torch.testing.assert_close(torch.load(folder / "results.pt"), expected)
    return run.stderr


def test_the_package_imports_and_trains_without_torchs_private_names(tmp_path, usual_results):
    printed = warnings_without([*WARNED_OF, *NOT_MISSED, *NEEDED_BY], tmp_path, usual_results)
    assert "ops and layers are slower, because a private part of torch has changed" in printed


@pytest.mark.full
@pytest.mark.parametrize("path", WARNED_OF)
def test_the_import_names_what_torch_lacks(path, tmp_path, usual_results):
    assert f"'{path.rpartition('.')[2]}'). Upgrade" in warnings_without([path], tmp_path, usual_results)


@pytest.mark.parametrize("path", NEEDED_BY)
def test_a_feature_names_what_torch_lacks_and_the_rest_works(path, monkeypatch):
    monkeypatch.delattr(path)
    with pytest.raises(NotImplementedError, match=f"cannot be used, .*{path.rpartition('.')[2]}.*Upgrade"):
        NEEDED_BY[path]()
    with torch.no_grad():
        assert pk.gather_operation(torch.tensor([[[5.0, 7.0]]]), torch.tensor([[1]]))[0].item() == 7
