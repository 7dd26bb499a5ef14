"""Joining and thinning coordinate sets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._core.checks import Checker
from ..ops.gather import take_rows
from ..topology.sites import Sites
from ._ancestors import joined
from ._tensor import SparseTensor, assemble, check_sparse


def _check_alike(check: Checker, tensors: Mapping[str, object]) -> None:
    first, *others = (check_sparse(check, name, tensor) for name, tensor in tensors.items())
    for other in others:
        if other.stride != first.stride:
            raise check.error(f"the tensors must have the same stride, got {first.stride} and {other.stride}")
        ours, theirs = first.feats.shape[1], other.feats.shape[1]
        if ours != theirs:
            raise check.error(f"the tensors must have the same channels, got {ours} and {theirs}")


def union(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum of two tensors of one stride and width, on the sorted union of their sites.

    Args:
        a, b: The tensors to add. A site that only one of them has keeps its features.

    Example:
        >>> a = SparseTensor(torch.ones(2, 1), torch.tensor([[0, 5, 0, 0], [0, 1, 0, 0]]))
        >>> union(a, SparseTensor(torch.ones(1, 1), torch.tensor([[0, 5, 0, 0]]))).feats.tolist()
        [[1.0], [2.0]]
    """
    _check_alike(Checker("union"), {"a": a, "b": b})
    sites = Sites.copy_of(torch.cat([a._sites.coords, b._sites.coords]))
    ancestors = joined(a._ancestors, b._ancestors)
    return assemble(torch.cat([a.feats, b.feats]), sites, a.stride, ancestors).coalesce("sum")


def prune(x: SparseTensor, keep: Tensor) -> SparseTensor:
    """Keeps some of a tensor's rows, in their order.

    Args:
        x: The input.
        keep: A bool `[N]` mask, which is true for the rows to keep. It may be false everywhere.

    Example:
        >>> x = SparseTensor(torch.ones(2, 1), torch.tensor([[0, 5, 0, 0], [0, 1, 0, 0]]))
        >>> prune(x, torch.tensor([False, True])).coords.tolist()
        [[0, 1, 0, 0]]
    """
    check = Checker("prune")
    feats = check_sparse(check, "x", x).feats
    rows = check.tensor("keep", keep, (torch.bool,), feats.shape[:1]).nonzero()[:, 0]
    sites = Sites.copy_of(x._sites.coords[rows])
    return assemble(take_rows(feats, rows, check.op), sites, x.stride, x._ancestors)


def _stacked(check: Checker, clouds: Sequence[Sites]) -> Sites:
    coords = torch.cat([cloud.coords for cloud in clouds])
    ids = coords[:, 0]
    check.contents(ids == 0, "each sample must be one cloud, with batch id 0", lambda: int(ids.max()))
    ids.copy_(torch.repeat_interleave(ids.new_tensor([len(c.coords) for c in clouds]), output_size=len(ids)))
    return Sites.copy_of(coords)


def _collate_sparse(check: Checker, samples: Sequence[SparseTensor]) -> SparseTensor:
    _check_alike(check, {f"samples[{at}]": sample for at, sample in enumerate(samples)})
    ancestors = {
        stride: _stacked(check, [sample._ancestors[stride] for sample in samples])
        for stride in samples[0]._ancestors
        if all(stride in sample._ancestors for sample in samples)
    }
    sites = _stacked(check, [sample._sites for sample in samples])
    return assemble(torch.cat([sample.feats for sample in samples]), sites, samples[0].stride, ancestors)


def _joins(sample: object) -> bool:
    return isinstance(sample, Tensor) or (isinstance(sample, np.ndarray) and sample.dtype.kind in "biufc")


def _as_rows(sample: Any) -> Tensor:
    # The copy serves flipped and read-only arrays, which torch cannot view.
    return torch.atleast_1d(torch.as_tensor(sample.copy() if isinstance(sample, np.ndarray) else sample))


def collate(samples: Sequence[Any]) -> Any:
    """A `DataLoader`'s `collate_fn`, for sparse tensors or for dictionaries and tuples that hold them.

    Sample `i`, which must be one cloud with batch id 0, gets batch id `i`. Plain tensors and arrays are
    concatenated, so per-voxel labels stay in line with the rows; their values are not shifted. Scalars are
    stacked, and anything else is listed.

    Args:
        samples: A list or tuple of the data set's samples, which must all have the same structure.

    Example:
        >>> x = SparseTensor(torch.ones(1, 8), torch.tensor([[0, 1, 2, 3]]))
        >>> batch = collate([{"x": x, "labels": torch.tensor([7])}] * 2)
        >>> batch["x"].coords.tolist(), batch["labels"]
        ([[0, 1, 2, 3], [1, 1, 2, 3]], tensor([7, 7]))
    """
    check = Checker("collate")
    if not isinstance(samples, list | tuple):
        raise check.type_error("samples", "a list or tuple", samples)
    if not samples:
        raise check.error("samples must hold at least one sample, got none")
    first = samples[0]
    if isinstance(first, SparseTensor):
        return _collate_sparse(check, samples)
    if isinstance(first, Mapping):
        for sample in samples:
            if not isinstance(sample, Mapping):
                raise check.type_error("every sample", "a mapping, as the first is", sample)
            if sample.keys() != first.keys():
                raise check.error(f"samples must have the same keys, got {list(first)} and {list(sample)}")
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        if len(lengths := {len(sample) for sample in samples}) > 1:
            raise check.error(f"samples must have the same length, got {sorted(lengths)}")
        fields = [collate(field) for field in zip(*samples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if _joins(first):
        return torch.cat([_as_rows(sample) for sample in samples])
    return default_collate(list(samples)) if isinstance(first, int | float | np.number) else list(samples)
