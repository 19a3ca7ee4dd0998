"""Real least squares as a fit without an intercept."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import derivatives
from ..inputs.arguments import to_problem
from ..inputs.axes import NO_AXES
from ..inputs.memory import check_model
from ..model import LinearModel
from ..problem.solution import Solution
from ..problem.tolerances import DOUBLE_CUTOFF
from ..runtime.transforms import can_read
from . import truncation


class Answer(NamedTuple):
    solution: Tensor  # (*, K, D)
    residuals: Tensor | None  # (*, K)
    rank: Tensor  # with the batch shape of A


def solve(A: Tensor, B: Tensor, rcond: float | None, with_residuals: bool, multiplicity: int = 1) -> Answer:
    """B is a batch of matrices. Singular values come in runs of `multiplicity`, which `rcond` must not split."""
    if not (A.shape[-2] and A.shape[-1]):
        residuals = B.square().sum(-2) + A.sum((-2, -1))[..., None] if with_residuals else None
        return Answer(B.mT @ A, residuals, A.new_zeros(A.shape[:-2], dtype=torch.int64))
    if rcond is None:
        found = _fit(A, B, None)
        return Answer(found.coef, _squared_residuals(found, A, B) if with_residuals else None, _rank(found, A))

    is_wide, dtype = A.shape[-2] < A.shape[-1], A.dtype
    basis, rank = truncation.kept_directions(A.mT if is_wide else A, rcond, multiplicity)
    if basis is not None and is_wide:  # only these combinations of the equations count
        A, B = truncation.multiply(basis.mT, A), truncation.multiply(basis.mT, B)
    elif basis is not None:  # the solution is a combination of these vectors
        A = truncation.multiply(A, basis)
    found = _fit(A, B, DOUBLE_CUTOFF)
    solution = found.coef if basis is None or is_wide else truncation.multiply(found.coef, basis.mT)
    return Answer(solution.to(dtype), _squared_residuals(found, A, B).to(dtype) if with_residuals else None, rank)


def _fit(A: Tensor, B: Tensor, cutoff: float | None) -> Solution:
    problem, _ = to_problem(A, B, intercept=False, nan_policy="propagate", rcond=cutoff, many_targets=True)
    check_model("the solution", problem, problem.count)
    return derivatives.solve(problem, "auto", "propagate")


def _squared_residuals(found: Solution, A: Tensor, B: Tensor) -> Tensor:
    return LinearModel(found, True, NO_AXES).residuals(A, B).square().sum(-2)


def _rank(found: Solution, A: Tensor) -> Tensor:
    """A fit gives the rank 0 to a target that is not finite, so that rank is found again from A alone."""
    if found.counts.numel() and can_read(A):
        rank = found.counts.as_strided(A.shape[:-2], found.counts.stride()[:-2])  # of each design's first target
        if rank.all() if rank.ndim else rank:
            return rank.contiguous()
    return _fit(A.detach(), A.new_zeros(*A.shape[:-1], 1), None).counts[..., 0, 0].contiguous()
