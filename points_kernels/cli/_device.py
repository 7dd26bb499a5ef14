"""The `--device` option."""

import argparse
import re
import sys

import torch

from .. import _C, furthest_point_sample
from .._core.system import HOW_TO_GET_CUDA
from ._errors import UserError


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: cuda where it works)")


def choose_device(name: str | None) -> torch.device:
    """The named device, if the kernels can run there. By default, CUDA where they can."""
    if name is None:
        obstacle = _cuda_obstacle(0)
        if obstacle and torch.cuda.is_available():
            print(f"note: using the CPU, because {obstacle}", file=sys.stderr)
        return torch.device("cpu" if obstacle else "cuda")
    if name == "cpu":
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if not match:
        raise UserError(f"unknown device {name!r}; use cpu, cuda or cuda:N")
    index = int(match[1] or 0)
    if obstacle := _cuda_obstacle(index):
        raise UserError(f"device {name} is not available: {obstacle}")
    return torch.device("cuda", index)


def _cuda_obstacle(index: int) -> str | None:
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    if index >= torch.cuda.device_count():
        return f"the last device is cuda:{torch.cuda.device_count() - 1}"
    if not _C.build_info()["cuda_architectures"]:
        return f"points-kernels was built for the CPU only. {HOW_TO_GET_CUDA}"
    try:
        _launch_a_kernel(index)
    except RuntimeError as error:
        # torch has a CUDA runtime of its own, so it may work where ours cannot. Other errors are for `check`.
        if re.search("driver version is insufficient|no kernel image", str(error)):
            return f"a first kernel failed in {error}"
    return None


def _launch_a_kernel(index: int) -> None:
    furthest_point_sample(torch.zeros(1, 1, 3, device=torch.device("cuda", index)), 1)
