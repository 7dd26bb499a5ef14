"""Makes "cuda" mean the CPU, for `run --cpu`.

It is loaded by its path as the program's `import torch` ends, so it imports nothing of the package. Only the
calls that name a device are wrapped. A `TorchFunctionMode` would slow every op, and serve only one thread.
"""

import dis
import functools
import inspect
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

Function = Callable[..., Any]

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye full full_like
    hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like randint
    randint_like randn randn_like randperm range scalar_tensor sparse_coo_tensor sparse_csc_tensor
    sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like
"""
_TYPED = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_NO_EFFECT = """
    empty_cache init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached reset_peak_memory_stats set_device set_per_process_memory_fraction set_stream
    synchronize
"""
_ZERO = """
    current_device max_memory_allocated max_memory_cached max_memory_reserved memory_allocated memory_cached
    memory_reserved
"""
# Autocast widens the inputs of these only on CUDA. Programs rely on that, as when they mix dtypes in `dot`.
_WIDENED = """
    acos addcdiv addcmul asin atan2 bilinear cosh cosine_similarity cross cumprod cumsum dist dot erfinv exp
    expm1 group_norm index_put layer_norm linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal rms_norm rsqrt scatter_add sinh softmax.int
    softplus sum sum.dim_IntList tan tensordot vdot
"""
_ATEN = torch.library.Library("aten", "IMPL")
_GPU = SimpleNamespace(name="CPU", major=8, minor=0, total_memory=2**34, multi_processor_count=1)


def apply() -> None:
    _place_tensors()
    _fill_gaps_in_ops()
    _stand_in_for_the_gpu()
    _mix_precision()
    if dist.is_available():
        _distribute()
    _tell_torch()


def _wrap(owner: Any, name: str, wrapper_of: Callable[[Function], Function]) -> None:
    original = getattr(owner, name, None)
    if original is None:  # this release of torch lacks it, so the program cannot call it
        return
    wrapper = functools.wraps(original)(wrapper_of(original))
    if owner is torch:  # where pickle and torch.fx look for it
        wrapper.__module__, wrapper.__qualname__ = "torch", name
    setattr(owner, name, wrapper)


def _returns(value: Any) -> Callable[[Function], Function]:
    """A new function for each use, since the compiler refuses to start if two of torch's names share one."""
    return lambda original: lambda *args, **kwargs: value


def _rewrites(**rules: Function) -> Callable[[Function], Function]:
    """Passes each of these arguments through its rule, however it is given, and also if it is left out."""

    def wrapper_of(original: Function) -> Function:
        signature = inspect.signature(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            bound.arguments.update({name: rule(bound.arguments[name]) for name, rule in rules.items()})
            return original(*bound.args, **bound.kwargs)

        return call

    return wrapper_of


def _on_cpu(device: Any) -> Any:
    """Anything but a GPU is kept, and need not be a device."""
    kind = type(device)
    if kind is torch.device:
        return "cpu" if device.type == "cuda" else device
    return "cpu" if kind is int or (kind is str and device.partition(":")[0] == "cuda") else device


def _with_device_keyword(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return original(*args, **kwargs)

    return call


def _with_device_first(original: Function) -> Function:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            return original(self, _on_cpu(args[0]), *args[1:], **kwargs)
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        return original(self, **kwargs)

    return call


def _cpu_type(kind: Any) -> Any:
    return kind.replace("torch.cuda.", "torch.") if isinstance(kind, str) else kind


def _cuda(
    self: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = torch.preserve_format
) -> Tensor:
    return self.to("cpu", memory_format=memory_format)


def _place_tensors() -> None:
    for name in _FACTORIES.split():
        _wrap(torch, name, _with_device_keyword)
    for name in ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"):
        _wrap(Tensor, name, _with_device_keyword)
    for name in ("fftfreq", "rfftfreq"):
        _wrap(torch.fft, name, _with_device_keyword)
    for owner in (Tensor, nn.Module):
        _wrap(owner, "to", _with_device_first)
    _wrap(Tensor, "cuda", lambda original: _cuda)
    _wrap(Tensor, "type", lambda to: lambda self, dtype=None, *a, **kw: to(self, _cpu_type(dtype), *a, **kw))
    _wrap(torch, "set_default_tensor_type", _rewrites(t=_cpu_type))
    _wrap(Tensor, "record_stream", _returns(None))
    for kept, name in ((Tensor, "pin_memory"), (torch.UntypedStorage, "cuda"), (torch.TypedStorage, "cuda")):
        _wrap(kept, name, lambda original: lambda self, *args, **kwargs: self)
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")  # by a DataLoader
    for kind in _TYPED.split():
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))

    # A checkpoint's storages are read into memory, and then moved to the place that they are tagged with.
    torch.serialization.register_package(
        1, lambda storage: None, lambda storage, place: storage if _on_cpu(place) == "cpu" else None
    )
    _wrap(torch.jit, "load", _rewrites(map_location=lambda place: _on_cpu(place or "cpu")))

    generator = torch.Generator

    class MakesGenerators(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return generator(_on_cpu(device))

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, generator)

    torch.Generator = MakesGenerators("Generator", (), {"__module__": "torch"})  # type: ignore[misc,assignment]


