"""Internal: runs torch modules in our kernels, and decides when that is safe."""
