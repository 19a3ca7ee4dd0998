"""Solve the normal equations from float64 moments, with a certificate and, where needed, refinement.

On a GPU each operation here is a launch, and on a small job the launches are all of its cost.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from ...problem import Problem
from ...problem.solution import UNSETTLED, Solution, solve_in_chunks
from ...problem.statistics import Moments, dots, plus_dots
from ...problem.tolerances import (
    ACCURACY,
    GRADIENT_ACCURACY,
    MAX_REFINEMENTS,
    RANGE,
    judge_design,
    judge_error,
    judge_residual,
    judge_step,
)
from ...runtime.devices import is_gpu
from . import products

# Asking a GPU whether to refine would stall it, so there the count is fixed. These settle
# condition numbers up to about 1e3 in float32 and 1e4 in float64; other problems climb.
GPU_REFINEMENTS = {torch.float32: 0, torch.float64: 1}

# On the CPU, and on a GPU.
MIN_INVERSE_BLOCK = 128, 1024

ResidualProducts = Callable[[Problem, Tensor, Tensor], Tensor]


def solve(
    problem: Problem,
    moments: Callable[[Problem], Moments] = products.moments,
    residual_products: ResidualProducts = products.residual_products,
) -> Solution:
    """The solution, UNSETTLED where it cannot be certified. The two primitives may be another back end's."""
    columns = problem.features + problem.targets + 1
    numbers_each = columns * max(min(problem.rows, 256), problem.features)
    return solve_in_chunks(
        problem, numbers_each, lambda part: NormalEquations(part, moments(part)).solve(residual_products)
    )


def most_refinements(problem: Problem) -> int:
    """A GPU takes them all. The CPU stops once no further one can settle a target."""
    return GPU_REFINEMENTS[problem.dtype] if problem.on_gpu else MAX_REFINEMENTS


