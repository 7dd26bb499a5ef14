"""Writes a format version's files. Run it once, with a build of that release first on the path.

PYTHONPATH=RELEASE:test python -P -m stored.record VERSION
"""

import enum
import io
import json
import pkgutil
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import points_kernels as pk
from stored import samples
from support.calls import TABLE

# Rows of the op table, whose programs between them name every op that export can emit.
FORWARD_ROWS = [
    "fps packed",
    "normals dense",
    "radius_search",
    "ball_query",
    "spaced_neighbours",
    "curve_codes",
    "box nms dense",
    "points_in_boxes",
    "box_members",
    "voxel_query",
    "knn_interpolate",
    "chamfer dense",
    "earth_movers_distance",
    "gridding",
    "generative conv",
    "pool over 32 taps",
]
GRADIENT_ROWS = ["strided conv", "max pool", "interpolate packed", "box iou_bev"]

EAGER_ONLY = {
    "batch_norm",
    "batch_norm_grad",
    "batch_statistics",
    "convolve",
    "group_linear",
    "grow_clusters",
    "mlp",
    "mlp_grad",
    "normalise",
    "normalise_max",
    "normalise_max_grad",
    "site_box",
    "train_mlp",
}


class _Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tree_leaves(self.function(*inputs))


class _Gradients(_Call):
    def forward(self, *inputs):
        inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        loss = self.function(*inputs).square().sum()
        return list(torch.autograd.grad(loss, [tensor for tensor in inputs if tensor.requires_grad]))


class _Network(nn.Module):
    """Takes any number of points."""

    def __init__(self):
        super().__init__()
        self.voxels = nn.Sequential(
            pk.sparse.Conv3d(2, 2, 2, 2), pk.sparse.BatchNorm(2), pk.sparse.ConvTranspose3d(2, 2, 2, 2)
        )

    def forward(self, feats, xyz):
        x, rows = pk.sparse.SparseTensor.from_points(xyz, feats, 0.2, origin=xyz.amin(0))
        return [pk.gather_operation(self.voxels(x).feats, rows)]


def _ops_in(program):
    targets = (node.target for node in program.graph.nodes)
    return {op for op in targets if getattr(op, "namespace", None) == "points_kernels"}


def _exported(inputs):
    """By name: the program, and the inputs and results of the module that it was exported from."""
    found = {}
    for wrapper, rows, suffix in ((_Call, FORWARD_ROWS, ""), (_Gradients, GRADIENT_ROWS, ", gradients")):
        for row in rows:
            function, arguments = TABLE[row].prepare(dtype=torch.float32)
            module, arguments = wrapper(function), tuple(tensor.detach() for tensor in arguments)
            found[row + suffix] = torch.export.export(module, arguments), arguments, module(*arguments)
    network, arguments = _Network().eval(), (inputs["feats"], inputs["xyz"])
    rows = {0: torch.export.Dim("rows", min=8)}
    program = torch.export.export(network, tuple(t[:30] for t in arguments), dynamic_shapes=(rows, rows))
    return found | {"network": (program, arguments, network(*arguments))}


def _serialised(program):
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in getattr(getattr(module, "graph", None), "nodes", ()):
            node.meta.pop("stack_trace", None)  # which holds the recording machine's paths
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def _classes():
    """The paths under which `torch.save(model)` can name a class. A private base class has no instances."""
    for found in pkgutil.walk_packages(pk.compat.__path__, "points_kernels.compat."):
        import_module(found.name)
    pending, paths = [nn.Module, enum.Enum], set()
    while pending:
        cls = pending.pop()
        pending += (subclasses := type.__subclasses__(cls))
        if cls.__module__.startswith("points_kernels") and not (subclasses and cls.__name__.startswith("_")):
            paths.add(f"{cls.__module__}:{cls.__qualname__}")
    return sorted(paths)


def _schemas(programs):
    ops = {op.name().removeprefix("points_kernels::"): op for each in programs for op in _ops_in(each)}
    declared = {
        name.removeprefix("points_kernels::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("points_kernels::")
    }
    missing = declared - ops.keys() - EAGER_ONLY
    assert not missing, f"add a row that reaches {sorted(missing)}, or list them as eager only"
    return sorted(str(op._schema) for op in ops.values())


def record(version):
    def path(name, suffix="pt"):
        found = Path(__file__).with_name(f"{name}.v{version}.{suffix}")
        assert not found.exists(), f"{found.name} is never written again"
        return found

    torch.manual_seed(0)
    coords = torch.ones(2, 6, 6, 6).nonzero()[torch.randperm(432)[:80]].int()
    feats, xyz = torch.randn(80, 2), torch.rand(80, 3)
    inputs = {"feats": feats, "coords": coords, "xyz": xyz}
    models, outputs, tensors = {}, {}, {}
    for name, (make, run) in samples.MODELS.items():
        models[name] = model = make()
        run(model, feats.clone(), coords, xyz)  # so that the norms have statistics
        with torch.no_grad():
            outputs[name] = run(model.eval(), feats.clone(), coords, xyz).clone()
    with torch.no_grad():
        for name, (down, up) in samples.upsamplers().items():
            tensors[name] = down(samples.tensor_for(name, feats, coords)), up
        tensors |= samples.point_tensors(feats, coords)
        tensors = {name: (x, layer, samples.feats_of(layer(x))) for name, (x, layer) in tensors.items()}
    exported = _exported(inputs)
    names = {"classes": _classes(), "ops": _schemas(program for program, *_ in exported.values())}

    path("signatures", "json").write_text(json.dumps(names, indent=0) + "\n")
    torch.save(models, path("models"))
    torch.save({name: model.state_dict() for name, model in models.items()}, path("state_dicts"))
    torch.save(tensors["native"][0], path("sparse_tensor"))
    torch.save(tensors, path("compat_tensors"))
    calls = {name: (arguments, [t.detach() for t in out]) for name, (_, arguments, out) in exported.items()}
    torch.save({"inputs": inputs, "outputs": outputs, "programs": calls}, path("results"))
    with zipfile.ZipFile(path("programs", "zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, (program, *_) in exported.items():
            archive.writestr(f"{name}.pt2", _serialised(program))


if __name__ == "__main__":
    record(int(sys.argv[1]))
