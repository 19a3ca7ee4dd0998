"""The rung for many features: factor float32 products, and correct the solution by passes over the rows in float64.

With r the residual of the normal equations G x = b, the squared error is at most r @ inv(G) @ r over the least
eigenvalue of G. `RoughFactor` bounds both, so each pass gives a bound of the error.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vecdot

from ...kernels import Backend
from ...problem import Problem
from ...problem.solution import UNSETTLED, Solution, solve_in_chunks
from ...problem.tolerances import ACCURACY, EPS64, RANGE, RANK_MARGIN, judge_residual, judge_step
from .preconditioning import SHIFT_ROWS, RoughFactor, conjugate_gradients

# The most that the bound may be. Being no estimate, it needs only leave room for the rounding.
BOUND = {torch.float32: 8e-7, torch.float64: 6e-14}
# The passes that a GPU takes before the host first asks it, and the most that any problem gets.
GPU_PASSES, MAX_PASSES = {torch.float32: 2, torch.float64: 4}, 60
# A target's squares about the shift may be so many times those about its mean, or too few digits of those are left.
MAX_OFF_CENTRE = 100


def solve(problem: Problem, backend: Backend) -> tuple[Solution, bool]:
    """The solution, UNSETTLED where it cannot be certified, and whether all of it is settled."""
    verdicts = []

    def solve_chunk(part: Problem) -> Solution:
        solution, settled = _Passes(part, backend).solve()
        verdicts.append(settled)
        return solution

    columns = 1 + problem.features + problem.targets
    solution = solve_in_chunks(problem, columns * (problem.features + min(problem.rows, SHIFT_ROWS)), solve_chunk)
    return solution, all(verdicts)


class _Passes:
    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.backend, self.factor = problem, backend, (factor := RoughFactor(problem, backend))
        features, self.compensated = problem.features, False
        self.weight, sums = factor.moments.sums.tensor_split([1], 1)
        y_squares = factor.moments.squares[:, 1 + features :]
        mean = sums / self.weight if problem.intercept else torch.zeros_like(sums)
        self.origin = (factor.shift + mean).to(problem.dtype).double()
        centred = torch.cat([factor.squares[:, 1:], y_squares], 1).addcmul_(sums, mean, value=-1)
        self.centred, self.y_centred = centred.tensor_split([features], 1)
        self.blank = (y_squares == 0) & (sums[:, features:] == 0)
        # As in `judge_design`, this bounds the left side of the rank rule.
        scales = self.centred.addcmul(self.weight, self.origin[:, :features].square())
        fragility = (scales / factor.squares[:, 1:]).sum(1, keepdim=True) / factor.least
        self.usable = factor.usable & (fragility * problem.cutoff**2 < RANK_MARGIN**2)
        self.usable = self.usable & (y_squares <= MAX_OFF_CENTRE * self.y_centred)

    def solve(self) -> tuple[Solution, bool]:
        problem, factor = self.problem, self.factor
        fit = factor.moments.products[:, 1 + problem.features :].double()
        accepted = torch.zeros_like(self.blank)
        if not (problem.on_gpu or self.usable.any()):
            return self._solution(fit, accepted), False
        fit = factor.solve(fit).nan_to_num_(0.0, 0.0, 0.0)
        amplification, last = factor.excess / factor.least, None
        points = conjugate_gradients(self._residual, factor.solve, fit)
        for passes, (point, energy) in enumerate(points, 1):
            size = vecdot(point[..., 1:].square(), self.centred[:, None]).maximum(self.y_centred)
            error = energy * amplification
            accurate = self.usable & judge_step(1.0, error, size, self.blank, BOUND[problem.dtype])
            if problem.dtype is torch.float64 and not self.compensated:
                accurate &= self._trusts_plain_sums(point, size, error, last, passes)
            fit, accepted, last = point.where(accurate[..., None], fit), accepted | accurate, error
            if problem.on_gpu and passes < GPU_PASSES[problem.dtype]:
                continue
            if (settled := bool(accepted.all())) or passes == MAX_PASSES:
                break
            if not (self.usable & ~accepted & (error + size < RANGE) & (size > 1 / RANGE)).any():
                break
        return self._solution(fit, accepted), settled

    def _residual(self, fit: Tensor) -> Tensor:
        products = self.backend.residual_products(self.problem, self.factor.shift, fit, self.compensated)
        return products if self.factor.ridge is None else products.addcmul(self.factor.ridge[:, None], fit, value=-1)

    def _trusts_plain_sums(self, fit: Tensor, size: Tensor, error: Tensor, last: Tensor | None, passes: int) -> Tensor:
        """Where a pass in plain float64 rounds little enough. If any does not, the last passes are compensated."""
        problem, factor = self.problem, self.factor
        contraction = 3 * EPS64 * math.sqrt(problem.features) / factor.least
        trusted = judge_residual(contraction, self.y_centred, size, ACCURACY[torch.float64] / 2)
        if last is not None and not (problem.on_gpu and passes < GPU_PASSES[torch.float64] - 1):
            floor = size * BOUND[torch.float64] ** 2 + (contraction / 3).square() * self.y_centred
            self.compensated = bool((self.usable & ~trusted & (error * error <= floor * last.maximum(error))).any())
        return trusted

    def _solution(self, fit: Tensor, accepted: Tensor) -> Solution:
        problem, coef = self.problem, fit[..., 1:]
        x_moved, y_moved = (self.origin - self.factor.shift).tensor_split([problem.features], 1)
        offset = fit[..., 0] - y_moved + vecdot(coef, x_moved[:, None])
        rank = torch.where(accepted, problem.features, UNSETTLED)
        rows = self.factor.moments.rows if problem.is_weighted else problem.rows
        return Solution.at_centre(problem, coef, self.origin, offset, rank, rows)
