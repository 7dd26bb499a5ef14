"""Everything that we need from torch, and for which it has only a private name."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.nn.modules import batchnorm
from torch.nn.modules import module as _modules
from torch.utils import _pytree

pytree = _pytree
AnyBatchNorm = batchnorm._BatchNorm

# Inside it, an op goes straight to its kernel, and records no derivative.
below_autograd = torch._C._AutoDispatchBelowAutograd

any_requires_grad = torch._C._any_requires_grad

# What `assert_all` calls, and what that becomes in an exported program.
ASSERTS = torch._assert_async, torch.ops.aten._assert_async.msg

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY  # that of make_fx
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def is_eager() -> bool:
    """Whether nothing traces or transforms the calls. Whatever does needs the ops' registered derivatives."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(_PROXY_MODE) is not None
        or torch._C._get_dispatch_mode(_FAKE_MODE) is not None
    )


def is_transformed() -> bool:
    """Whether this call runs inside one of `torch.func`'s transforms, and is not being compiled."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_batched_gradient(grad: Tensor) -> bool:
    """Whether it comes from `is_grads_batched`, whose older kind of vmap `is_eager` does not notice."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def follows_traced_inputs(tensor: Tensor) -> bool:
    """Whether `torch.jit.trace` is running, and `tensor` derives from the inputs that it was given."""
    if not torch.jit.is_tracing():
        return False
    pending, seen = [torch._C._get_value_trace(tensor)], set()  # type: ignore[attr-defined]
    while pending:
        value = pending.pop()
        if value.unique() in seen:
            continue
        seen.add(value.unique())
        # The traced module is a parameter of the graph too, and the one of a class type.
        if value.node().kind() == "prim::Param" and value.type().kind() != "ClassType":
            return True
        pending += value.node().inputs()
    return False


def can_bypass(module: nn.Module) -> bool:
    """Whether a call of `module` would run its class's `forward`, and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
    )


def saved_tensors_are_hooked() -> bool:
    """Whether something packs what autograd saves, as checkpointing does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Its own table, which unlike `named_children` repeats a shared layer."""
    return module._modules


def edit_count(tensor: Tensor) -> int | None:
    """How often torch has written to it in place. An inference tensor keeps no count."""
    return None if tensor.is_inference() else tensor._version


def default_arguments(op: Any) -> tuple[Any, ...]:
    """One for each argument of the op; None where there is no default."""
    return tuple(argument.default_value for argument in op._schema.arguments)


def changes_its_inputs(op: Any) -> bool:
    return op._schema.is_mutable


def redispatch(op: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    """From an op's autograd kernel, goes on to the next transform or to the device's kernel."""
    with below_autograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """An autograd `Function` for the innermost transform alone. The dispatcher takes care of the others."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def apply_at_this_level(function: type[SingleLevelFunction], *arguments: Any) -> Any:
    allowed = torch._C._functorch.get_single_level_autograd_function_allowed()
    torch._C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*arguments)  # type: ignore[attr-defined]
    finally:
        torch._C._functorch.set_single_level_autograd_function_allowed(allowed)


def forward_mode_on() -> AbstractContextManager[None]:
    return forward_ad._set_fwd_grad_enabled(True)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Tensors made inside, from `unwrapped` ones, outlive any transform and inference mode."""
    with temporarily_clear_interpreter_stack(), torch.inference_mode(False):
        yield


def unwrapped(coords: Tensor) -> Tensor:
    """Integer coordinates without the wrappers of `torch.func`, which must not outlive their transform."""
    if not is_transformed():
        return coords
    while isinstance(coords, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(coords):
        if torch._C._functorch.is_batchedtensor(coords):
            raise NotImplementedError(
                "SparseTensor: vmap can map over features and weights, but not over coordinates. Give each"
                " cloud a batch id in one tensor instead"
            )
        if torch._C._functorch.is_functionaltensor(coords):
            torch._sync(coords)
        coords = torch._C._functorch.get_unwrapped(coords)
    return coords


def assert_all(valid: Tensor, message: str) -> None:
    """Without a host sync. vmap has no rule for an assert, so all of its samples are checked at once."""
    verdict = valid.all()
    if is_transformed():
        verdict = torch.func.debug_unwrap(verdict).all()
    torch._assert_async(verdict, message)


def add_to_onnx_graph(nodes: list[Any]) -> None:
    """From within a translation. The public way cannot make a node with any number of outputs."""
    from torch.onnx._internal.exporter import _core  # needs the `onnx` extra

    assert _core.current_tracer is not None
    _core.current_tracer.nodes.extend(nodes)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which takes a second to import the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class _Switches(ModuleType):
    """Settings that compiled code must follow, and that the compiler can neither trace nor guard by itself.

    It reads a module's attribute as it stands, and again before each call, to recompile if that has changed.
    """

    @property
    def conv_tf32(self) -> bool:
        """What `torch.nn.Conv3d` follows. Unlike `cudnn.allow_tf32`, it can be read however it was set."""
        return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


switches = _Switches("switches")