def _fill_gaps_in_ops() -> None:
    def for_integers_too(histc: Function) -> Function:
        def call(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if input.is_floating_point():
                return histc(input, *args, **kwargs)
            return histc(input.double(), *args, **kwargs).to(input.dtype)

        return call

    for owner in (torch, Tensor):
        _wrap(owner, "histc", for_integers_too)


def _caller_in_program() -> FrameType | None:
    """The frame that called our caller, unless it is torch's or this package's. Those must know the truth."""
    frame = sys._getframe(2)  # noqa: SLF001
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return None if package in ("torch", "points_kernels") else frame


def _tells_the_program(value: Any) -> Callable[[Function], Function]:
    return lambda ask: lambda *args, **kwargs: value if _caller_in_program() else ask(*args, **kwargs)


def _count_gpus() -> int:
    """Enough for each rank to have one."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1


@functools.cache
def _is_required(code: CodeType, offset: int) -> bool:
    """Whether False from the instruction at this offset would lead straight to a `raise`, as in `assert`."""
    ignored = ("TO_BOOL", "NOT_TAKEN", "EXTENDED_ARG")
    steps = [step for step in dis.get_instructions(code) if step.opname not in ignored]
    jump = next(step for step in steps if step.offset > offset)
    if not jump.opname.endswith(("IF_FALSE", "IF_TRUE")):
        return False
    if_false = jump.argval if jump.opname.endswith("IF_FALSE") else jump.offset + 1
    for step in steps:
        if step.offset >= if_false:
            if step.opname in ("LOAD_ASSERTION_ERROR", "RAISE_VARARGS"):
                return True
            if any(word in step.opname for word in ("JUMP", "RETURN", "YIELD", "FOR_ITER")):
                break
    return False


def _is_cuda(tensor: Tensor) -> bool:
    """Programs require both `is_cuda` and its opposite. Where they branch, the CPU's branch is right."""
    frame = _caller_in_program()
    return frame is not None and _is_required(frame.f_code, frame.f_lasti)


class _Event(torch.cpu.Event):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end.seconds - self.seconds) * 1000


class _Stream(nullcontext[Any], torch.cpu.Stream):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class _OnDevice(nullcontext[Any]):
    """A class of its own, since torch tests for instances of `torch.cuda.device`."""

    def __init__(self, device: Any) -> None:
        super().__init__()


def _set_rng_state(state: Tensor, device: Any = None) -> None:
    if state.shape == torch.get_rng_state().shape:  # a real GPU's state means nothing to the CPU
        torch.set_rng_state(state)


def _stand_in_for_the_gpu() -> None:
    cuda = torch.cuda
    answers = {
        **dict.fromkeys(_NO_EFFECT.split()),
        **dict.fromkeys(_ZERO.split(), 0),
        "current_stream": _Stream(),
        "default_stream": _Stream(),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (_GPU.total_memory, _GPU.total_memory),
        "memory_summary": "",
        "stream": nullcontext(),
    }
    for name, answer in answers.items():
        _wrap(cuda, name, _returns(answer))
    for name in ("mark", "range_pop", "range_push"):
        _wrap(cuda.nvtx, name, _returns(None))
    _wrap(cuda, "get_device_capability", _tells_the_program((_GPU.major, _GPU.minor)))
    _wrap(cuda, "get_device_name", _tells_the_program(_GPU.name))
    _wrap(cuda, "get_device_properties", _tells_the_program(_GPU))
    _wrap(cuda, "is_available", lambda original: lambda: _caller_in_program() is not None)
    _wrap(cuda, "device_count", lambda original: lambda: _count_gpus() if _caller_in_program() else 0)
    _wrap(cuda, "initial_seed", lambda original: lambda: torch.initial_seed())
    _wrap(cuda, "get_rng_state", lambda original: lambda device=None: torch.get_rng_state())
    _wrap(cuda, "get_rng_state_all", lambda original: lambda: [torch.get_rng_state()])
    _wrap(cuda, "set_rng_state", lambda original: _set_rng_state)
    _wrap(cuda, "set_rng_state_all", lambda original: lambda states: _set_rng_state(states[0]))
    vars(cuda).update(Event=_Event, Stream=_Stream, device=_OnDevice, device_of=_OnDevice)
    Tensor.is_cuda = property(_is_cuda)  # type: ignore[assignment]


