"""Chooses the precision of float32 convolution on a GPU. Every test starts in full precision."""

from contextlib import contextmanager

import pytest
import torch

from points_kernels.compat import spconv, torchsparse

SWITCHES = {
    "native": (torch.backends.cudnn, "allow_tf32"),
    "spconv": (spconv.constants, "SPCONV_ALLOW_TF32"),
    "torchsparse": (torchsparse.backends, "allow_tf32"),
}


@contextmanager
def allow_tf32(allowed=True, switches=SWITCHES):
    """Sets torch's switch and those of the drop-in layers, or only the ones that are named."""
    with pytest.MonkeyPatch.context() as patch:
        for name in switches:
            owner, attribute = SWITCHES[name]
            patch.setattr(owner, attribute, allowed)
        yield
