"""Internal: each op's schema, fake, derivative and checked entry point. Import ops from `points_kernels`."""

import os
from functools import partial

import torch

# A forked child hangs on the thread pool that it inherits. Our kernels avoid the pool there, but the ops also
# call torch's, so the child must give it up altogether, as a DataLoader's worker does.
os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))

# Only a compatibility layer calls it, but an exported program that names it must load without that layer.
from . import voxel_query  # noqa: F401