def _in_float32(op: Function, *args: Any, **kwargs: Any) -> Any:
    narrow = torch.float16, torch.bfloat16
    with torch.autocast("cpu", enabled=False):
        return op(*(x.float() if isinstance(x, Tensor) and x.dtype in narrow else x for x in args), **kwargs)


def _mix_precision() -> None:
    is_enabled, dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype

    def dtype_in_use(device_type: str = "cuda") -> torch.dtype:
        """The two devices' defaults differ."""
        return dtype_of("cpu" if device_type == "cuda" and is_enabled("cpu") else device_type)

    def for_the_program(answer: Function) -> Callable[[Function], Function]:
        # This is `torch.compiler.assume_constant_result`, less its slow import of the compiler.
        vars(answer)["_dynamo_marked_constant"] = True

        def wrapper_of(ask: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                # The compiler cannot trace a look at the caller.
                is_program = torch.compiler.is_dynamo_compiling() or _caller_in_program()
                return (answer if is_program else ask)(*args, **kwargs)

            return call

        return wrapper_of

    def autocast_on_cpu(init: Function) -> Function:
        def call(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if dtype is None and device_type == "cuda":
                dtype = dtype_in_use()
            if dtype == torch.float32:  # which is how programs turn it off on a GPU
                return init(self, _on_cpu(device_type), enabled=False)
            return init(self, _on_cpu(device_type), dtype, *args, **kwargs)

        return call

    def is_in_use(device_type: str = "cuda") -> bool:
        return is_enabled(_on_cpu(device_type))

    _wrap(torch.autocast, "__init__", autocast_on_cpu)
    _wrap(torch.amp.GradScaler, "__init__", _rewrites(device=lambda device: _on_cpu(device or "cuda")))
    _wrap(torch, "is_autocast_enabled", for_the_program(is_in_use))
    for name in ("get_autocast_dtype", "get_autocast_gpu_dtype"):
        _wrap(torch, name, for_the_program(dtype_in_use))
    for name in ("custom_fwd", "custom_bwd"):
        _wrap(torch.amp, name, _rewrites(device_type=_on_cpu))
    for name in _WIDENED.split():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if not op.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCPU):
            _ATEN.impl(op, functools.partial(_in_float32, op), "AutocastCPU")


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grads[0], ctx.group), None


def _sync_batch_norm(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """torch's needs a GPU. Here each rank normalises the rows of all, and keeps its own."""
    plain = super(nn.SyncBatchNorm, self).forward
    if not (self.training and dist.is_initialized()):
        return plain(input)
    group, channels_last = self.process_group, input.movedim(1, -1)
    rows, rank = channels_last.flatten(0, -2), dist.get_rank(group)
    counts = [0] * dist.get_world_size(group)
    dist.all_gather_object(counts, len(rows), group)
    before, after = sum(counts[:rank]), sum(counts[rank + 1 :])
    normed = plain(_SumOverRanks.apply(nn.functional.pad(rows, (0, 0, before, after)), group))
    return normed.narrow(0, before, len(rows)).view(channels_last.shape).movedim(-1, 1).contiguous()


def _distribute() -> None:
    def gloo(backend: str | None) -> str | None:
        return "gloo" if backend and "nccl" in backend.lower() else backend

    def none(value: Any) -> None:
        return None

    for name in ("init_process_group", "new_group"):
        _wrap(dist, name, _rewrites(backend=gloo, device_id=none))
    _wrap(nn.SyncBatchNorm, "forward", lambda original: _sync_batch_norm)
    _wrap(dist, "barrier", _rewrites(device_ids=none))
    _wrap(nn.parallel.DistributedDataParallel, "__init__", _rewrites(device_ids=none, output_device=none))


def _refuse() -> NoReturn:
    raise RuntimeError("points_kernels: `run --cpu` has no stand-in for this use of CUDA")


def _tell_torch() -> None:
    """All that needs torch's private names. If one is missing, only the corner that it serves is lost."""
    # ruff: disable[SLF001]
    torch.cuda._lazy_init = _refuse  # whatever else would start CUDA comes through here
    _wrap(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", _returns(None))
    # torch has tables that know functions by their identity.
    with suppress(ImportError):
        from torch.jit._builtins import _register_builtin

        names = {*_FACTORIES.split(), "get_autocast_dtype", "histc", "is_autocast_enabled"}
        for name in vars(torch).keys() & names:
            _register_builtin(getattr(torch, name), f"aten::{name}")
    with suppress(AttributeError):
        nn.parameter.UninitializedTensorMixin._allowed_methods += [Tensor.to, Tensor.cuda]  # type: ignore[attr-defined]
    with suppress(ImportError):  # this is behind `with torch.device(...)` and `set_default_device`
        from torch.utils._device import DeviceContext, _device_constructors

        constructors = _device_constructors()
        constructors |= {getattr(function, "__wrapped__", function) for function in constructors}
        _wrap(DeviceContext, "__init__", _with_device_first)
    # ruff: enable[SLF001]
