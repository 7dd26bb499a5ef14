"""Runs the CUDA sources on the CPU, host launch code included. See README.md.

with emulated() as gpu:
    points_kernels.knn(x, y, 3)  # CPU tensors, CUDA kernels
assert gpu.launches
"""

import ctypes
import functools
import os
import re
import subprocess
import threading
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch

from points_kernels.fusion import mlp_by_tile

from ._build import build

ORDERS = ("ascending", "descending", "shuffled")

_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_int64)
_ONE_CALL_AT_A_TIME = threading.RLock()


class _Controls(ctypes.Structure):
    _fields_ = (
        ("order", ctypes.c_int),
        ("architecture", ctypes.c_int),
        ("multiprocessors", ctypes.c_int),
        ("on_launch", _OnLaunch),
        ("syncs", ctypes.c_int64),
        ("faulted", ctypes.c_bool),
    )


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    bytes_read: int


@dataclass
class Gpu:
    """What the emulated GPU has been asked to do."""

    launches: list[Launch] = field(default_factory=list)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def syncs(self):
        """How often our ops have made the host wait for it."""
        return _load().controls.syncs

    def launched(self, name):
        """Whether a kernel ran whose name, template arguments included, matches this pattern."""
        return any(re.search(name, launch.kernel) for launch in self.launches)


class _Loaded(NamedTuple):
    controls: _Controls
    kernels: dict[int, str]  # by address
    ops: list[str]
    schemas: torch.library.Library  # which must stay alive


def short_names(signatures):
    """Each line's kernel, by the name that it has in a `Launch`."""
    noise = r"\(anonymous namespace\)::|pk::|gpu::|c10::|^void |\((?!anon).*"
    return re.sub(noise, "", signatures, flags=re.MULTILINE).splitlines()


def _kernel_names(path, controls):
    """Kernels are the functions whose names end in _kernel."""
    table = subprocess.check_output(["nm", "--demangle", "--defined-only", path], text=True)
    table = re.sub(r"\(anonymous namespace\)::|pk::|gpu::|c10::", "", table)
    base = ctypes.addressof(controls) - int(
        re.search(r"^(\w+) \w simt_controls$", table, re.MULTILINE)[1], 16
    )
    found = re.findall(r"^(\w+) t (?:void )?(\w+_kernel(?:<[^(\n]*>)?)\([^{\[\n]*\)$", table, re.MULTILINE)
    return {base + int(offset, 16): name for offset, name in found}


@functools.cache
def _load():
    path = os.environ.get("EMULATOR_LIBRARY") or build()  # test/matrix has one build for every torch
    controls = _Controls.in_dll(ctypes.CDLL(str(path)), "simt_controls")
    schemas, ops = torch.library.Library("points_kernels_emulated", "FRAGMENT"), []
    for op in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, name = op.split("::")
        if namespace == "points_kernels_emulated" and not name.startswith("planted_"):
            schemas.define(str(getattr(torch.ops.points_kernels, name).default._schema).split("::", 1)[1])
            ops.append(name)
    return _Loaded(controls, _kernel_names(path, controls), ops, schemas)


def emulated_ops():
    """The names of the ops that have CUDA kernels."""
    return set(_load().ops)


def all_kernels():
    """Every kernel variant in cuda/."""
    return {name for name in _load().kernels.values() if not name.startswith("planted_")}


def _call(op, *args):
    with _ONE_CALL_AT_A_TIME:
        return op(*args)


@contextmanager
def emulated(order="shuffled", architecture=90, multiprocessors=2, faulted=False):
    """Routes every op on CPU tensors through its CUDA source.

    A race, a stray or uninitialised access, a bad launch or a device assert raises RuntimeError.

    Args:
        order: In which of `ORDERS` blocks and threads take their turns.
        architecture: 75 takes the paths of a GPU without mma.sync and cp.async.
        multiprocessors: What the host code is told, which decides between kernels.
        faulted: Whether a wait for the GPU reports an earlier fault, as hardware does once it has had one.
    """
    loaded, gpu = _load(), Gpu()
    on_launch = _OnLaunch(lambda kernel, *shape: gpu.launches.append(Launch(loaded.kernels[kernel], *shape)))
    loaded.controls.__init__(ORDERS.index(order), architecture, multiprocessors, on_launch, 0, faulted)
    overrides = torch.library.Library("points_kernels", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in loaded.ops:
                op = getattr(torch.ops.points_kernels_emulated, name).default
                overrides.impl(name, functools.partial(_call, op), "CPU", allow_override=True)
        with mock.patch.object(mlp_by_tile, "is_faster", lambda *_: False):  # as for a GPU's tensors
            yield gpu
    finally:
        overrides._destroy()
