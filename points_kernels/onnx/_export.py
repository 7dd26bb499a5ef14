"""`torch.onnx.export`, with our translations."""

import os
from typing import Any

import torch
from torch import nn

from ._asserts import REQUIRE, Asserts
from ._guards import NotExportableError
from ._table import for_exporter, translation_table
from ._tidy import tidy
from ._tracing import ExportableCalls, refusal_behind

_OLDEST_OPSET = 18


def export(
    model: nn.Module | torch.export.ExportedProgram,
    args: tuple[Any, ...] = (),
    f: str | os.PathLike[str] | None = None,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """Exports a model that uses this package, as `torch.onnx.export` would, in standard operators alone.

    Args:
        model: A module in evaluation mode, or an exported program.
        args: Example inputs. A `SparseTensor` becomes two inputs: its features and its coordinates.
        f: The file to write, if any.
        options: Any keywords of `torch.onnx.export`. Name the axes whose sizes vary in `dynamic_shapes`.

    Returns:
        The `torch.onnx.ONNXProgram`.

    Raises:
        NotImplementedError: The model uses an op or a setting that cannot be exported. It names which.
    """
    if not options.pop("dynamo", True):
        raise NotExportableError("a model traced with dynamo=False", "leave that option out")
    opset = options.get("opset_version")
    if opset is not None and opset < _OLDEST_OPSET:
        raise NotExportableError(f"opset_version={opset}", f"use {_OLDEST_OPSET} or later")
    asserts = Asserts()
    table = translation_table() | {REQUIRE: for_exporter(asserts.translate)}
    table |= options.pop("custom_translation_table", None) or {}
    optimize = options.pop("optimize", True)
    options.setdefault("verbose", False)

    try:
        with ExportableCalls():
            program = torch.onnx.export(
                model, args, custom_translation_table=table, optimize=False, **options
            )
    except torch.onnx.OnnxExporterError as error:
        if (refusal := refusal_behind(error)) is None:
            raise
        raise refusal from None
    assert program is not None
    asserts.tie_to_outputs(program.model.graph)
    if optimize:
        tidy(program.model)
    if f is not None:
        program.save(
            f,
            include_initializers=options.get("export_params", True),
            keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
            external_data=options.get("external_data", True),
        )
    return program
