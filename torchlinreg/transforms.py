"""What torch is doing to the running code. The private names that tell are read here only."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_forward_mode() -> bool:
    """Inside `forward_ad.dual_level`, which `torch.func.jvp` enters too."""
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    """Under `torch.compile`, `torch.jit.trace` or `torch.func`, where the data cannot be looked at."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def needs_derivative(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    if value.requires_grad and torch.is_grad_enabled():
        return True
    return is_forward_mode() and (is_traced() or forward_ad.unpack_dual(value).tangent is not None)
