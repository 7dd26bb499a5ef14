"""What differs between operating systems. include/os.h does the same for the kernels."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import NoReturn

if sys.platform == "linux":
    HOW_TO_GET_CUDA = (
        "Put nvcc on the PATH and rebuild it from its source folder:"
        " FORCE_CUDA=1 pip install --force-reinstall --no-deps --no-cache-dir ."
    )
else:
    HOW_TO_GET_CUDA = "Its CUDA kernels need Linux, which on Windows means WSL"


def is_map_past_the_end(error: Exception) -> bool:
    """Whether `mmap` was asked for more than its file holds. Windows reports that as a lack of memory."""
    not_enough_memory = 8
    return "mmap length" in str(error) or getattr(error, "winerror", None) == not_enough_memory


if sys.platform == "win32":

    def call_in_forked_child(handler: Callable[[], None]) -> None:
        """Windows has no fork."""

    def become(program: list[str], environment: dict[str, str]) -> NoReturn:
        """Runs the program, and exits with its status. Windows cannot replace a process."""
        # Windows would look beside this interpreter before the PATH, and so miss a virtual environment.
        path = shutil.which(program[0])
        if path is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        child = subprocess.Popen([path, *program[1:]], env=environment)
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, signal.SIG_IGN)  # the console sends these to the child as well
        status = child.wait()
        sys.exit(status if status < 2**31 else status - 2**32)  # a crash's code is unsigned

else:

    def call_in_forked_child(handler: Callable[[], None]) -> None:
        os.register_at_fork(after_in_child=handler)

    def become(program: list[str], environment: dict[str, str]) -> NoReturn:
        """Replaces this process with the program, so its signals, streams and status need no forwarding."""
        # Python ignores these two, and the program would inherit that.
        ignored = signal.SIGPIPE, signal.SIGXFSZ
        handlers = {number: signal.signal(number, signal.SIG_DFL) for number in ignored}
        try:
            os.execvpe(program[0], program, environment)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
