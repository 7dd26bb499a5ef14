"""Kernels: where each tap lies, and how far the kernel moves. They are hashable, to serve as cache keys."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.checks import MAX_ROWS, Checker, Triple
from .._core.torch_internals import is_eager

Size = int | Sequence[int]
ONES = (1, 1, 1)
MAX_TAPS = 2**18  # 64 x 64 x 64


class BoxKernel(NamedTuple):
    """A full box of taps, which has faster ways to its sites and its map than a list of offsets.

    Tap `t` joins coarse site `c` to fine site `stride * c + dilation * t - padding`.
    """

    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @staticmethod
    def checked(
        check: Checker, size: Size, stride: Size, padding: Size | None, dilation: Size
    ) -> "BoxKernel":
        # Layers pass the same tuples on every call. Only ints may be looked up, since 1.0 and True equal 1.
        if (
            type(size) is type(stride) is type(padding) is type(dilation) is tuple
            and not torch.compiler.is_compiling()
            and set(map(type, (*size, *stride, *padding, *dilation))) == {int}
        ):
            return _checked_once(check.op, size, stride, padding, dilation)
        return BoxKernel._parsed(check, size, stride, padding, dilation)

    @staticmethod
    def _parsed(
        check: Checker, size: Size, stride: Size, padding: Size | None, dilation: Size
    ) -> "BoxKernel":
        size = check.integers("kernel_size", size, 1)
        stride = check.integers("stride", stride, 1)
        dilation = check.integers("dilation", dilation, 1)
        if size[0] * size[1] * size[2] > MAX_TAPS:
            raise check.error(f"kernel_size must give at most {MAX_TAPS} taps, got {size}")
        spans = dilation[0] * (size[0] - 1), dilation[1] * (size[1] - 1), dilation[2] * (size[2] - 1)
        if max(spans) > MAX_ROWS:
            raise check.error(f"dilation must keep the kernel within int32, got {dilation} for size {size}")
        if padding is None:
            padding = tuple(
                min(span // 2, max(0, span + 1 - step)) for span, step in zip(spans, stride, strict=True)
            )
        return BoxKernel(size, stride, check.integers("padding", padding, 0), dilation)

    def taps(self) -> int:
        return self.size[0] * self.size[1] * self.size[2]

    def is_centred(self) -> bool:
        """Whether its last tap undoes its first, and so on inwards."""
        axes = zip(self.size, self.padding, self.dilation, strict=True)
        return self.stride == ONES and all(2 * pad == step * (taps - 1) for taps, pad, step in axes)

    def is_pointwise(self) -> bool:
        return self.size == ONES and self.stride == ONES and self.padding == (0, 0, 0)

    def is_partition(self) -> bool:
        """Whether each fine site lies under exactly one tap, of the coarse site `floor(site / stride)`."""
        return self.size == self.stride and self.padding == (0, 0, 0) and self.dilation == ONES

    def factors(self) -> tuple["BoxKernel", ...]:
        """One kernel for each axis. Applied in turn, they reach the same sites from far fewer candidates."""
        return tuple(
            BoxKernel(
                _only(axis, self.size, 1),
                _only(axis, self.stride, 1),
                _only(axis, self.padding, 0),
                self.dilation,
            )
            for axis in range(3)
        )

    def offsets(self, device: torch.device) -> Tensor:
        """int32 `[taps, 3]`, z fastest, as the weights are stored."""
        if is_eager():  # one small copy, where building them on a GPU would take seven launches
            steps = np.indices(self.size).reshape(3, -1).T * self.dilation - self.padding
            return torch.from_numpy(steps.astype(np.int32, order="C")).to(device, non_blocking=True)
        axes = [
            torch.arange(-pad, step * taps - pad, step, device=device).int()
            for taps, pad, step in zip(self.size, self.padding, self.dilation, strict=True)
        ]
        return torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1).view(-1, 3)


class OffsetKernel(NamedTuple):
    """Any list of distinct offsets, such as a cross.

    Tap `t` joins coarse site `c` to fine site `stride * c + tap_offsets[t]`.
    """

    tap_offsets: tuple[Triple, ...]
    stride: Triple = ONES

    def taps(self) -> int:
        return len(self.tap_offsets)

    def is_centred(self) -> bool:
        mirrored = tuple((-x, -y, -z) for x, y, z in reversed(self.tap_offsets))
        return self.stride == ONES and self.tap_offsets == mirrored

    def is_pointwise(self) -> bool:
        return self.stride == ONES and self.tap_offsets == ((0, 0, 0),)

    def factors(self) -> tuple["OffsetKernel", ...]:
        return (self,)

    def offsets(self, device: torch.device) -> Tensor:
        return torch.tensor(self.tap_offsets, dtype=torch.int32, device=device)


Kernel = BoxKernel | OffsetKernel


def _only(axis: int, values: Triple, neutral: int) -> Triple:
    x, y, z = (value if index == axis else neutral for index, value in enumerate(values))
    return x, y, z


@lru_cache(maxsize=256)
def _checked_once(op: str, size: Size, stride: Size, padding: Size, dilation: Size) -> BoxKernel:
    return BoxKernel._parsed(Checker(op), size, stride, padding, dilation)
