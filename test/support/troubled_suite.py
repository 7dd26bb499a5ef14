"""A benchmark suite whose jobs and peers go wrong in every way. Its peers' packages only name processes."""

import ctypes
import os
import time
from itertools import count

import torch

from benchmarks.harness import Job, Peer
from benchmarks.scenes import Scenes
from benchmarks.suite import Suite


def hang():
    """As a call into a driver may: with the interpreter's lock held, so that nothing in Python can end it."""
    ctypes.PyDLL(None).sleep(600)


def _raise():
    raise RuntimeError("no luck")


def _equal(ours, theirs):
    assert ours == theirs, f"{ours} is not {theirs}"


def _job(ours=lambda: 1, **peers):
    return lambda: Job(ours, {name.replace("_", " "): peer for name, peer in peers.items()}, _equal)


def _peer(package, run):
    return Peer(package, lambda _: run)


class TroubledSuite(Suite):
    def __init__(self):
        super().__init__(lambda: Scenes(None, torch.device("cpu"), rehearsal=True))
        calls = count()
        self._makers = {
            "troubled peers": _job(
                absent=_peer("no_such_package", lambda: 1),
                sound=_peer("math", lambda: time.sleep(0.002) or 1),
                raises=_peer("math", _raise),
                wrong=_peer("math", lambda: 2),
                hangs=_peer("math", hang),  # which ends the process that the sound one was in
                crashes_later=_peer("os", lambda: os._exit(1) if next(calls) else 1),
            ),
            "a hanging peer": _job(hangs=_peer("time", hang)),
            "first job": _job(),
            "job that raises": _job(_raise),
            "job that crashes": _job(lambda: os._exit(1)),
            "job that hangs": _job(hang),
            "last job": _job(),
        }
