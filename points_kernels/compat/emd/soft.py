"""PyTorchEMD's `emd_cuda`: the soft matching of Fan, Su and Guibas, and its cost in squared distances.

Published metrics depend on this very approximation, so each step is the original's. A matching is
`[B, M, N]`, for the `N` points of the first cloud and the `M` of the second.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, widen_positions

_SHARPNESS = (*(4.0**power for power in range(7, -2, -1)), 0.0)
_TINY = 1e-9
_PAIRS_AT_ONCE = 2**22  # of points, unless one pair of clouds has more


def _checked(op: str, xyz1: Tensor, xyz2: Tensor, match: Tensor | None = None) -> list[Tensor]:
    check = Checker(op)
    clouds, n, _ = check.tensor("xyz1", xyz1, FLOATS, ("B", "N", 3)).shape
    m = check.tensor("xyz2", xyz2, FLOATS, (clouds, "M", 3)).shape[1]
    if match is not None:
        check.tensor("match", match, FLOATS, (clouds, m, n))
    return widen_positions(xyz1, xyz2)


def _in_chunks(match: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    clouds = max(1, _PAIRS_AT_ONCE // max(1, match.shape[1] * match.shape[2]))
    return zip(*(tensor.split(clouds) for tensor in (match, *others)), strict=True)


def _steps(xyz1: Tensor, xyz2: Tensor) -> Iterator[Tensor]:
    """`[B, M, N]` differences, along one axis after another."""
    return (xyz1[:, None, :, axis] - xyz2[:, :, None, axis] for axis in range(3))


def _squared_distances(xyz1: Tensor, xyz2: Tensor) -> Tensor:
    dx, dy, dz = _steps(xyz1, xyz2)
    return dx.square_().add_(dy.square_()).add_(dz.square_())


def _add_flows(match: Tensor, dist2: Tensor) -> None:
    """The first cloud's points offer what they have left, ever farther afield, to those with room."""
    _, m, n = match.shape
    supply = torch.full_like(match[:, :1], max(1, m // n))
    room = torch.full_like(match[:, :, :1], max(1, n // m))
    for sharpness in _SHARPNESS:
        flow = (dist2 * -sharpness).exp_().mul_(room)
        flow *= supply / (flow.sum(1, keepdim=True) + _TINY)
        offered = flow.sum(2, keepdim=True)
        flow *= (room / (offered + _TINY)).clamp_max_(1)
        match += flow
        room = (room - offered).clamp_min_(0)
        supply = (supply - flow.sum(1, keepdim=True)).clamp_min_(0)


def approxmatch_forward(xyz1: Tensor, xyz2: Tensor) -> Tensor:
    xyz1, xyz2 = _checked("approxmatch_forward", xyz1, xyz2)
    match = xyz1.new_zeros(xyz1.shape[0], xyz2.shape[1], xyz1.shape[1])
    if match.numel():
        for part, a, b in _in_chunks(match, xyz1, xyz2):
            _add_flows(part, _squared_distances(a, b))
    return match


@torch.no_grad()
def matchcost_forward(xyz1: Tensor, xyz2: Tensor, match: Tensor) -> Tensor:
    """`[B]`: the sum, not the mean, of the squared distances times their shares of the matching."""
    chunks = _in_chunks(match, *_checked("matchcost_forward", xyz1, xyz2, match))
    return torch.cat([_squared_distances(a, b).mul_(part).sum((1, 2)) for part, a, b in chunks])


@torch.no_grad()
def matchcost_backward(grad_cost: Tensor, xyz1: Tensor, xyz2: Tensor, match: Tensor) -> list[Tensor]:
    """The gradients of both clouds, with the matching held fixed."""
    xyz1, xyz2 = _checked("matchcost_backward", xyz1, xyz2, match)
    scale = 2 * Checker("matchcost_backward").tensor("grad_cost", grad_cost, FLOATS, xyz1.shape[:1])
    grad1, grad2 = torch.empty_like(xyz1), torch.empty_like(xyz2)
    for part, a, b, on1, on2 in _in_chunks(match, xyz1, xyz2, grad1, grad2):
        for axis, step in enumerate(_steps(a, b)):
            step *= part
            on1[..., axis], on2[..., axis] = step.sum(1), -step.sum(2)
    return [grad1 * scale[:, None, None], grad2 * scale[:, None, None]]
