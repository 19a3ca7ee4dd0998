"""`lstsq`, which takes the place of `torch.linalg.lstsq`."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from ..runtime.host import needs_float64
from . import complex_data, real_data, spectrum

__all__ = ["lstsq"]

DRIVERS = (None, "gels", "gelsy", "gelsd", "gelss")
DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


@needs_float64
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """Minimise `‖A @ solution - B‖`, with the arguments and the named tuple of `torch.linalg.lstsq`.

    Where that leaves the solution open, it is the one of least norm, on every device. A problem that is not finite
    is NaN, and a NaN in `B` spoils only its column. The solution and the residuals are differentiable.

    Args:
        A: (*, N, D), real or complex, in single or double precision.
        B: (*, N, K), whose batch broadcasts with that of `A`; or vectors of the shape `A.shape[:-1]`.
        rcond: singular values of `A` that are at most this share of the largest count as zero. 0 or less means the
            dtype's eps. Without it, only what the rounding of `A` has blurred counts as zero, in any units.
        driver: it only chooses the fields, as below.

    Returns:
        solution: (*, D, K), or (*, D) for vectors.
        residuals: (*, K), the sums of the squared residuals, if N > D and the driver is "gels", "gelsd" or "gelss".
        rank: with the batch shape of `A`.
        singular_values: (*, min(N, D)), for "gelsd" and "gelss". A field that is not filled is empty.

    Raises:
        RuntimeError: for bad arguments, as in torch.

    Example:
        >>> import torch
        >>> from torchlinreg.linalg import lstsq
        >>> A = torch.tensor([[1.0, 1.0], [2.0, 2.0], [3.0, 3.0]])
        >>> result = lstsq(A, torch.tensor([2.0, 4.0, 6.0]))
        >>> result.solution, result.rank
        (tensor([1., 1.]), tensor(1))
    """
    A, B = _checked_tensors(A, B)
    is_vector = _is_vector(A.shape, B.shape)
    if driver is not None:
        driver = driver.lower() if isinstance(driver, str) else driver
        if driver not in DRIVERS:
            raise RuntimeError(f"driver must be one of {', '.join(map(repr, DRIVERS))}; got {driver!r}")
    if rcond is not None:
        rcond = _to_share(rcond, A.dtype)
    with_residuals = driver in ("gels", "gelsd", "gelss") and A.shape[-2] > A.shape[-1]
    solve = complex_data.solve if A.is_complex() else real_data.solve
    solution, residuals, rank = solve(A, B.unsqueeze(-1) if is_vector else B, rcond, with_residuals)
    nothing = A.new_empty(0, dtype=complex_data.REAL.get(A.dtype, A.dtype))
    values = nothing
    if driver in ("gelsd", "gelss"):
        values = complex_data.singular_values(A) if A.is_complex() else spectrum.singular_values(A)
    solution = solution.squeeze(-2) if is_vector else solution.mT
    return torch.return_types.linalg_lstsq((solution, nothing if residuals is None else residuals, rank, values))  # type: ignore[attr-defined]


def _checked_tensors(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    for name, value in ("A", A), ("B", B):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}; torchlinreg.fit takes other arrays")
        if value.layout is not torch.strided:
            raise RuntimeError(f"{name} is sparse ({value.layout}); pass {name}.to_dense()")
    if A.device != B.device:
        raise RuntimeError(f'B is on {B.device}, but A on {A.device}; pass B.to("{A.device}")')
    if A.dtype is not B.dtype or A.dtype not in DTYPES:
        if torch.amp.is_autocast_available(A.device.type) and torch.is_autocast_enabled(A.device.type):
            A, B = (t.float() if t.dtype in (torch.float16, torch.bfloat16) else t for t in (A, B))
        if A.dtype is not B.dtype or A.dtype not in DTYPES:
            raise RuntimeError(
                f"A has dtype {A.dtype} and B {B.dtype}; cast both to one of float32, float64, complex64 and complex128"
            )
    return A, B


def _is_vector(a: torch.Size, b: torch.Size) -> bool:
    """It raises if the shapes do not go together."""
    if len(a) < 2:
        raise RuntimeError(f"A has shape {tuple(a)}, but must be (*, N, D); for a single column pass A[:, None]")
    rows = a[:-1]
    if (b if len(b) < len(a) else b[:-1]) == rows:
        return len(b) < len(a)
    if len(a) != len(b) or a[-2] != b[-2] or any(m != n and m != 1 and n != 1 for m, n in zip(a[:-2], b, strict=False)):
        raise RuntimeError(
            f"B has shape {tuple(b)}, but A {tuple(a)}; pass vectors of the shape {tuple(a[:-1])}, "
            f"or matrices (*, {a[-2]}, K) with as many dimensions as A, and a batch that broadcasts with its own"
        )
    return False


def _to_share(rcond: Any, dtype: torch.dtype) -> float:
    if not isinstance(rcond, numbers.Real | Tensor) or math.isnan(rcond):
        raise RuntimeError(f"rcond must be None or a number, got {rcond!r}")
    return float(rcond) if float(rcond) > 0 else torch.finfo(dtype).eps
