"""A real GPU, where there is one, with the emulator's interface."""

from contextlib import contextmanager

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from emulator import Gpu, Launch, short_names

REAL_GPU = [pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []


@contextmanager
def real_gpu(multiprocessors=None):
    """Launches are known once the block ends, and by name alone. The GPU keeps its own multiprocessors."""
    gpu = Gpu(device=torch.device("cuda", 0))
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        yield gpu
        torch.cuda.synchronize()
    ours = "\n".join(event.name for event in profiler.events() if "pk::gpu::" in event.name)
    gpu.launches += [Launch(name, None, None, None) for name in short_names(ours)]
