"""Times points-kernels beside its fastest CPU peers. Run `python -m benchmarks --help`."""
