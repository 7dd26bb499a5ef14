"""A script: imports the package while torch lacks the given private names, and saves what its models give.

The names return after the import, since torch itself needs them.
"""

import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pkgutil import resolve_name

import torch
import torch._dynamo  # before any name is hidden, for the same reason


def _absent(self):
    raise AttributeError("no attribute '_version'")


@contextmanager
def hidden(path):
    owner, name = path.rsplit(".", 1)
    owner = resolve_name(owner)
    if path == "torch.Tensor._version":  # inherited from a class in C++, which cannot be edited
        owner._version = property(_absent)
        yield
        del owner._version
    else:
        value = getattr(owner, name)
        delattr(owner, name)
        yield
        setattr(owner, name, value)


def results():
    """The logits of both networks with and without gradients, and those gradients."""
    pk = import_module("points_kernels")
    torch.default_generator.manual_seed(0)
    xyz, features = torch.rand(2, 2, 200, 3, dtype=torch.float64)
    voxels = pk.sparse.SparseTensor.from_points(xyz[0], features[0], 0.02)[0]
    sizes = {"npoints": (32, 8), "radii": (0.3, 0.6), "channels": (8, 16)}
    networks = {
        pk.models.SparseUNet(3, 4, channels=(4, 8)).double(): (voxels,),
        pk.models.PointNet2Segmenter(3, 4, **sizes).double(): (xyz, features.mT),
    }
    found = []
    for network, inputs in networks.items():
        logits = network(*inputs)
        found += [logits.detach(), *torch.autograd.grad(logits.square().sum(), list(network.parameters()))]
        with torch.no_grad():
            found.append(network.eval()(*inputs))
    return found


if __name__ == "__main__":
    file, *paths = sys.argv[1:]
    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(hidden(path))
        import_module("points_kernels")
    torch.save(results(), file)
