"""Everything that we need from torch, and for which it has only a private name.

A later torch may rename any of them, and that must cost only what needs the name. So each is looked up under
one of the guards of `lacking`. A stand-in is always the choice that is right in every case, but slower.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules

from .errors import raise_as_documented
from .lacking import needed_for, optional, tried, unavailable

if TYPE_CHECKING:
    from torch.autograd.function import _SingleLevelFunction
    from torch.nn.modules.batchnorm import _BatchNorm as AnyBatchNorm
else:
    _SingleLevelFunction = torch.autograd.Function.__base__
    AnyBatchNorm = nn.BatchNorm1d.__base__

_SLOWER = "ops and layers are slower"
_TENSOR = torch.empty(0, device="cpu")


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *arguments: answer


def _assert_by_reading(verdict: Tensor, message: str) -> None:
    if not verdict:
        raise RuntimeError(message)


# Inside it, an op goes straight to its kernel, and records no derivative.
below_autograd: Callable[[], Any] = nullcontext
with optional(_SLOWER):
    below_autograd = torch._C._AutoDispatchBelowAutograd

any_requires_grad = _always(True)
with optional(_SLOWER):
    any_requires_grad = torch._C._any_requires_grad

_transforms_are_active = _always(True)
with optional(_SLOWER):
    _transforms_are_active = torch._C._are_functorch_transforms_active

# What `assert_all` calls, and what that becomes in an exported program.
ASSERTS: tuple[Any, ...] = (_assert_by_reading,)
with optional("checks of a tensor's contents wait for the GPU, and cannot be compiled"):
    ASSERTS = torch._assert_async, torch.ops.aten._assert_async.msg

_single_level_is_allowed = _allow_single_level = _always(False)
with optional("torch.func cannot transform our ops"):
    _single_level_is_allowed = torch._C._functorch.get_single_level_autograd_function_allowed
    _allow_single_level = torch._C._functorch.set_single_level_autograd_function_allowed

_fp32_precision = _always("ieee")
with optional("convolutions do not use TF32"):
    _fp32_precision = torch._C._get_fp32_precision_getter

# Whether the CPU has matrix units, which torch's products use for half dtypes.
CPU_HAS_AMX = True
with optional(_SLOWER):
    CPU_HAS_AMX = torch.cpu._is_amx_tile_supported()

# torch is retiring this tracer, and nothing is lost once it has gone. The private test is the quicker one.
is_jit_tracing = _always(False)
with suppress(AttributeError):
    is_jit_tracing = torch.jit.is_tracing
_is_jit_tracing = getattr(torch._C, "_is_tracing", is_jit_tracing)


@tried(instead=_always(False), loss=_SLOWER)
def is_eager() -> bool:
    """Whether nothing traces or transforms the calls. Whatever does needs the ops' registered derivatives."""
    return not (
        torch.compiler.is_compiling()
        or _transforms_are_active()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None  # that of make_fx
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def is_transformed() -> bool:
    """Whether this call runs inside one of `torch.func`'s transforms, and is not being compiled."""
    return not torch.compiler.is_compiling() and _transforms_are_active()


@tried(_TENSOR, instead=_always(True), loss=_SLOWER)
def is_batched_gradient(grad: Tensor) -> bool:
    """Whether it comes from `is_grads_batched`, whose older kind of vmap `is_eager` does not notice."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def follows_traced_inputs(tensor: Tensor) -> bool:
    """Whether `torch.jit.trace` is running, and `tensor` derives from the inputs that it was given."""
    if not is_jit_tracing():
        return False
    with needed_for("torch.jit.trace"):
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


@tried(nn.Module(), instead=_always(False), loss="layers are not fused")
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


@tried(instead=_always(True), loss="MinkowskiEngine's layers are not fused")
def saved_tensors_are_hooked() -> bool:
    """Whether something packs what autograd saves, as checkpointing does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Its own table, which unlike `named_children` repeats a shared layer."""
    with needed_for("spconv's tables and the conversion of batch norms"):
        return module._modules


_EDITS = itertools.count(1)  # with no count from torch, a tensor seems to be edited between any two looks


@tried(_TENSOR, instead=lambda tensor: next(_EDITS), loss=_SLOWER)
def edit_count(tensor: Tensor) -> int | None:
    """How often torch has written to it in place. An inference tensor keeps no count."""
    return None if tensor.is_inference() else tensor._version


@tried(torch.ops.aten.add.Tensor, instead=_always(()), loss="some ops have no derivatives")
def default_arguments(op: Any) -> tuple[Any, ...]:
    """One for each argument of the op; None where there is no default."""
    return tuple(argument.default_value for argument in op._schema.arguments)


def redispatch(op: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    """From an op's autograd kernel, goes on to the next transform or to the device's kernel."""
    try:
        keys = keys & torch._C._after_autograd_keyset
    except AttributeError as error:
        raise unavailable("derivatives and compilation", error) from error
    try:
        with below_autograd():
            return op.redispatch(keys, *arguments)
    except RuntimeError as error:  # a loaded or compiled program calls the op itself
        raise_as_documented(error)
        raise


class SingleLevelFunction(_SingleLevelFunction):
    """An autograd `Function` for the innermost transform alone. The dispatcher takes care of the others."""

    with optional("compiled autograd cannot run our ops"):
        _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def apply_at_this_level(function: type[SingleLevelFunction], *arguments: Any) -> Any:
    allowed = _single_level_is_allowed()
    _allow_single_level(True)
    try:
        return function.apply(*arguments)  # type: ignore[attr-defined]
    finally:
        _allow_single_level(allowed)


def forward_mode_on() -> AbstractContextManager[None]:
    with needed_for("forward-mode derivatives"):
        return forward_ad._set_fwd_grad_enabled(True)


@tried(instead=_always(True), loss=_SLOWER)
def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Tensors made inside, from `unwrapped` ones, outlive any transform and inference mode."""
    with needed_for("sparse tensors under torch.func"):
        from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    with temporarily_clear_interpreter_stack(), torch.inference_mode(False):
        yield


def unwrapped(coords: Tensor) -> Tensor:
    """Integer coordinates without the wrappers of `torch.func`, which must not outlive their transform."""
    if not is_transformed():
        return coords
    with needed_for("sparse tensors under torch.func"):
        while isinstance(coords, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(coords):
            if torch._C._functorch.is_batchedtensor(coords):
                raise NotImplementedError(
                    "SparseTensor: vmap can map over features and weights, but not over coordinates. Give"
                    " each cloud a batch id in one tensor instead"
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
    ASSERTS[0](verdict, message)


def assume(condition: bool) -> None:
    """Tells export something about a size that depends on the data. The program asserts it."""
    with needed_for("torch.export of a batch norm after a strided layer"):
        torch._check(condition)


def needs_values(error: BaseException) -> bool:
    """Whether tracing stopped because the code went by what a tensor holds."""
    return type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException")


def script_as_op(function: Callable[..., Any], op_name: str) -> None:
    """Makes TorchScript compile a call of `function` to that op, in place of reading its source."""
    with suppress(ImportError):  # a torch without TorchScript has nothing to tell
        from torch.jit._builtins import _register_builtin

        _register_builtin(function, op_name)


def add_to_onnx_graph(nodes: list[Any]) -> None:
    """From within a translation. The public way cannot make a node with any number of outputs."""
    with needed_for("ONNX export"):
        from torch.onnx._internal.exporter import _core  # needs the `onnx` extra

        assert _core.current_tracer is not None
        _core.current_tracer.nodes.extend(nodes)


def register_pytree(kind: type, *functions: Any, **options: Any) -> None:
    with optional(f"a {kind.__name__} cannot be an input or a result of torch.export or torch.func"):
        torch.utils._pytree.register_pytree_node(kind, *functions, **options)


def attribute_key(name: str) -> Any:
    """How a path through a pytree names an attribute."""
    with needed_for("torch.export of a SparseTensor"):
        return torch.utils._pytree.GetAttrKey(name)


def tree_leaves(tree: Any) -> list[Any]:
    with needed_for("SparseTensor.record_stream and the check command"):
        return torch.utils._pytree.tree_leaves(tree)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which takes a second to import the compiler."""
    with optional("importing points_kernels is slower"):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function
    return torch.compiler.disable(function)


class _Switches(ModuleType):
    """Settings that compiled code must follow, and that the compiler can neither trace nor guard by itself.

    It reads a module's attribute as it stands, and again before each call, to recompile if that has changed.
    """

    @property
    def conv_tf32(self) -> bool:
        """What `torch.nn.Conv3d` follows. Unlike `cudnn.allow_tf32`, it can be read however it was set."""
        return _fp32_precision("cuda", "conv") == "tf32"


switches = _Switches("switches")
