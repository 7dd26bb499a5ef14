"""How an op runs under `torch.vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .torch_internals import never_compiled


def _sample(argument: Any, dim: object, index: int) -> Any:
    if not isinstance(dim, int):
        return argument
    if argument.shape[dim] == 0:  # zeros stand in, to learn the shapes of the empty results
        return argument.sum(dim, dtype=argument.dtype)
    return argument.select(dim, index)


def _stacked(name: str, samples: Sequence[Tensor], count: int) -> Tensor:
    for sample in samples:
        if sample.shape != samples[0].shape:
            raise ValueError(
                f"{name}: vmap needs results of one shape, but theirs depends on the data, and it got"
                f" {list(samples[0].shape)} and {list(sample.shape)}. Pack the clouds with a batch vector"
            )
    return torch.stack(list(samples))[:count]


def sample_by_sample(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    """The rule that suits any op: one call for each sample."""

    @never_compiled
    def rule(info: Any, dims: Sequence[object], *arguments: Any) -> tuple[Any, Any]:
        results = [
            op(*(_sample(argument, dim, index) for argument, dim in zip(arguments, dims, strict=True)))
            for index in range(max(info.batch_size, 1))
        ]
        if isinstance(results[0], Tensor):
            return _stacked(name, results, info.batch_size), 0
        return tuple(_stacked(name, part, info.batch_size) for part in zip(*results, strict=True)), 0

    return rule
