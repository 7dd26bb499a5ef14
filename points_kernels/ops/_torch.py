"""What the eager fast paths need to know from torch, which has only private names for it."""

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules

# Inside it, an op goes straight to its kernel, and records no derivative.
below_autograd = torch._C._AutoDispatchBelowAutograd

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
