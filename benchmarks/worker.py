"""Keeps an object in a process of its own, so that a crash, a hang or a spoilt GPU costs only one call."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from .comparison import one_line


class WorkerError(Exception):
    """A call failed. The next gets a new process."""


def _serve(make: Callable[[], object], connection: Connection) -> None:
    try:
        served = make()
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(served, method)(*arguments))
    except Exception as error:
        connection.send(WorkerError(one_line(error)))


class Worker:
    def __init__(self, make: Callable[[], object], seconds_per_call: float) -> None:
        self._make, self._seconds = make, seconds_per_call
        self._process: BaseProcess | None = None

    def call(self, method: str, *arguments: object) -> Any:
        if self._process is None:
            self._start()
        try:
            self._connection.send((method, arguments))
            answered = self._connection.poll(self._seconds)
            result = self._connection.recv() if answered else WorkerError(f"took over {self._seconds:g} s")
        except (EOFError, ConnectionError):
            result = WorkerError("its process died")
        if isinstance(result, WorkerError):
            self.stop()
            raise result
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._make, far_end))
        self._process.start()
        far_end.close()  # or the worker's death would not end the pipe
