"""The parts from which the op table's sample calls are made."""

import torch
from torch import nn
from torch.func import functional_call


def floats(*shape):
    return torch.rand(shape, dtype=torch.float64)


def indices(*shape):
    return torch.randint(-1, 5, shape)


def with_parameters(layer, *inputs, wrap=lambda *inputs: inputs, unwrap=lambda out: out):
    """A call of `layer` whose last tensor is all of its parameters, joined."""
    shapes = {name: parameter.shape for name, parameter in layer.double().named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]

    def run(*tensors):
        parts = zip(shapes.items(), tensors[-1].split(sizes), strict=True)
        state = {name: part.view(shape) for (name, shape), part in parts}
        return unwrap(functional_call(layer, state, wrap(*tensors[:-1])))

    run.takes_parameters = True
    return run, *inputs, torch.randn(sum(sizes), dtype=torch.float64)


def untracked(model):
    """As with torch's own norms, a transform refuses to update statistics that it was not given."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.track_running_stats = False
            norm.running_mean = norm.running_var = norm.num_batches_tracked = None
    return model
