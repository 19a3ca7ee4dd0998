"""Conjugate gradients for the normal equations, and a rough Cholesky factor that preconditions them.

Their vectors are float64 (b, K, 1 + D), for the terms [1, x - shift] as in `Backend.residual_products`.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.linalg import solve_triangular, vecdot, vector_norm
from torch.nn.functional import pad

from ...kernels import Backend, portable
from ...problem import Problem
from ...runtime.devices import is_gpu

# The shift is the mean of about so many rows, evenly spread, but of no more than one in so many.
SHIFT_ROWS, MIN_SHIFT_STEP = 128, 8
# A column's sum of squares must lie within 1/SINGLE_RANGE .. SINGLE_RANGE, or float32 may have lost its products.
SINGLE_RANGE = 1e28
# With this many rows for each feature, a second factorisation costs less than the passes that it saves.
MIN_SHARP_RATIO = 8
# So many steps of inverse iteration all but surely come within this factor of the least eigenvalue.
INVERSE_STEPS, OVERESTIMATE = 4, 3
# A trial step of conjugate gradients has between these multiples of its direction.
SHORTEST_STEP, LONGEST_STEP = 0.1, 2.0
# Up to so many right-hand sides are solved one by one: BLAS's routine for several first copies the triangle.
MAX_SINGLE_SOLVES = 4


class RoughFactor:
    """A Cholesky factor L whose product is near the Gram matrix G, with its ridge and with unit columns.

    Where it is `usable`, it comes with two bounds: L L^T <= `excess` G, and `least` I <= G.

    The rough products S are at most a known multiple of G. Rounding and factoring them adds an error whose norm is at
    most e. So if S - t I can be factored, then (t - e) I <= S. That is tried for t = 2 e, or for a t near the least
    eigenvalue if the bounds have to be sharp. Each entry rounds by `noise` of its size. Even if all those errors line
    up, e is no more than `noise` times the Frobenius norm of S.
    """

    def __init__(self, problem: Problem, backend: Backend, may_merge: bool = True) -> None:
        terms, self.shift = 1 + problem.features, _choose_shift(problem)
        self.moments = moments = backend.rough_gram(problem, self.shift, may_merge)
        self.squares, gram = moments.squares[:, :terms], moments.products[:, :terms]
        diagonal, self.ridge = gram.diagonal(0, 1, 2), None
        if problem.penalty.has_ridge:
            self.ridge = pad(problem.ridges()[:, None].expand(-1, problem.features), (1, 0))
            self.squares = self.squares + self.ridge
            diagonal += self.ridge
        self.scales = self.squares.rsqrt()[:, None]
        if not problem.intercept:
            self.scales[..., 0] = 0.0
        gram.mul_(scales := self.scales.to(gram.dtype)).mul_(scales.mT)
        if not problem.intercept:
            diagonal[:, 0] = 1.0
        error = vector_norm(gram, dim=(1, 2))[:, None].double().clamp(min=math.sqrt(terms)) * (moments.noise * 2**0.5)

        is_long = moments.excess < 2 and problem.rows >= MIN_SHARP_RATIO * problem.features
        is_sharp, lowered = is_long or problem.dtype is torch.float64, 2 * error
        self.usable = (self.squares.log().abs() < math.log(SINGLE_RANGE)).all(1, keepdim=True)
        if is_sharp:
            self.upper = self._factor(gram)
            lowered = lowered.fmax(self._estimate_least_eigenvalue() / OVERESTIMATE)
        if not is_sharp or problem.on_gpu or self.usable.any():
            diagonal -= lowered
            proof = self._factor(gram)
            self.upper = self.upper if is_sharp else proof
        self.least = (lowered - error) / moments.excess
        self.excess = lowered / self.least if is_sharp else moments.excess

    def solve(self, right: Tensor) -> Tensor:
        """Roughly `right @ inv(G)`, in the columns' own units. Without an intercept the first entry is 0."""
        right = right * self.scales
        if self.upper.dtype is torch.float64:
            return self._solve_scaled(right) * self.scales
        size = vector_norm(right, math.inf, dim=2, keepdim=True).clamp_(min=math.ulp(0.0))  # float32's range is short
        return self._solve_scaled((right / size).float()) * (self.scales * size)

    def _solve_scaled(self, right: Tensor) -> Tensor:
        if not is_gpu(right.device) and 1 < right.shape[1] <= MAX_SINGLE_SOLVES:
            return torch.cat([self._solve_scaled(one) for one in right.split(1, 1)], 1)
        half = solve_triangular(self.upper, right, upper=True, left=False)
        return solve_triangular(self.upper.mT, half, upper=False, left=False)

    def _factor(self, gram: Tensor) -> Tensor:
        upper, failed = torch.linalg.cholesky_ex(gram.mT, upper=True)
        self.usable &= (failed[:, None] == 0) & upper[:, -1:, -1].isfinite()
        return upper

    def _estimate_least_eigenvalue(self) -> Tensor:
        """(b, 1), from above. Inverse iteration starts from a vector that follows no pattern."""
        vector = torch.arange(self.upper.shape[1], dtype=self.upper.dtype, device=self.upper.device).square_().cos_()
        for _ in range(INVERSE_STEPS):
            before = vector.expand(len(self.upper), 1, -1)
            vector = self._solve_scaled(before)
        return (vector_norm(before.double(), dim=2) / vector_norm(vector.double(), dim=2)).nan_to_num_(0.0, 0.0)


def conjugate_gradients(
    residual: Callable[[Tensor], Tensor], precondition: Callable[[Tensor], Tensor], start: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Points that approach the x at which `residual(x) = b - G x` is 0, each with its r @ precondition(r), (b, K).

    It never ends. Each point takes one call of `residual`, at that very point, so no rounding builds up in what it
    reports. The usual product of G with a step is the difference of two residuals.
    """
    point, r = start, residual(start)
    z, length = precondition(r), start.new_ones(())
    yield point, vecdot(r, z).abs_()
    direction = z
    while True:
        trial = point.addcmul(direction, length)
        z_trial = precondition(r_trial := residual(trial))
        yield trial, vecdot(r_trial, z_trial).abs_()
        step, change = trial - point, r - r_trial
        curvature = vecdot(step, change)
        is_curved = curvature > 0  # unless only rounding is left
        best = (vecdot(step, r) / curvature).where(is_curved, 1.0)[..., None]
        point, r, z = point.addcmul(step, best), r.lerp(r_trial, best), z.lerp(z_trial, best)
        direction = z.addcmul(step, (vecdot(z, change) / curvature).where(is_curved, 0.0)[..., None], value=-1)
        length = (length * best).clamp_(SHORTEST_STEP, LONGEST_STEP)


def _choose_shift(problem: Problem) -> Tensor:
    """(b, D + K), which the results' dtype holds exactly. An odd step does not fall in with alternating masks."""
    if not problem.intercept:
        columns = problem.features + problem.targets
        return torch.zeros(problem.count, columns, dtype=torch.float64, device=problem.device)
    step = max(MIN_SHIFT_STEP, problem.rows // SHIFT_ROWS) | 1
    return portable.weighted_mean(*problem.row_range(slice(None, None, step)).load())[:, 0].to(problem.dtype).double()
