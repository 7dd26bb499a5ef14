"""Eager calls take fused paths of their own. Whatever traces or transforms them takes the plain ones."""

from contextlib import nullcontext
from unittest import mock

from torch.autograd import forward_ad

from points_kernels.fusion import mlp_by_tile

# The cheapest of torch's transforms, and one that changes nothing while no tensor has a tangent.
plain_paths = forward_ad.dual_level

ROUTES = nullcontext, plain_paths


def mlps_by_tile(by_tile):
    """Has a CPU take this way through its fused MLPs, whichever would be the faster."""
    return mock.patch.object(mlp_by_tile, "is_faster", lambda weights, *_: by_tile and weights[0].is_cpu)
