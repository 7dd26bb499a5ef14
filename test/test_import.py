import subprocess
import sys
from pathlib import Path

import points_kernels as pk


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
