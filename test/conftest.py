import gc
import os
import zlib

import pytest
import torch

from emulator import ORDERS, emulated
from support.gpu_guard import pytest_runtest_protocol, wait_for_the_gpu  # noqa: F401
from support.hardware import REAL_GPU, real_gpu
from support.precision import allow_tf32
from support.systems import pytest_make_collect_report, pytest_runtest_makereport, pytest_runtest_setup  # noqa: F401

GPUS = ["emulated", *REAL_GPU]

# `make test` gives the widest instruction set two threads, and each narrower set one.
IS_NARROWED = "POINTS_KERNELS_CPU_ISA" in os.environ
USUAL, FULL = [pytest.mark.cpu_kernels], [pytest.mark.cpu_kernels, pytest.mark.full]
BACK_ENDS = [
    pytest.param("cpu-1-thread", marks=USUAL if IS_NARROWED else FULL),
    pytest.param("cpu-2-threads", marks=FULL if IS_NARROWED else USUAL),
    *GPUS,
]


def pytest_configure():
    """Imports and tracing make objects by the million, so the garbage collector should wait for more."""
    gc.set_threshold(50_000)


def pytest_ignore_collect(collection_path):
    """The helper modules have no doctests, and some need packages that their tests do not."""
    return (collection_path.suffix == ".py" and not collection_path.name.startswith("test_")) or None


def _is_left_to_test_full(item):
    """The rarer dtypes share their templates with the others, and `check` emulates all four."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    dtype = params.get("dtype")
    if "emulated" in (params.get("device"), params.get("on_gpu")):
        return dtype in (torch.bfloat16, torch.float64) or item.get_closest_marker("full_if_emulated")
    return IS_NARROWED and dtype is torch.float64


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    for item in filter(_is_left_to_test_full, items):
        item.add_marker(pytest.mark.full)


def pytest_collection_finish():
    """What exists by now lives to the end, so the garbage collector need not walk it again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """`torch.manual_seed` records a stack trace for each absent device, which outlasts most tests."""
    torch.default_generator.manual_seed(0)
    if REAL_GPU:
        torch.cuda.manual_seed_all(0)


@pytest.fixture(autouse=True)
def full_precision():
    """The tolerances are those of float32. A test of TF32 asks for that with `allow_tf32()`."""
    with allow_tf32(False):
        yield


@pytest.fixture
def two_threads():
    """So that a forked child has a pool to inherit, whatever OMP_NUM_THREADS says."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=BACK_ENDS)
def device(request):
    """Each back end in turn. Tests make their data on the CPU, and move it here to run an op."""
    if request.param == "cuda":
        yield torch.device("cuda", 0)
    elif request.param == "emulated":
        with emulated(ORDERS[zlib.crc32(request.node.name.encode()) % len(ORDERS)]):
            yield torch.device("cpu")
    else:
        before = torch.get_num_threads()
        torch.set_num_threads(1 if request.param == "cpu-1-thread" else 2)
        yield torch.device("cpu")
        torch.set_num_threads(before)


@pytest.fixture(params=GPUS)
def on_gpu(request):
    """For the CUDA kernels alone: `with on_gpu() as gpu` gives its `device`, and what it `launched`."""
    return real_gpu if request.param == "cuda" else emulated
