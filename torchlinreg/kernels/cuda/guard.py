"""Launch a kernel, and trust each compiled variant of it only once it has agreed with plain torch.

Triton compiles a kernel anew for each card, dtype, block size and alignment, on the user's machine
and with the user's version. Any of those variants may fail to build, or be wrong.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fallback import describe_error, warn_of_portable_route
from .operands import LOAD_BYTES

# The kernels ask for each fused multiply-add by name. Left to the compiler, each thread would fuse its own
# product into `tl.sum(a * b)`. Their copies of the sum would then differ, and any of them might be stored.
COMPILER_OPTIONS = {"enable_fp_fusion": False}
# A wanted value says something about a kernel if it is this many times its allowed error. Zeros say nothing.
SIGNIFICANT = 100


class Unusable(Exception):
    """A launch has no results that may be used. The caller takes the portable route."""


class Comparison(NamedTuple):
    """Some of a kernel's results. An entry counts where `wanted` and `allowed` are finite."""

    name: str
    found: Tensor
    wanted: Tensor
    allowed: Tensor | float


Comparisons = Iterable[Comparison]
Compare = Callable[[], Comparisons]
# Whether each variant is trusted. One that is still unchecked has no entry.
_verdicts: dict[Hashable, bool] = {}


def launch(
    compare: Compare, kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: int
) -> None:
    """`launch_unchecked`, or `Unusable`. `compare` is called after a launch of a variant that is still unchecked."""
    variant = variant_of(kernel, device, arguments, constants)
    trusted = _verdicts.get(variant)
    if trusted is False or (trusted is None and _is_capturing(device)):  # a CUDA graph cannot wait for a comparison
        raise Unusable
    try:
        launch_unchecked(kernel, programs, device, *arguments, **constants)
    except Exception as error:
        raise _reject(variant, f"a Triton kernel cannot be built or launched ({describe_error(error)})") from None
    if trusted:
        return
    significant: dict[str, bool] = {}
    for name, found, wanted, allowed in compare():
        counts = (wanted + allowed).isfinite()
        if (counts & ~((found - wanted).abs() <= allowed)).any():
            cause = f"the Triton kernel {kernel.__name__} with {constants} differs from plain torch in its {name}"
            raise _reject(variant, cause)
        significant[name] = significant.get(name) or bool((counts & (wanted.abs() > SIGNIFICANT * allowed)).any())
    if not (significant and all(significant.values()) and _verdicts.setdefault(variant, True)):
        raise Unusable


def launch_unchecked(kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: int) -> None:
    """Run on the current stream of the data's device, which need not be the current device."""
    with _made_current(device):
        kernel[(programs,)](*arguments, **constants, **COMPILER_OPTIONS)


def variant_of(kernel: Any, device: torch.device, arguments: tuple[Any, ...], constants: dict[str, int]) -> Hashable:
    """What Triton compiles for. The kernels tell it to ignore a size's value, unless that needs 64 bits."""
    forms = [value >= 2**31 if type(value) is int else _form(value) for value in arguments]
    return kernel.__name__, device, *forms, *constants.items()


def _form(value: Any) -> Hashable:
    if type(value) is int:  # a stride
        return value == 1, value % 16 == 0, value >= 2**31
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    return (value.dtype, value.data_ptr() % LOAD_BYTES == 0) if isinstance(value, Tensor) else value is None


def _made_current(device: torch.device) -> torch.cuda.device:
    """Triton's interpreter takes host tensors too."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _is_capturing(device: torch.device) -> bool:
    with _made_current(device):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _reject(variant: Hashable, cause: str) -> Unusable:
    _verdicts[variant] = False
    warn_of_portable_route(cause)
    return Unusable()
