"""A complex problem as a real one, with twice the rows and twice the columns.

Its unknowns are the parts of the conjugate solution, and it has each singular value of A twice. So it has the same
least norm, the same truncation and the same derivatives.
"""

import torch
from torch import Tensor

from ..problem import work_space_of
from ..runtime.transforms import can_read
from . import real_data, spectrum
from .real_data import Answer

REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def solve(A: Tensor, B: Tensor, rcond: float | None, with_residuals: bool) -> Answer:
    """A large batch goes in pieces, whose real copies stay in the cache."""
    pieces = 2 * A.nbytes // (8 * work_space_of(A.device)) + 1 if can_read(A) else 1
    if pieces == 1 or A.shape[:-2].numel() == 1:
        return _solve_whole(A, B, rcond, with_residuals)
    axis = max(range(A.ndim - 2), key=A.size)
    designs = A.chunk(pieces, axis)
    targets = B.chunk(pieces, axis) if B.shape[axis] > 1 else [B] * len(designs)
    solutions, residuals, ranks = zip(
        *(_solve_whole(*pair, rcond, with_residuals) for pair in zip(designs, targets, strict=True)), strict=True
    )
    return Answer(
        torch.cat(solutions, axis), torch.cat(residuals, axis) if with_residuals else None, torch.cat(ranks, axis)
    )


def singular_values(A: Tensor) -> Tensor:
    return spectrum.singular_values(_as_real(A.detach()))[..., ::2].contiguous()


def _solve_whole(A: Tensor, B: Tensor, rcond: float | None, with_residuals: bool) -> Answer:
    found = real_data.solve(_as_real(A), torch.cat([B.real, B.imag], -2), rcond, with_residuals, multiplicity=2)
    solution = torch.complex(found.solution[..., ::2], -found.solution[..., 1::2])
    return Answer(solution, found.residuals, (found.rank + 1) // 2)


def _as_real(A: Tensor) -> Tensor:
    """(*, 2N, 2D). An entry a + ib becomes (a, b) in the upper half, and (b, -a) in the lower."""
    one_and_i = torch.view_as_complex(torch.eye(2, dtype=REAL[A.dtype], device=A.device))
    return torch.view_as_real((A.unsqueeze(-3) * one_and_i.conj()[:, None, None]).flatten(-3, -2)).flatten(-2)
