"""Refusals: at export, of what has no translation; and in the runtime, of input that a graph cannot serve."""

from ._graph import Value, op, unique_name


class NotExportableError(NotImplementedError):
    """Tells our refusals from the exporter's own errors, in which it wraps them."""

    def __init__(self, subject: str, remedy: str) -> None:
        super().__init__(f"{subject} cannot be exported to ONNX; {remedy}")


def forbid(broken: Value, rule: str) -> Value:
    """An int64 zero, which fails to compute if any of `broken` is true. Add it to what relies on the rule.

    ONNX has no assert, so this reads past the end of a table. The runtime's error quotes the node's name.
    """
    zero = op.Gather([0], op.Size(op.NonZero(broken.reshape(-1))))
    zero.raw.producer().name = unique_name(f"{rule}; check")
    return zero


def checked_index(index: Value, size: Value, caller: str) -> Value:
    return index + forbid((index < -1) | (index >= size), f"{caller}: an index is out of range")


def checked_batch(batch: Value, caller: str) -> Value:
    before = op.Concat(batch.like([0]), batch, axis=0).slice(0, -1)
    return batch + forbid(batch < before, f"{caller}: batch ids must ascend, from 0 or more")
