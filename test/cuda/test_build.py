"""What nvcc made of the sources, read from the built library."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import points_kernels
from emulator import all_kernels, short_names
from points_kernels import _C
from support.native_build import ROOT
from support.toolkit import KERNEL_LIBRARY, program, require


def architectures():
    built = require(_C.build_info()["cuda_architectures"], "a build with nvcc")
    return [name for name in built if name.startswith("sm_")]


@functools.cache
def machine_code(architecture):
    """Each kernel's instructions, by its name as the emulator gives it."""
    path = f"{program('nvdisasm').parent}{os.pathsep}{os.environ['PATH']}"
    command = [program("cuobjdump"), "-sass", "-arch", architecture, KERNEL_LIBRARY]
    parts = re.split(r"Function : (\S+)", subprocess.check_output(command, text=True, env={"PATH": path}))
    names = subprocess.check_output(["c++filt"], input="\n".join(parts[1::2]), text=True)
    opcodes = (set(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)", code)) for code in parts[2::2])
    return dict(zip(short_names(names), opcodes, strict=True))


def having(architecture, opcode):
    return {
        name for name, code in machine_code(architecture).items() if any(re.match(opcode, op) for op in code)
    }


def named(pattern):
    found = {name for name in all_kernels() if re.search(pattern, name)}
    assert found
    return found


@pytest.mark.full
def test_the_library_holds_the_kernels_that_are_emulated():
    for architecture in architectures():
        assert set(machine_code(architecture)) == all_kernels()


@pytest.mark.full
def test_no_kernel_spills_registers_or_uses_local_memory():
    for architecture in architectures():
        assert having(architecture, "STL|LDL") == set(), architecture


@pytest.mark.full
def test_distances_use_no_fused_multiply_add():
    for architecture in architectures():
        assert having(architecture, "FFMA|DFMA") & named("^(search|sample)_") == set()


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "opcode"),
    [("Half", r"HMMA\.16816\.F32$"), ("BFloat16", r"HMMA\.16816\.F32\.BF16"), ("float", r"HMMA.*TF32")],
)
def test_convolution_runs_on_tensor_cores(dtype, opcode):
    kernels = named(rf"Tiling<{dtype}, .*, true> >")
    for architecture in require(
        [name for name in architectures() if name != "sm_75"], "a build for sm_80 or later"
    ):
        assert having(architecture, opcode) == kernels
        assert having(architecture, "LDGSTS") >= kernels


@pytest.mark.full
def test_host_code_cannot_read_device_memory(tmp_path):
    from torch.utils.cpp_extension import include_paths

    source = tmp_path / "peek.cu"
    source.write_text(
        '#include "runtime/device.cuh"\nint peek(pk::gpu::Ptr<int> values) { return values[0]; }\n'
    )
    folders = [f"-I{folder}" for folder in (ROOT / "cuda", ROOT / "include", *include_paths())]
    command = [program("nvcc"), "-std=c++20", "--expt-relaxed-constexpr", *folders, "-c", source]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0 and re.search(
        "calling a __device__ function.* from a __host__", result.stderr
    )


# A driver for CUDA 11, and the little of torch's CUDA build that a launch asks for.
OLD_DRIVER = """
int cuDriverGetVersion(int* version) { *version = 11000; return 0; }
int aoti_torch_create_device_guard(int device, void** guard) { *guard = 0; return 0; }
int aoti_torch_delete_device_guard(void* guard) { return 0; }
int aoti_torch_get_current_cuda_stream(int device, void** stream) { *stream = 0; return 0; }
"""


@pytest.mark.full
@pytest.mark.skipif(bool(torch.version.cuda), reason="torch would ask the driver first")
def test_with_an_old_driver_the_cpu_works_and_a_cuda_call_says_what_to_do(tmp_path):
    architectures()
    driver = tmp_path / "libcuda.so.1"
    compile_it = ["g++", "-xc", "-", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-o", driver]
    subprocess.run(compile_it, input=OLD_DRIVER, text=True, check=True)
    script = """
import torch, points_kernels
codes, cells = torch.ops.points_kernels.curve_codes.default, torch.ones(1, 3, dtype=torch.int64)
print(codes(cells, False, 1).item())
codes.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), cells, False, 1)
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"LD_PRELOAD": str(driver)},
        capture_output=True,
        text=True,
    )
    assert result.stdout == "7\n", result.stderr
    assert re.search("RuntimeError: .*version is insufficient.*Update the driver", result.stderr)


def test_a_cpu_only_build_says_how_to_rebuild():
    """An extension with no kernels stands in, and the dispatcher is sent the CUDA key by hand."""
    script = """
import sys, types, torch
BUILD = {"cpu_isa": "baseline", "cuda_architectures": []}
sys.modules["points_kernels._C"] = types.SimpleNamespace(build_info=lambda: BUILD)
import points_kernels
cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
torch.ops.points_kernels.sort_sites.default.redispatch(cuda, torch.zeros(1, 4))
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(points_kernels.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    remedy = "FORCE_CUDA=1 pip install" if sys.platform == "linux" else "need Linux"
    assert re.search(f"RuntimeError: .*built for the CPU only.* {remedy}", result.stderr)
