"""Export to ONNX, in standard operators alone. It needs the `onnx` extra."""

try:
    from ._export import export
except ModuleNotFoundError as error:
    if error.name not in ("onnx", "onnx_ir", "onnxscript"):
        raise
    raise ImportError("points_kernels.onnx needs the `onnx` extra: pip install onnx onnxscript") from error

__all__ = ["export"]
