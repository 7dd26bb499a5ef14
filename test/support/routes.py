"""Eager calls take fused paths of their own. Whatever traces or transforms them takes the plain ones."""

from contextlib import nullcontext

from torch.autograd import forward_ad

# The cheapest of torch's transforms, and one that changes nothing while no tensor has a tangent.
plain_paths = forward_ad.dual_level

ROUTES = nullcontext, plain_paths
