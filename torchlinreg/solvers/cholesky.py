"""The first rung: Cholesky on float64 moments, with a certificate and, where needed, refinement."""

import torch
from torch import Tensor

from ..kernels import Backend
from ..problem import Problem
from ..solution import UNSETTLED, Solution, solve_in_chunks
from ..tolerances import ACCURACY, GRADIENT_ACCURACY, MAX_REFINEMENTS, RANGE, judge_design, judge_step

# Asking a GPU whether to refine would stall it, so there the count is fixed. These settle
# condition numbers up to about 1e3 in float32 and 1e4 in float64; other problems climb.
GPU_REFINEMENTS = {torch.float32: 0, torch.float64: 1}


def solve(problem: Problem, backend: Backend) -> tuple[Solution, bool]:
    """The solution, UNSETTLED where it cannot be certified, and a promise that it nowhere is."""
    if fused := backend.fused_cholesky(problem):
        return fused
    columns = problem.features + problem.targets + 1
    numbers_each = columns * max(min(problem.rows, 256), problem.features)
    return solve_in_chunks(problem, numbers_each, lambda part: _solve(part, backend)), False


def is_last_round(problem: Problem, refinement: int, hopeful: Tensor) -> bool:
    """Whether to stop refining, given the targets that it may yet settle."""
    if problem.on_gpu:
        return refinement == GPU_REFINEMENTS[problem.dtype]
    return refinement == MAX_REFINEMENTS or not hopeful.any()


class Factor:
    """The Cholesky factor of the lower triangle of `gram`; NaN where that is not positive definite."""

    def __init__(self, gram: Tensor) -> None:
        upper, failed = torch.linalg.cholesky_ex(gram.mT, upper=True)
        self.lower, size = upper.mT, gram.shape[-1]
        self.lower[:, :1, :1].masked_fill_(failed[:, None, None] != 0, torch.nan)
        # inv(L) is triangular, so taking its columns in blocks saves half of the work.
        identity, step = torch.eye(size, dtype=gram.dtype, device=gram.device), max(128, -(-size // 4))
        self.inverse_diagonal = gram.new_empty(gram.shape[:2])
        for first in range(0, size, step):
            block = identity[first:, first : first + step]
            block = torch.linalg.solve_triangular(self.lower[:, first:, first:], block, upper=False)
            self.inverse_diagonal[:, first : first + step] = block.square_().sum(1)

    def solve(self, right: Tensor) -> Tensor:
        """`right` and the result are (b, K, n)."""
        half = torch.linalg.solve_triangular(self.lower.mT, right, upper=True, left=False)
        return torch.linalg.solve_triangular(self.lower, half, upper=False, left=False)


class NormalEquations:
    """A problem's moments, centred, factored and judged. Pairs hold the columns of X, then those of y."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        products, squares, shift, self.rows, noise = backend.moments(problem)
        features, self.ridge = problem.features, problem.ridges()[:, None]
        self.weight, sums = products[:, :1, 0], products[:, 1:, 0]
        mean = sums / self.weight if problem.intercept else torch.zeros_like(sums)
        raw = torch.cat([products[:, 1:, 1:].diagonal(0, 1, 2) + self.ridge, squares], 1)
        self.origin = shift + mean
        self.raw, self.centred, self.drift = (
            t.tensor_split([features], 1) for t in (raw, raw - mean * sums, shift - self.origin + mean)
        )
        self.blank = (squares == 0) & (sums[:, features:] == 0)
        centred = products[:, 1:, 1:].baddbmm(sums[..., None], mean[:, None, :features], alpha=-1)
        gram, self.right = centred.tensor_split([features], 1)
        gram.diagonal(0, 1, 2).add_(self.ridge)

        self.factor = Factor(gram)
        diagonal = self.factor.inverse_diagonal
        self.scales = (self.centred[0] + self.weight * self.origin[:, :features].square()).sqrt()
        self.contraction, self.usable = judge_design(
            (diagonal * self.raw[0]).sum(1, keepdim=True),
            (diagonal.sqrt() * self.scales).sum(1, keepdim=True),
            diagonal.sum(1, keepdim=True) + 1 / self.weight,
            features, noise, problem.cutoff,
        )  # fmt: skip

    def can_invert(self, dtype: torch.dtype) -> Tensor:
        """(b,): where the factor's inverse is accurate enough with no refinement, as for a gradient."""
        return (self.usable & (self.contraction < GRADIENT_ACCURACY[dtype]))[:, 0]


def _solve(problem: Problem, backend: Backend) -> Solution:
    normal = NormalEquations(problem, backend)
    (x_raw, y_raw), (x_centred, y_centred), (x_drift, y_drift) = normal.raw, normal.centred, normal.drift
    right, origin, usable = normal.right, normal.origin, normal.usable
    coef, offset, moved = torch.zeros_like(right), torch.zeros_like(y_raw), y_raw
    for refinement in range(MAX_REFINEMENTS + 1):
        step = normal.factor.solve(right)
        coef, offset = coef + step, offset + y_drift - (step * x_drift[:, None]).sum(-1)
        moved = moved + (step.square() * x_raw[:, None]).sum(-1)
        size = (coef.square() * x_centred[:, None]).sum(-1).maximum(y_centred)
        accepted = usable & judge_step(normal.contraction, moved, size, normal.blank, ACCURACY[problem.dtype])
        if is_last_round(problem, refinement, usable & ~accepted & (size < RANGE)):
            break
        found = backend.residual_products(problem, origin, torch.cat([offset[..., None], coef], -1))
        right = found[..., 1:] - found[..., :1] * x_drift[:, None] - normal.ridge[..., None] * coef
        y_drift, moved = found[..., 0] / normal.weight * problem.intercept, torch.zeros_like(moved)
    return Solution.through(
        problem, coef, origin, offset, torch.where(accepted, problem.features, UNSETTLED), normal.rows
    )
