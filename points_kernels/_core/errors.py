"""Gives a kernel's error its documented type.

torch's stable ABI has no types of error, and which Python type a C++ exception becomes varies by release.
Its text always arrives whole, so the type is read from that.
"""

import re

import torch

# `fail`, in include/check.h, starts each message with the call's name. So do a few errors that are no fault
# of the arguments, and which stay as they are.
_CALL = r"([\w.]*|sparse convolution): "
_NOT_THE_ARGUMENTS = r"CUDA error: |out of memory for |called a synchronizing |this build of torch "

_TYPES: dict[str, type[Exception]] = {
    rf"{_CALL}CUDA out of memory\.": torch.OutOfMemoryError,
    rf"{_CALL}(?!{_NOT_THE_ARGUMENTS})": ValueError,
    r"(std::)?bad_(alloc|array_new_length)": MemoryError,
}


def raise_as_documented(error: RuntimeError) -> None:
    """For what a call of one of our ops has raised. It returns if that has the right type already."""
    if type(error) is RuntimeError:
        for pattern, kind in _TYPES.items():
            if re.match(pattern, str(error)):
                raise kind(str(error)) from None
