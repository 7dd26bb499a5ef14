"""Keeps an object in a process of its own, so that a crash, a hang or a spoilt GPU costs only one call."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from .harness import one_line

CONTEXT = multiprocessing.get_context("forkserver")


def import_torch_once() -> None:
    """Has each process forked from one that has only imported torch, which saves seconds."""
    CONTEXT.set_forkserver_preload(["torch"])


class WorkerError(Exception):
    """A call failed. If that ended its process, the next call gets a new one."""


class WorkerTimeoutError(WorkerError):
    pass


def _gpu_works() -> bool:
    """An illegal access or a device assert fails every later call in its process."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _serve(make: Callable[[], object], connection: Connection) -> None:
    """Each answer is a result or an error, and whether this process is fit for more."""
    served = None
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:  # the caller was killed
            return
        try:
            served = served or make()
            answer = getattr(served, method)(*arguments), True
        except Exception as error:
            answer = WorkerError(one_line(error)), _gpu_works()
        connection.send(answer)


class Worker:
    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._process: BaseProcess | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    def call(self, seconds: float, method: str, *arguments: object) -> Any:
        if not self.running:
            self._start()
        try:
            self._connection.send((method, arguments))
            if self._connection.poll(seconds):
                result, is_fit = self._connection.recv()
            else:
                result, is_fit = WorkerTimeoutError(f"it took over {seconds:g} s"), False
        except (EOFError, ConnectionError):
            result, is_fit = WorkerError("its process died"), False
        if not is_fit:
            self.stop()
        if isinstance(result, WorkerError):
            raise result
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def _start(self) -> None:
        self._connection, far_end = CONTEXT.Pipe()
        process = CONTEXT.Process(target=_serve, args=(self._make, far_end))
        process.start()
        self._process = process
        far_end.close()  # or the worker's death would not end the pipe
