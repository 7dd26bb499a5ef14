"""Hypothesis strategies for awkward input. They draw the shape of a case, and a seed fills in its values."""

import os

import torch

from support.clouds import FLOATS, KINDS, batch_of
from support.toolkit import package

hypothesis, st = package("hypothesis"), package("hypothesis.strategies")

# Each side of a vector, a warp, a tile and a block.
EDGES = [0, 1, 2, 3, *(edge + step for edge in (8, 16, 32, 64, 128, 256) for step in (-1, 0, 1))]
EFFORT = int(os.environ.get("POINTS_KERNELS_TEST_EFFORT", "1"))  # multiplies the number of examples

floats = st.sampled_from(FLOATS)
kinds = st.sampled_from(list(KINDS))


def sizes(least=0, most=257):
    return st.sampled_from([size for size in EDGES if least <= size <= most])


def per_axis(least, most):
    return st.tuples(*[st.integers(least, most)] * 3)


def cloud_sizes(most=129):
    """An empty cloud leaves a gap in the batch ids."""
    return st.lists(st.one_of(sizes(1, most), st.just(0)), min_size=1, max_size=3)


class Case:
    """Makes one example's tensors on the CPU."""

    def __init__(self, draw, device):
        self.draw, self._device = draw, device
        torch.default_generator.manual_seed(draw(st.integers(0, 2**16)))

    def one_of(self, *options):
        return self.draw(st.sampled_from(options))

    def points(self, *counts):
        """Clouds of these sizes, cut from one of any kind and dtype."""
        points = KINDS[self.draw(kinds)](sum(counts) + 1)[: sum(counts)]
        return points.to(self.one_of(points.dtype, *FLOATS)).split(counts)

    def batch(self, counts):
        return batch_of(counts).to(self.one_of(torch.int64, torch.int32))

    def indices(self, rows, *shape):
        return torch.randint(-1, rows, shape, dtype=self.one_of(torch.int64, torch.int32))

    def put(self, tensor):
        """A copy on the device: contiguous, with its axes reversed, with gaps, or off a vector boundary."""
        tensor, layout = tensor.detach().to(self._device, copy=True), self.draw(st.integers(0, 3))
        if layout == 1:
            axes = list(reversed(range(tensor.dim())))
            return tensor.permute(axes).contiguous().permute(axes)
        if layout == 2:
            return torch.stack([tensor, tensor], dim=-1)[..., 1]
        if layout == 3:
            return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
        return tensor


def for_all(examples):
    """Runs `test(case)` on each back end, with the same examples every time."""

    def decorate(test):
        @hypothesis.settings(
            max_examples=examples * EFFORT,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],  # shrinking under emulation would take hours
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(data=st.data())
        def run(device, data):
            test(Case(data.draw, device))

        run.__name__, run.__doc__ = test.__name__, test.__doc__
        return run

    return decorate
