"""Internal: sites, kernels, the kernel maps between sites, and the one cache of those."""
