"""Print the versions, the build and the devices in use."""

import argparse
import platform

import numpy as np
import torch

from .. import _C, __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has none."""


def run(args: argparse.Namespace) -> int:
    build = _C.build_info()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    facts = {
        "points-kernels": __version__,
        "torch": torch.__version__,
        "numpy": np.__version__,
        "Python": platform.python_version(),
        "compiler": build["compiler"],
        "instruction set": build["cpu_isa"],
        "threads": torch.get_num_threads(),
        "CUDA architectures": ", ".join(build["cuda_architectures"]) or "none (built for the CPU only)",
        "CUDA device": ", ".join(map(_describe_gpu, gpus)) or "none found",
    }
    for name, value in facts.items():
        print(f"{name:<20}{value}")
    return 0


def _describe_gpu(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return f"{torch.cuda.get_device_name(index)} (compute capability {major}.{minor})"
