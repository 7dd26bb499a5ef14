"""The command line, `python -m points_kernels`."""

from ._main import main

__all__ = ["main"]
