"""Ragged batches: which of a packed tensor's rows belong to which cloud."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.checks import MAX_ROWS, Checker
from .._core.library import define, dynamic_size


@define("batch_offsets(Tensor batch, SymInt? batch_size, str caller) -> Tensor")
def batch_offsets(batch: Tensor, batch_size: int | None, caller: str) -> Tensor:
    """The row at which each cloud starts, then the number of rows."""
    return batch.new_empty(dynamic_size() if batch_size is None else batch_size + 1)


@define("packed_rows(Tensor idx, SymInt points, str caller) -> Tensor")
def _packed_rows(idx: Tensor, points: int, caller: str) -> Tensor:
    return idx.new_empty(idx.shape[0] * idx.shape[1], idx.shape[2])


def packed_rows(idx: Tensor, points: Tensor, caller: str) -> Tensor:
    """Dense `[B, M, K]` indices as `[B * M, K]` rows of the flattened `points`. Packed ones are kept."""
    return _packed_rows(idx, points.shape[1], caller) if idx.dim() == 3 else idx


def offsets_from_counts(check: Checker, name: str, counts: object, clouds: int | str = "B") -> Tensor:
    """Checks one count for each cloud. Returns their running sums, after a leading 0."""
    checked = check.indices(name, counts, (clouds,))
    valid = (checked >= 0) & (checked <= MAX_ROWS)
    check.contents(valid, f"{name} must hold counts from 0 to {MAX_ROWS}", lambda: int(checked[~valid][0]))
    return pad(checked.cumsum(0), (1, 0))


class Batch:
    """The clouds of a packed tensor, which lie one after another. Any may be empty.

    Searches read `ids()`, and sampling reads `offsets()`. Whichever was not given is derived on first use.
    Nothing waits for the GPU, except to count the clouds of ids that came without a `batch_size`.
    """

    def __init__(
        self,
        op: str,
        rows: int,
        size: int | None,
        *,
        ids: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> None:
        self.rows = rows
        self._op = op
        self._size = size
        self._ids = ids
        self._offsets = offsets

    @staticmethod
    def from_ids(check: Checker, name: str, ids: object, rows: int, batch_size: int | None = None) -> "Batch":
        """From each row's cloud. The kernels that read the ids check that they ascend."""
        checked = check.indices(name, ids, (rows,))
        if batch_size is not None:
            batch_size = check.integer("batch_size", batch_size, 0)
        return Batch(check.op, rows, batch_size, ids=checked)

    @staticmethod
    def from_offsets(check: Checker, name: str, offsets: object, rows: int) -> "Batch":
        """From the row at which each cloud starts, followed by `rows`."""
        checked = check.indices(name, offsets, ("B + 1",))
        if checked.shape[0] == 0:
            raise check.error(f"{name} must have at least one entry, got none")
        valid = (checked[0] == 0) & (checked.diff() >= 0).all() & (checked[-1] == rows)
        check.contents(valid, f"{name} must ascend from 0 to the number of rows", lambda: checked)
        return Batch(check.op, rows, checked.shape[0] - 1, offsets=checked)

    @staticmethod
    def from_counts(check: Checker, name: str, counts: object, rows: int) -> "Batch":
        """From each cloud's number of rows."""
        offsets = offsets_from_counts(check, name, counts)
        rule = f"{name} must add up to the number of rows"
        check.contents(offsets[-1] == rows, rule, lambda: f"{int(offsets[-1])} for {rows}")
        return Batch(check.op, rows, offsets.shape[0] - 1, offsets=offsets)

    def ids(self) -> Tensor:
        """`[rows]`: each row's cloud."""
        if self._ids is None:
            ends = self.offsets()[1:].contiguous()
            self._ids = torch.searchsorted(ends, torch.arange(self.rows, device=ends.device), right=True)
        return self._ids

    def offsets(self) -> Tensor:
        """`[size + 1]`: the row at which each cloud starts, then `rows`."""
        if self._offsets is None:
            self._offsets = batch_offsets(self._ids, self._size, self._op)
        return self._offsets

    def counts(self) -> Tensor:
        """`[size]`: each cloud's number of rows."""
        offsets = self.offsets()
        return offsets[1:] - offsets[:-1]

    def size(self) -> int:
        """The number of clouds: the last id plus one, unless it was given. This also validates ids."""
        offsets = self.offsets()
        return offsets.shape[0] - 1 if self._size is None else self._size


def check_batch(
    check: Checker, name: str, batch: Tensor | Batch | None, points: Tensor, batch_size: int | None = None
) -> Batch | None:
    """The optional batch of `points`. Users give ids; a layer with another convention passes a `Batch`."""
    if not isinstance(batch, Batch):
        ids = check.batch(name, batch, points)
        return None if ids is None else Batch.from_ids(check, name, ids, points.shape[0], batch_size)
    if points.shape[:-1] != (batch.rows,):
        raise check.error(f"{name} is for {batch.rows} packed points, got shape {list(points.shape)}")
    return batch


def count_clouds(check: Checker, batch: Tensor, batch_size: int | None) -> int:
    """Validates an ascending batch vector. Without `batch_size`, the count is its last id plus one."""
    return Batch.from_ids(check, "batch", batch, batch.shape[0], batch_size).size()
