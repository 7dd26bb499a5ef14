"""Internal: each op's schema, fake, derivative and checked entry point. Import ops from `points_kernels`."""
