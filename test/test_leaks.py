"""No kernel keeps any of the heap. Resident size would not show a few bytes a call, so these ask glibc."""

import ctypes

import pytest
import torch

from emulator import emulated
from support.recording import calls_of, our_ops
from support.systems import ON_LINUX

OPS = our_ops(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
CALLS = 16
ROUNDS = 10
SMALLEST_BLOCK = 32


class Mallinfo(ctypes.Structure):
    FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_int) for name in FIELDS.split())


if not ON_LINUX:
    pytest.skip("needs Linux", allow_module_level=True)
libc = ctypes.CDLL(None)
libc.mallinfo.restype = Mallinfo


def heap_in_use():
    info = libc.mallinfo()
    return info.uordblks + info.hblkhd


@torch.no_grad()
def leaks(call):
    """Whether the heap grows in every round. A cache that fills, or another thread, grows it only in some."""
    for _ in range(ROUNDS):
        before = heap_in_use()
        for _ in range(CALLS):
            call()
        if heap_in_use() - before < CALLS * SMALLEST_BLOCK / 2:
            return False
    return True


def test_the_smallest_leak_is_seen():
    assert leaks(lambda: libc.malloc(1))


@pytest.mark.parametrize("name", OPS)
def test_on_the_cpu(name):
    for op, args in calls_of(name):
        assert not leaks(lambda op=op, args=args: op(*args))


@pytest.mark.parametrize("name", OPS)
def test_on_emulated_cuda(name):
    with emulated() as gpu:
        for op, args in calls_of(name, "emulated"):
            assert not leaks(lambda op=op, args=args: (op(*args), gpu.launches.clear()))
