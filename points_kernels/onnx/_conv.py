"""Convolution and pooling over a kernel map."""

from typing import Any

from onnxscript import ir

from ._arrays import counts_of, widened
from ._graph import INT32, INT64, Value, op, vector
from ._guards import NotExportableError
from ._rows import reduce_rows

MAX_TAPS = 1000  # each takes three nodes


def _rows_of(ranks: Value, rows: Value) -> Value:
    return rows.to(INT64).at(ranks)


def sparse_conv(
    features: Value,
    weight: Value,
    bias: Value | None,
    sources: Value,
    targets: Value,
    tap_starts: Value,
    source_rows: Value,
    target_rows: Value,
    plan: Value | None,
    reversed_plan: Value | None,
    groups: int,
    tf32: bool,
) -> Value:
    """Gathers, multiplies and scatters, tap by tap.

    A tap meets each output once, which matters: onnxruntime's `ScatterND` races when an index repeats.
    The taps are written out, since a `Loop` would copy the whole output at each one.
    """
    taps, group_in, channels = weight.shape
    if taps > MAX_TAPS:
        raise NotExportableError(f"a sparse convolution with {taps} taps", f"the limit is {MAX_TAPS}")
    x, row_shape = widened(features), [channels]
    if groups == 1 and sources.raw is targets.raw is source_rows.raw is target_rows.raw:  # the identity map
        out = op.MatMul(x, weight.rows(0))
        return (out if bias is None else out + bias).to(features.dtype)
    if groups > 1:
        x, row_shape = x.reshape(-1, groups, group_in), [groups, channels // groups]
        weight = weight.reshape(taps, group_in, *row_shape)

    counts = counts_of(tap_starts)
    reads = op.Split(_rows_of(sources, source_rows), counts, outputs=taps)
    writes = op.Split(_rows_of(targets, target_rows).unsqueeze(1), counts, outputs=taps)
    start = x.like(0) if bias is None else bias.reshape(*row_shape)
    out = op.Expand(start, vector(target_rows.size(), *row_shape))
    for tap, (read, write) in enumerate(zip(reads, writes, strict=True)):
        # The runtime adds in place only where it knows that the shapes match.
        out.raw.dtype, out.raw.shape = out.dtype, ir.Shape([target_rows.shape[0], *row_shape])
        operands = x.rows(read), weight.rows(tap)
        products = op.MatMul(*operands) if groups == 1 else op.Einsum(*operands, equation="pgi,igo->pgo")
        out = op.ScatterND(out, write, products, reduction="add")
    return (out if groups == 1 else out.reshape(-1, channels)).to(features.dtype)


def pool(features: Value, *arguments: Any) -> tuple[Value, Value]:
    sources, targets, _, source_rows, target_rows, _, _, maximum = arguments
    reads, writes = _rows_of(sources, source_rows), _rows_of(targets, target_rows)
    reduce = "max" if maximum else "mean"
    out, trace = reduce_rows(features.rows(reads), writes, target_rows.size(), reduce, reads)
    return out, trace.to(INT32)
