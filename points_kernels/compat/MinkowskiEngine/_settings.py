"""What holds for the whole process."""

from dataclasses import dataclass

import torch

from ..._core.checks import Checker
from ..._core.library import extension
from ._enums import GPUMemoryAllocatorType, SparseTensorOperationMode
from ._manager import CoordinateManager


@dataclass
class _Sharing:
    mode: SparseTensorOperationMode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
    manager: CoordinateManager | None = None


_SHARING = _Sharing()


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """A shared manager keeps every set until `clear_global_coordinate_manager`."""
    if not isinstance(operation_mode, SparseTensorOperationMode):
        check = Checker("set_sparse_tensor_operation_mode")
        raise check.type_error("operation_mode", "a SparseTensorOperationMode", operation_mode)
    _SHARING.mode = operation_mode


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _SHARING.mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _SHARING.manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    _SHARING.manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    _SHARING.manager = None


def default_manager(ndim: int) -> CoordinateManager:
    """The manager for a tensor that was given none: a new one, or the shared one."""
    if _SHARING.mode == SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(ndim)
    if _SHARING.manager is None:
        _SHARING.manager = CoordinateManager(ndim)
    return _SHARING.manager


def set_gpu_allocator(backend: GPUMemoryAllocatorType) -> None:
    """A speed setting, with no effect: all memory comes from torch."""


set_memory_manager_backend = set_gpu_allocator


def is_cuda_available() -> bool:
    """Whether the kernels were built for CUDA, and there is a GPU to run them."""
    return bool(extension.build_info()["cuda_architectures"]) and torch.cuda.is_available()
