"""The command line, `python -m points_kernels`."""
