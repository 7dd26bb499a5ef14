"""The calls whose results `test/compat/minkowski.npz` holds.

Inputs come from NumPy streams that are seeded by name, so neither a name nor the order of draws may change.
"""

import zlib
from functools import partial

import numpy as np
import torch
from torch import nn

from points_kernels.compat import MinkowskiEngine as ME

Mode = ME.SparseTensorQuantizationMode


def stream(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


class Run:
    """One case's inputs and results. Whatever is kept joins a loss, whose gradients are kept too."""

    def __init__(self, name, device):
        self.name, self.device, self.rng = name, device, stream(name)
        self.results, self._leaves, self._loss = {}, {}, 0
        CASES[name](self)
        if torch.is_tensor(self._loss):
            self._loss.backward()
            for label, leaf in self._leaves.items():
                self.keep(f"gradient of {label}", torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)

    def floats(self, values):
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def features(self, rows):
        leaf = self.floats(self.rng.uniform(-1, 1, (rows, 2))).requires_grad_()
        self._leaves[f"input {len(self._leaves)}"] = leaf
        return leaf

    def sites(self, ndim=3, step=1, clouds=2, rows=40, span=6):
        """Distinct, on both sides of zero, and shuffled within each cloud. The clouds differ in size."""
        parts = []
        for cloud in range(clouds):
            picks = self.rng.permutation(span**ndim)[: rows + 5 * cloud]
            cells = np.stack(np.unravel_index(picks, (span,) * ndim), 1) - span // 2
            parts.append(np.insert(cells * step, 0, cloud, 1))
        return self.integers(np.concatenate(parts))

    def points(self, reach=2.0):
        """Thirty in each of two clouds."""
        return self.floats(np.insert(self.rng.uniform(-reach, reach, (60, 3)), 0, np.arange(60) // 30, 1))

    def tensor(self, step=1, manager=None, **where):
        sites = self.sites(step=step, **where)
        return ME.SparseTensor(self.features(len(sites)), sites, step, coordinate_manager=manager)

    def load(self, label, module):
        """Fills a module by the names in its state dict, and keeps those names and their shapes."""
        state = module.state_dict()
        self.keep(f"{label} state", "; ".join(f"{key} {list(state[key].shape)}" for key in sorted(state)))
        for key, old in state.items():
            bounds = (0.5, 1.5) if key.endswith(("running_var", "bn.weight")) else (-0.5, 0.5)
            values = stream(f"{self.name} {label} {key}").uniform(*bounds, tuple(old.shape))
            state[key] = torch.tensor(np.asarray(values)).to(old.dtype)
        module.to(self.device).load_state_dict(state)
        self._leaves.update({f"{label} {key}": value for key, value in module.named_parameters()})
        return module

    def keep(self, label, value, ordered=False):
        """A sparse tensor's rows are sorted by their coordinates, unless their order is promised."""
        if isinstance(value, ME.SparseTensor):
            rows = np.arange(len(value)) if ordered else np.lexsort(value.C.cpu().numpy().T[::-1])
            self.keep(f"{label} coordinates", value.C[rows])
            value = value.F[rows]
        if torch.is_tensor(value):
            if value.requires_grad:
                weights = stream(label).uniform(-1, 1, tuple(value.shape))
                self._loss = self._loss + (value * value.new_tensor(weights)).sum()
            value = value.detach().cpu().numpy()
        self.results[label] = np.array(value)


def layer(kind, channels, size, stride=1, dilation=1, cross=False, **options):
    window = {"kernel_size": size, "stride": stride, "dilation": dilation}
    if cross:
        window["kernel_generator"] = ME.KernelGenerator(**window, region_type=ME.RegionType(1), dimension=3)
    return kind(*channels, **window, **options, dimension=3)


def maker(kind, *channels):
    """`maker(kind)(size, stride, ...)` describes a layer, which each run builds afresh."""
    return lambda *window, **options: partial(layer, kind, channels, *window, **options)


conv = maker(ME.MinkowskiConvolution, 2, 2)
up = maker(ME.MinkowskiConvolutionTranspose, 2, 2)
grow = maker(ME.MinkowskiGenerativeConvolutionTranspose, 2, 2)
channelwise = maker(ME.MinkowskiChannelwiseConvolution, 2)
sum_pool = maker(ME.MinkowskiSumPooling)
avg_pool = maker(ME.MinkowskiAvgPooling)
max_pool = maker(ME.MinkowskiMaxPooling)
unpool = maker(ME.MinkowskiPoolingTranspose)


def chain(*layers, ordered=(), **where):
    """Layers in a row. `ordered` lists those whose output must have the input's row order."""

    def case(run):
        x = run.tensor(**where)
        for at, build in enumerate(layers):
            x = run.load(f"layer {at}", build())(x)
            run.keep(f"layer {at}", x, at in ordered)

    return case


def given_sites(run):
    x, module = run.tensor(), run.load("layer", conv(3)())
    for form in ("coordinates", "key", "tensor"):
        y = run.tensor(manager=x.coordinate_manager, rows=20)
        sites = {"coordinates": y.C, "key": y.coordinate_map_key, "tensor": y}[form]
        run.keep(form, module(x, sites), ordered=True)


def shared_rows(run):
    x = run.tensor()
    a, b = run.load("conv", conv(3, 2)())(x), avg_pool(2, 2)()(x)
    run.keep("same rows", [torch.equal(a.C, b.C), a.coordinate_map_key == b.coordinate_map_key])
    run.keep("cat", ME.cat(a, b))


def whole_cloud(run):
    x = run.tensor()
    for kind in ("Sum", "Max", "Avg"):
        pooled = getattr(ME, f"MinkowskiGlobal{kind}Pooling")()(x)
        run.keep(kind, pooled)
    for kind in ("Broadcast", "BroadcastAddition", "BroadcastMultiplication", "BroadcastConcatenation"):
        run.keep(kind, getattr(ME, f"Minkowski{kind}")()(x, pooled), ordered=True)


def instance_norm(run):
    x = run.tensor() * run.floats([1, 1e-4])  # a faint channel makes epsilon visible
    run.keep("norm", run.load("norm", ME.MinkowskiInstanceNorm(2))(x), ordered=True)


def pruning(run):
    x = run.tensor()
    kept = ME.MinkowskiPruning()(x, torch.tensor(run.rng.rand(len(x)) < 0.6, device=run.device))
    run.keep("kept", kept)
    run.keep("after", run.load("after", conv(3)())(kept))


def union(run):
    a = run.tensor(span=4, rows=25)
    b = run.tensor(manager=a.coordinate_manager, span=4, rows=20)
    both = ME.MinkowskiUnion()(a, b)
    run.keep("union", both)
    run.keep("stride", both.tensor_stride)
    for name, result in (("add", a + b), ("sub", a - b), ("mul", a * b)):
        run.keep(name, result)


def duplicates(run):
    for mode in (Mode.RANDOM_SUBSAMPLE, Mode.UNWEIGHTED_AVERAGE, Mode.UNWEIGHTED_SUM):
        x = ME.SparseTensor(run.features(60), run.points().floor().int(), quantization_mode=mode)
        run.keep(mode.name, x, ordered=True)
        run.keep(f"{mode.name} maps", torch.cat([x.unique_index, x.inverse_mapping]))


def field(run):
    for mode in (Mode.UNWEIGHTED_AVERAGE, Mode.RANDOM_SUBSAMPLE, Mode.UNWEIGHTED_SUM, Mode.MAX_POOL):
        lift = mode == Mode.MAX_POOL  # on the CPU the original clips this maximum at zero
        points = ME.TensorField(run.features(60) + lift, run.points())
        x = points.sparse(quantization_mode=mode)
        run.keep(mode.name, x)
        run.keep(f"{mode.name} slice", x.slice(points).F)
        run.keep(f"{mode.name} cat_slice", x.cat_slice(points).F)


def interpolation(run):
    x, queries = run.tensor(), run.points(reach=3.5)
    run.keep("method", x.features_at_coordinates(torch.cat([queries, x.C[:5].float()])))
    run.keep("module", ME.MinkowskiInterpolation()(x, queries))
    points = ME.TensorField(queries.new_zeros(60, 1), queries, coordinate_manager=x.coordinate_manager)
    run.keep("field", x.interpolate(points).F)


def dense(run):
    x = run.tensor(span=4, rows=20)
    grid, corner, stride = x.dense(min_coordinate=torch.tensor([-2, -3, -2], dtype=torch.int32))
    shifted = ME.SparseTensor(x.F, x.C + run.integers([0, 3, 2, 4]))
    labels = "grid", "corner", "stride", "to_sparse", "unshifted grid", "minimum"
    values = grid, corner, stride, ME.to_sparse(grid.detach()), *shifted.dense()[:2]
    for label, value in zip(labels, values, strict=True):
        run.keep(label, value)


def quantize(run):
    # Each cell appears once before any repeats. In other orders the original ignores the wrong cells' labels.
    cells = run.sites(clouds=1)[:, 1:].cpu().numpy()
    cells = np.concatenate([cells, cells[run.rng.randint(len(cells), size=40)]])
    points = ((cells + run.rng.uniform(0.1, 0.9, cells.shape)) * 0.5).astype(np.float32)
    features = run.rng.rand(80, 2).astype(np.float32)
    labels = run.rng.randint(2, size=80).astype(np.int32)
    options = {"quantization_size": 0.5, "return_index": True, "return_inverse": True}
    items = ME.utils.sparse_quantize(points, features, labels, ignore_label=255, **options)
    items += ME.utils.sparse_quantize(points[run.rng.permutation(80)], features, **options)
    run.keep("which are torch tensors", [torch.is_tensor(item) for item in items])
    for at, item in enumerate(items):
        run.keep(f"item {at}", item)


def unet(run, ndim=3, size=2, **where):
    def block(kind, narrow, wide, *window):
        layers = kind(narrow, wide, *window, dimension=ndim), ME.MinkowskiBatchNorm(wide), ME.MinkowskiReLU()
        return nn.Sequential(*layers)

    down, back = ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose
    blocks = {
        "stem": block(down, 2, 3, 3),
        "down1": block(down, 3, 4, size, 2),
        "res": block(down, 4, 4, 3),
        "down2": block(down, 4, 5, size, 2),
        "up2": block(back, 5, 3, size, 2),
        "up1": block(back, 7, 2, size, 2),
        "head": down(5, 3, 1, bias=True, dimension=ndim),
    }
    net = run.load("net", nn.ModuleDict(blocks))
    fine = net.stem(run.tensor(ndim=ndim, **where))
    skip = net.down1(fine)
    middle = skip + net.res(skip)
    decoded = net.up1(ME.cat(net.up2(net.down2(middle)), middle))
    run.keep("out", net.head(ME.cat(decoded, fine)), ordered=True)


CASES = {
    "odd kernel": chain(conv(3, bias=True), ordered=[0]),
    "even kernel": chain(conv(2), conv(4), ordered=[0, 1]),
    "anisotropic kernel": chain(conv((3, 2, 1)), ordered=[0]),
    "dilated kernel": chain(conv(3, 1, 2), conv(2, 1, 2), ordered=[0, 1]),
    "tensor stride 2": chain(conv(3), conv(2), step=2, ordered=[0, 1]),
    "strided": chain(conv(3, 2), conv(2, 2), span=8, rows=90),
    "size 1": chain(conv(1, bias=True), conv(1, 2), ordered=[0], rows=80),
    "cross kernel": chain(conv(3, cross=True), conv(5, cross=True), ordered=[0, 1]),
    "expand_coordinates": chain(
        conv(2, expand_coordinates=True), conv(3, 2, expand_coordinates=True), rows=12
    ),
    "transposed, even": chain(conv(2, 2), up(2, 2, bias=True), ordered=[1]),
    "transposed, odd": chain(conv(2, 2), up(3, 2), ordered=[1]),
    "transposed, new sites": chain(up(3, 2), step=2, rows=6),
    "generative": chain(conv(2, 2), grow(2, 2), conv(3), rows=10),
    "channelwise": chain(channelwise(3, bias=True), channelwise(2, 2), ordered=[0]),
    "given output sites": given_sites,
    "sum pooling": chain(sum_pool(3), sum_pool(2, 2), ordered=[0]),
    "average pooling": chain(avg_pool(2), avg_pool(3, 2), ordered=[0]),
    "max pooling": chain(max_pool(2, 2), max_pool(3), span=10),
    "pooling, size 3 and stride 3": chain(avg_pool(3, 3)),
    "pooling transpose": chain(avg_pool(2, 2), unpool(2, 2), ordered=[1]),
    "convolution and pooling share rows": shared_rows,
    "global pooling and broadcast": whole_cloud,
    "instance norm": instance_norm,
    "pruning": pruning,
    "union and operators": union,
    "duplicate coordinates": duplicates,
    "field": field,
    "interpolation": interpolation,
    "dense": dense,
    "sparse_quantize": quantize,
    "2-D network": partial(unet, ndim=2, size=3, span=12),
    "residual U-Net": partial(unet, span=10, rows=120),
}
