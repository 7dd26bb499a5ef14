"""Times points-kernels beside its fastest peers. Run `python -m benchmarks --help`."""
