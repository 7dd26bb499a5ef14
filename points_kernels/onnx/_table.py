"""Which function translates each dispatcher op."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from onnxscript import ir, opset18

from .._core.torch_internals import add_to_onnx_graph
from . import _aten, _conv, _maps, _rows, _sampling, _search, _sites, _sizes
from ._graph import Value, recording
from ._guards import NotExportableError

# Each takes its op's arguments, with a `Value` for a tensor.
_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "ball_query": _search.ball_query,
    "batch_offsets": _rows.batch_offsets,
    "furthest_point_sample": _sampling.furthest_point_sample,
    "gather": _rows.gather,
    "gather_csr": _rows.gather_csr,
    "interpolate": _rows.interpolate,
    "inverse_distance_weights": _rows.inverse_distance_weights,
    "kernel_map": _maps.kernel_map,
    "knn": _search.knn,
    "packed_rows": _rows.packed_rows,
    "plan_conv": _maps.plan_conv,
    "pool": _conv.pool,
    "reach_sites": _sites.reach_sites,
    "scatter": _rows.scatter,
    "segment_csr": _rows.segment_csr,
    "sort_sites": _sites.sort_sites,
    "sparse_conv": _conv.sparse_conv,
    "voxelize": _sites.voxelize,
    "voxelize_on_grid": _sites.voxelize,
    "window_map": _maps.window_map,
}

# The public calls behind the ops that have no translation, where their names differ.
_CALLERS = {
    "box_members": "the pooling of points in boxes",
    "box_overlap": "boxes.iou_bev and boxes.iou_3d",
    "fit_normals": "estimate_normals",
    "grow_clusters": "region_grow",
    "match_cells": "earth_movers_distance",
    "neighbour_dist2": "chamfer_dist",
    "nms_mask": "boxes.nms",
    "spread": "gridding, and of gradients",
}


def for_exporter(translation: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(argument: Any) -> Any:
        return Value(argument) if isinstance(argument, ir.Value) else argument

    def translate(*args: Any, **kwargs: Any) -> Any:
        with recording() as nodes:
            results = translation(*map(wrapped, args), **{key: wrapped(item) for key, item in kwargs.items()})
        add_to_onnx_graph(nodes)
        # The exporter renames each result, so that must be a new value of its own.
        identity: Any = opset18.Identity
        if isinstance(results, Value):
            return identity(results.raw)
        return [identity(result.raw) for result in results]

    # torch 2.10 prefers its own translation unless every parameter of ours matches the op's, so declare none.
    translate.__signature__ = inspect.Signature()  # type: ignore[attr-defined]
    return translate


def _translate_ours(name: str, *args: Any, **kwargs: Any) -> Any:
    if name not in _TRANSLATIONS:
        subject = f"{name}, the op of {_CALLERS[name]}," if name in _CALLERS else name
        raise NotExportableError(subject, "run that step outside the exported model")
    if any(isinstance(item, Value) and item.dtype == ir.DataType.BFLOAT16 for item in args):
        raise NotExportableError(f"{name} in bfloat16", "use float32 or float16, without autocast")
    return _TRANSLATIONS[name](*args, **kwargs)


def translation_table() -> dict[Any, Callable[..., Any]]:
    ops = torch.ops.points_kernels
    ours = {getattr(ops, name).default: partial(_translate_ours, name) for name in list(ops)}
    table = ours | _aten.TRANSLATIONS | _sizes.TRANSLATIONS
    return {target: for_exporter(translation) for target, translation in table.items()}
