"""What an exported model costs in onnxruntime, over the same model's native inference on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import torch
from torch import Tensor, nn

import points_kernels as pk
from points_kernels.models import PointNet2Segmenter, SparseUNet
from points_kernels.sparse import SparseTensor

from .detector import Backbone
from .harness import Run, agree_within_rounding, best_times, installed
from .model_jobs import CLASSES
from .scenes import Scenes, subsets

Case = tuple[
    nn.Module, tuple[Tensor, ...], tuple[int, ...]
]  # a model, its inputs, and each one's dynamic axis


class _OnVoxels(SparseUNet):
    def forward(self, feats: Tensor, coords: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(SparseTensor(feats, coords))


class _OnPoints(SparseUNet):
    def forward(self, xyz: Tensor, feats: Tensor) -> Tensor:  # type: ignore[override]
        x, inverse = SparseTensor.from_points(xyz, feats, 0.05)
        return pk.gather_operation(super().forward(x), inverse)


def _unet(scenes: Scenes) -> Case:
    coords = scenes.voxels["sweep"]
    return _OnVoxels(4, CLASSES), (torch.randn(len(coords), 4), coords), (0, 0)


def _unet_on_points(scenes: Scenes) -> Case:
    return _OnPoints(4, CLASSES), (scenes.sweep, torch.randn(len(scenes.sweep), 4)), (0, 0)


def _backbone(scenes: Scenes) -> Case:
    voxelise = pk.nn.Voxelization((0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3), 10, 160_000)
    voxels, cells, counts = voxelise(scenes.sweep)
    inputs = voxels.sum(1) / counts[:, None], nn.functional.pad(cells, (1, 0))
    return Backbone(3, (41, 1440, 1440)), inputs, (0, 0)


def _segmenter(scenes: Scenes, clouds: int) -> Case:
    xyz = subsets(scenes.room, clouds, 4096)
    return PointNet2Segmenter(3, CLASSES), (xyz, xyz.mT.contiguous()), (1, 2)


def _packed_segmenter(scenes: Scenes, sizes: tuple[int, ...]) -> Case:
    xyz = torch.cat([subsets(scenes.room, 1, size, seed)[0] for seed, size in enumerate(sizes)])
    batch = torch.repeat_interleave(torch.tensor(sizes))
    return PointNet2Segmenter(3, CLASSES), (xyz, xyz.clone(), batch), (0, 0, 0)


CASES: dict[str, Callable[[Scenes], Case]] = {
    "SparseUNet, sweep's voxels": _unet,
    "SparseUNet, sweep's raw points": _unet_on_points,
    "spconv backbone, sweep": _backbone,
    "PointNet2Segmenter, 8x4096": partial(_segmenter, clouds=8),
    "PointNet2Segmenter, 1x4096": partial(_segmenter, clouds=1),
    "PointNet2Segmenter, 4 packed clouds of 2,000 to 8,000": partial(
        _packed_segmenter, sizes=(2000, 8000, 4000, 6000)
    ),
    "PointNet2Segmenter, one packed cloud of 20,000": partial(_packed_segmenter, sizes=(20_000,)),
}


def contenders(model: nn.Module, inputs: tuple[Tensor, ...], axes: tuple[int, ...]) -> dict[str, Run]:
    """Both have as many threads as torch."""
    rows, runtime = torch.export.Dim("rows"), import_module("onnxruntime")
    program = pk.onnx.export(model.eval(), inputs, dynamic_shapes=[{axis: rows} for axis in axes])
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(program.model_proto.SerializeToString(), options)
    feed = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return {
        "native": torch.no_grad()(lambda: model(*inputs)),
        "onnxruntime": lambda: torch.from_numpy(session.run(None, feed)[0]),
    }


def ratios(scenes: Scenes, rounds: int) -> Iterator[tuple[str, Callable[[], float]]]:
    def time(make: Callable[[Scenes], Case]) -> float:
        runs = contenders(*make(scenes))
        agree_within_rounding((runs["onnxruntime"](),), (runs["native"](),))
        seconds = best_times(runs, rounds, scenes.device)
        return seconds["onnxruntime"] / seconds["native"]

    if scenes.device.type == "cpu" and installed("onnxscript") and installed("onnxruntime"):
        for name, make in CASES.items():
            yield f"ONNX {name}: onnxruntime / native", partial(time, make)
