"""Argument checks, shared by every op and device. The kernels check what tensors contain."""

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .dtypes import INDICES, INTEGERS, POSITIONS
from .torch_internals import assert_all, follows_traced_inputs

MAX_ROWS = 2**31 - 2
MAX_ELEMENTS = 2**40  # beyond any memory, yet far from overflowing an offset

Shape = tuple[int | str, ...]  # a name stands for any size
Triple = tuple[int, int, int]


def frames_to_caller() -> int:
    """The `stacklevel` at which a warning names the first frame outside this package and torch."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("points_kernels.", "torch.")):
        level, frame = level + 1, frame.f_back
    return level


def _fits(sizes: torch.Size, shapes: tuple[Shape, ...]) -> bool:
    """Plain loops, since every call of every op comes through here."""
    for shape in shapes:
        if len(shape) != len(sizes):
            continue
        for size, wanted in zip(sizes, shape, strict=True):
            if type(wanted) is not str and size != wanted:
                break
        else:
            return True
    return False


def _is_one_number(array: Tensor | np.ndarray) -> bool:
    return array.ndim == 0 or array.shape == (1,)


def _show(shape: Shape) -> str:
    return f"[{', '.join(str(size) for size in shape)}]"


class Checker:
    """Checks the arguments of one call, whose tensors must all share the first one's device."""

    def __init__(self, op: str) -> None:
        self.op = op
        self._first: tuple[str, torch.device] | None = None

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.op}: {message}")

    def type_error(self, name: str, expected: str, value: object) -> TypeError:
        return TypeError(f"{self.op}: {name} must be {expected}, got {type(value).__name__}")

    def tensor(self, name: str, value: object, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> Tensor:
        """Requires one of `dtypes` and one of `shapes`."""
        if not isinstance(value, Tensor):
            raise self.type_error(name, "a Tensor", value)
        if value.layout != torch.strided:
            raise TypeError(f"{self.op}: {name} must be a strided Tensor, got {value.layout}")
        if value.dtype not in dtypes:
            names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise TypeError(f"{self.op}: {name} must have one of the dtypes {names}; got {value.dtype}")
        if not _fits(value.shape, shapes):
            expected = " or ".join(_show(shape) for shape in shapes)
            raise self.error(f"{name} must have shape {expected}, got {_show(value.shape)}")
        if self._first is None:
            self._first = (name, value.device)
        elif value.device != self._first[1]:
            raise self.error(
                f"{name} must be on the device of {self._first[0]}, {self._first[1]}, got {value.device}"
            )
        return value

    def indices(self, name: str, value: object, *shapes: Shape) -> Tensor:
        return self.tensor(name, value, INDICES, *shapes).long()

    def batch(self, name: str, value: object, points: Tensor) -> Tensor | None:
        """The optional batch vector of `points`."""
        if value is None:
            return None
        if points.dim() == 3:
            raise self.error(f"{name} is for packed points [N, 3], got dense ones, {_show(points.shape)}")
        return self.indices(name, value, (points.shape[0],))

    def contents(self, valid: Tensor, rule: str, offender: Callable[[], object]) -> None:
        """Requires all of `valid`, without a host sync: on CUDA, or compiled, a failure is an assert."""
        try:
            assert_all(valid, f"{self.op}: {rule}")
        except RuntimeError:
            raise self.error(f"{rule}, got {offender()}") from None

    def constant(self, name: str, value: Any) -> Any:
        """Marks a value that is about to be read into Python. Under `torch.jit.trace`, sizes are tensors."""
        if isinstance(value, Tensor) and follows_traced_inputs(value):
            raise RuntimeError(
                f"{self.op}: {name} depends on the input, but torch.jit.trace would keep the example's."
                " Use torch.export or torch.compile"
            )
        return value

    def integer(self, name: str, value: Any, least: int) -> int:
        if isinstance(value, np.ndarray) and _is_one_number(value):
            value = value.item()
        if isinstance(value, np.integer) or (
            isinstance(value, Tensor) and value.dtype in INTEGERS and _is_one_number(value)
        ):
            value = int(self.constant(name, value))
        if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
            raise self.type_error(name, "an int", value)
        # A symbolic size cannot be compared without a guard; the kernel checks it instead.
        if (
            isinstance(value, int)
            and not torch.compiler.is_dynamo_compiling()
            and not least <= value <= MAX_ROWS
        ):
            raise self.error(f"{name} must be from {least} to {MAX_ROWS}, got {value}")
        return value  # type: ignore[return-value]

    def result_fits(self, cause: str, *shape: int) -> None:
        """Refuses an absurd result before any work is done towards it."""
        if not torch.compiler.is_compiling() and math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
            raise self.error(f"{cause} must give a result of at most 2^40 elements, got {_show(shape)}")

    def real(self, name: str, value: Any) -> float:
        if isinstance(value, np.ndarray) and _is_one_number(value):
            value = value.item()
        scalar = isinstance(value, Tensor) and _is_one_number(value) and value.dtype in POSITIONS
        if isinstance(value, bool) or not (scalar or isinstance(value, numbers.Real)):
            raise self.type_error(name, "a number", value)
        return float(self.constant(name, value) if scalar else value)

    def radius(self, name: str, value: Any) -> float:
        value = self.real(name, value)
        if not value >= 0:
            raise self.error(f"{name} must be at least 0, got {value}")
        return value

    def choice(self, name: str, value: object, options: tuple[str, ...]) -> str:
        if not isinstance(value, str) or value not in options:
            raise self.error(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
        return value

    def sequence(self, name: str, value: Any, length: int | None = None) -> Sequence[Any]:
        """Requires `length` entries, or by default at least one."""
        if not isinstance(value, Sequence):
            raise self.type_error(name, "a sequence", value)
        if not value or length not in (None, len(value)):
            raise self.error(f"{name} must have {length or 'one or more'} entries, got {len(value)}")
        return value

    def widths(self, name: str, value: Any, length: int | None = None) -> list[int]:
        """A `sequence` of positive ints."""
        return [self.integer(name, item, 1) for item in self.sequence(name, value, length)]

    def integers(self, name: str, value: Any, least: int) -> Triple:
        """One int or three, as three."""
        if type(value) is tuple and len(value) == 3 and not torch.compiler.is_dynamo_compiling():
            x, y, z = value  # as layers pass them on every call
            plain = type(x) is type(y) is type(z) is int
            if plain and least <= x <= MAX_ROWS and least <= y <= MAX_ROWS and least <= z <= MAX_ROWS:
                return x, y, z
        x, y, z = (self.integer(name, item, least) for item in self._per_axis(name, value))
        return x, y, z

    def reals(self, name: str, value: Any) -> list[float]:
        """One finite number or three, as three."""
        values = [self.real(name, item) for item in self._per_axis(name, value)]
        if not all(-math.inf < item < math.inf for item in values):
            raise self.error(f"{name} must be finite, got {values}")
        return values

    def lengths(self, name: str, value: Any) -> list[float]:
        """One positive number or three, as three."""
        values = self.reals(name, value)
        if min(values) <= 0:
            raise self.error(f"{name} must be above 0, got {values}")
        return values

    def _per_axis(self, name: str, value: Any) -> list[Any]:
        if isinstance(value, Tensor | np.ndarray):
            value = self.constant(name, value)
            value = value.item() if value.shape == (1,) else value.tolist()
        if not isinstance(value, list | tuple):
            return [value] * 3
        if len(value) != 3:
            raise self.error(f"{name} must be one value or three, got {len(value)}")
        return list(value)