class Factor:
    """The Cholesky factor L of the lower triangle of `gram`; NaN where that is not positive definite.

    `inverse_norms` are the norms of the columns of inv(L). Their squares are the diagonal of inv(gram).
    """

    def __init__(self, gram: Tensor) -> None:
        upper, failed = torch.linalg.cholesky_ex(gram.mT, upper=True)
        self.lower, size = upper.mT, gram.shape[-1]
        self.lower[:, :1, :1].masked_fill_(failed[:, None, None] != 0, torch.nan)
        # inv(L) is triangular, so taking its columns in blocks saves half of the work, at the price of launches.
        identity, step = (
            torch.eye(size, dtype=gram.dtype, device=gram.device),
            max(MIN_INVERSE_BLOCK[is_gpu(gram.device)], -(-size // 4)),
        )
        self.inverse_norms = gram.new_empty(gram.shape[:2])
        for first in range(0, size, step):
            block = identity[first:, first : first + step]
            block = torch.linalg.solve_triangular(self.lower[:, first:, first:], block, upper=False)
            torch.linalg.vector_norm(block, dim=1, out=self.inverse_norms[:, first : first + step])

    def solve(self, right: Tensor) -> Tensor:
        """`right` and the result are (b, K, n)."""
        half = torch.linalg.solve_triangular(self.lower.mT, right, upper=True, left=False)
        return torch.linalg.solve_triangular(self.lower, half, upper=False, left=False)


class Iterate(NamedTuple):
    """Planes on their way to the solution. `step` and `size` are those of `tolerances.judge_error`."""

    coef: Tensor  # (b, K, D)
    offset: Tensor  # (b, K), above the origin
    step: Tensor  # (b, K)
    size: Tensor  # (b, K)


class NormalEquations:
    """A problem's moments, centred, factored and judged. Pairs hold the columns of X, then those of y.

    `origin` is the mean, rounded to the results' dtype, and `drift` the mean less the origin.
    """

    def __init__(self, problem: Problem, moments: Moments) -> None:
        self.problem, self.moments, features = problem, moments, problem.features
        self.weight, sums = moments.products[:, :1, 0], moments.products[:, 1:, 0]
        mean = sums / self.weight if problem.intercept else torch.zeros_like(sums)
        self.origin = torch.add(moments.shift, mean, out=torch.empty_like(mean, dtype=problem.dtype)).double()
        self.drift = (moments.shift - self.origin + mean).tensor_split([features], 1)

        uncentred = moments.products[:, 1:, 1:]
        centred = uncentred.addcmul(sums[..., None], mean[:, None, :features], value=-1)
        gram, self.right = centred.tensor_split([features], 1)
        x_raw, x_centred = uncentred.diagonal(0, 1, 2), gram.diagonal(0, 1, 2)
        self.ridge = problem.ridges()[:, None] if problem.penalty.has_ridge else None
        if self.ridge is not None:
            x_raw, x_centred = x_raw + self.ridge, x_centred.add_(self.ridge)
        self.raw = x_raw, moments.squares
        self.centred = x_centred, moments.squares.addcmul(sums[:, features:], mean[:, features:], value=-1)

        self.factor = Factor(gram)
        x_origin, norms = self.origin[:, :features], self.factor.inverse_norms[:, None]
        self.scales, diagonal = x_centred.addcmul(self.weight * x_origin, x_origin).sqrt_(), norms.square()
        magnitude = diagonal.sum(2) + 1 / self.weight if _may_leave_range(problem) else 0.0
        self.contraction, self.usable = judge_design(
            dots(diagonal, x_raw), dots(norms, self.scales), magnitude, features, moments.noise, problem.cutoff
        )

    def can_invert(self, dtype: torch.dtype) -> Tensor:
        """(b,): where the factor's inverse is accurate enough with no refinement, as for a gradient."""
        return (self.usable & (self.contraction < GRADIENT_ACCURACY[dtype]))[:, 0]

    def solve(self, residual_products: ResidualProducts) -> Solution:
        problem, iterate = self.problem, self.first()
        usable = self.usable & self._can_be_refined(iterate) if problem.compensated else self.usable
        for left in range(most_refinements(problem), -1, -1):
            accepted = usable & self._is_accurate(iterate)
            if not left or not (problem.on_gpu or (usable & ~accepted & (iterate.size < RANGE)).any()):
                break
            lines = torch.cat([iterate.offset[..., None], iterate.coef], -1)
            iterate = self.refined(iterate.coef, iterate.offset, residual_products(problem, self.origin, lines))
        return self.solution(iterate, accepted)

    def first(self) -> Iterate:
        (x_raw, y_raw), (x_drift, y_drift), coef = self.raw, self.drift, self.factor.solve(self.right)
        squares = coef.square()
        return Iterate(
            coef, plus_dots(y_drift, coef, x_drift, -1), plus_dots(y_raw, squares, x_raw), self._size(squares)
        )

    def refined(self, coef: Tensor, offset: Tensor, found: Tensor) -> Iterate:
        """`found` has the products of these planes' residuals with [1, X - origin]."""
        right = found[..., 1:].addcmul(found[..., :1], self.drift[0][:, None], value=-1)
        step = self.factor.solve(right if self.ridge is None else right - self.ridge[..., None] * coef)
        if self.problem.intercept:
            offset = plus_dots(offset.addcdiv(found[..., 0], self.weight), step, self.drift[0], -1)
        coef = coef + step
        return Iterate(coef, offset, dots(step.square(), self.raw[0]), self._size(coef.square()))

    def solution(self, iterate: Iterate, accepted: Tensor) -> Solution:
        problem = self.problem
        rank = torch.full_like(accepted, UNSETTLED, dtype=torch.int64).masked_fill_(accepted, problem.features)
        rows = self.moments.rows if problem.is_weighted else problem.rows
        return Solution.at_centre(problem, iterate.coef, self.origin, iterate.offset, rank, rows)

    def _size(self, squares: Tensor) -> Tensor:
        return dots(squares, self.centred[0]).maximum(self.centred[1])

    def _can_be_refined(self, first: Iterate) -> Tensor:
        """In plain float64. Whatever is accurate without a refinement passes too."""
        residual = self.centred[1] - vecdot(first.coef, self.right)
        return judge_residual(self.contraction, residual, first.size, ACCURACY[self.problem.dtype])

    def _is_accurate(self, iterate: Iterate) -> Tensor:
        accuracy = ACCURACY[self.problem.dtype]
        if not _may_leave_range(self.problem):
            return judge_error(self.contraction, iterate.step, iterate.size, accuracy)
        blank = (self.moments.squares == 0) & (self.moments.products[:, 1 + self.problem.features :, 0] == 0)
        return judge_step(self.contraction, iterate.step, iterate.size, blank, accuracy)


def _may_leave_range(problem: Problem) -> bool:
    """Whether the moments may underflow or overflow. Products of any other dtype are far inside float64's range."""
    return any(t is not None and t.dtype is torch.float64 for t in (problem.X, problem.y, problem.weights))
