"""Internal: each op's schema, fake, derivative and checked entry point. Import ops from `points_kernels`."""

import os
from functools import partial

import torch

# Only drop-in layers call these, but an exported program that names one must load without its layer.
from . import segments, spaced_neighbours, voxel_query  # noqa: F401

# A forked child hangs on the thread pool that it inherits. Our kernels avoid the pool there, but the ops also
# call torch's, so the child must give it up altogether, as a DataLoader's worker does.
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
