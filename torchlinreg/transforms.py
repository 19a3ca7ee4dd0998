"""What torch is doing to the running code. The private names that tell are read here only."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])
_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


def is_forward_mode() -> bool:
    """Inside `forward_ad.dual_level`, which `torch.func.jvp` enters too."""
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    """Under `torch.compile`, `torch.func` or a tracer, where the data cannot be looked at."""
    if torch.compiler.is_compiling() or is_transformed() or torch._C._is_tracing():
        return True
    return bool(torch._C._len_torch_dispatch_stack()) and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def is_transformed() -> bool:
    """Under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_batched(gradient: Tensor) -> bool:
    """Under `is_grads_batched` or `vectorize` of `torch.autograd`, whose vmap shows in the tensor alone."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory has the opposite sign, or it is autograd's zeros without any. A kernel cannot read either."""
    return tensor.is_neg() or tensor._is_zerotensor()


def in_memory(tensor: Tensor) -> Tensor:
    """`tensor` as a kernel can read it. A gradient may also be sparse."""
    if torch.compiler.is_compiling():
        return tensor
    return tensor.to_dense() if tensor.is_sparse else tensor.clone() if is_lazy(tensor) else tensor


def never_compiled(function: Function) -> Function:
    """Keep Dynamo out of code that looks at its data, or passes addresses: it frees a tensor after its last use.

    `torch.compiler.disable` as a decorator would import Dynamo, which takes a second.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        chosen = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*arguments, **options)

    return cast(Function, call)


def to_numpy(constant: Tensor) -> np.ndarray:
    """A tensor that has no derivative, such as labels. `torch.func.grad` wraps even those."""
    with torch._C._DisableFuncTorch():
        return constant.numpy(force=True)


def needs_derivative(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    if value.requires_grad and torch.is_grad_enabled():
        return True
    return is_forward_mode() and (is_traced() or forward_ad.unpack_dual(value).tangent is not None)
