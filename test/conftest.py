import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.cpu_kernels) for name in ("cpu-1-thread", "cpu-2-threads")]
)
def device(request):
    """Each back end in turn. Tests make their data on the CPU, and move it here to run an op."""
    before = torch.get_num_threads()
    torch.set_num_threads(1 if request.param == "cpu-1-thread" else 2)
    yield torch.device("cpu")
    torch.set_num_threads(before)
