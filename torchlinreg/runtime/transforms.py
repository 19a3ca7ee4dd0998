"""What torch is doing to the running code. The private names that tell are read here only."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])
_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


def is_forward_mode() -> bool:
    """Inside `forward_ad.dual_level`, which `torch.func.jvp` enters too."""
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    """Under `torch.compile`, `torch.func` or a tracer, where the data cannot be looked at."""
    return torch.compiler.is_compiling() or is_transformed() or _is_under_tracer()


def can_read(tensor: Tensor) -> bool:
    """Whether the code may branch on this tensor's numbers."""
    return not (tensor.is_meta or is_traced())


def _is_under_tracer() -> bool:
    """`make_fx`, `torch.jit.trace`, `torch.export` or `FakeTensorMode`. Unlike Dynamo they cannot leave a gap."""
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        return True
    if torch._C._is_torch_function_mode_enabled() and _get_dispatch_mode_pre_dispatch(_TRACING_MODES[0]):
        return True
    return torch._C._is_tracing()


def _is_functionalized() -> bool:
    """There `numpy()` returns memory that was never written."""
    functorch = torch._C._functorch
    return any(level.key() == functorch.TransformType.Functionalize for level in functorch.get_interpreter_stack())


def refuse_tracing(what: str, *values: object) -> None:
    """Raise under a tracer, or for a tensor without numbers. `torch.compile`, `vmap` and `grad` pass."""
    if torch.compiler.is_dynamo_compiling():
        return
    if _is_under_tracer() or (is_transformed() and _is_functionalized()):
        raise ValueError(
            f"{what} does not support tracing by make_fx, jit.trace, export, functionalize or FakeTensorMode, "
            "because it reads the numbers of its data; call it outside the traced code, and pass its result in"
        )
    for value in values:
        if isinstance(value, Tensor) and (value.is_meta or isinstance(value, FakeTensor)):
            raise ValueError(
                f"{what} does not support tracing shapes with a {'meta' if value.is_meta else 'fake'} tensor, "
                "because it reads the numbers of its data; pass a real tensor"
            )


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
    """For code that looks at its data, or passes addresses: `torch.compile` leaves it out, and tracers are refused."""
    public_name = ".".join(part for part in function.__qualname__.split(".") if not part.startswith("_"))
    return outside_dynamo(function, refuse_as=public_name or "this call")


def outside_dynamo(function: Function, refuse_as: str = "") -> Function:
    """Dynamo frees a tensor after its last use, while a kernel may still have its address.

    `torch.compiler.disable` as a decorator would import Dynamo, which takes a second.
    """

    def call(*arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(call)(*arguments, **options)
        if refuse_as:
            refuse_tracing(refuse_as, *arguments, *options.values())
        return function(*arguments, **options)

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # Dynamo limits the compilations of each code
    return cast(Function, functools.wraps(function)(call))


def to_numpy(constant: Tensor) -> np.ndarray:
    """A tensor that has no derivative, such as labels. `torch.func.grad` wraps even those."""
    refuse_tracing("a result in NumPy", constant)
    with torch._C._DisableFuncTorch():
        return constant.numpy(force=True)


def below_autograd() -> Any:
    """A context in which an operator goes straight to its kernel."""
    return torch._C._AutoDispatchBelowAutograd()


def has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and is_forward_mode() and forward_ad.unpack_dual(value).tangent is not None


def needs_derivative(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    if value.requires_grad and torch.is_grad_enabled():
        return True
    return is_forward_mode() and (is_traced() or has_tangent(value))
