"""Internal: each op's schema, fake, derivative and checked entry point. Import ops from `points_kernels`."""

from functools import partial

import torch

from .._core.system import call_in_forked_child

# Only drop-in layers call these, but an exported program that names one must load without its layer.
from . import segments, spaced_neighbours, voxel_query  # noqa: F401

# A forked child hangs on the thread pool that it inherits. Our kernels avoid the pool there, but the ops also
# call torch's, so the child must give it up altogether, as a DataLoader's worker does.
call_in_forked_child(partial(torch.set_num_threads, 1))
