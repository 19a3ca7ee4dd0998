"""The stopping test where the answer is unknown.

A small gradient proves nothing by itself: the error is at most its norm over the least eigenvalue of the Hessian. A
ridge bounds that eigenvalue from below. So does a probe, which is one more descent, on targets of 0 and from random
slopes. Its answer is 0, so its error is in plain sight.

Conjugate gradients multiply the probe's part along an eigenvalue L by a polynomial p(L), with p(0) = 1 and positive
roots. So p(L) >= 1 - L * reach wherever the right side is positive, for reach = -p'(0). Each part starts as a standard
normal number, which is seldom below UNLIKELY. Once the whole probe has shrunk to half of that, every p(L) is below
1/2, and so every L is above 1 / (2 * reach).

At low rank a probe does not shrink to 0, but ends as a combination of columns that is zero by the rank rule. Then
the fitted values count, and they are right once the objective is all but 0, or its gradient is nothing but rounding.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...problem.statistics import dots
from .conjugate import NOISE, VALUE_NOISE, Conjugate, Stopping
from .known_answer import fit_tolerance
from .objective import Objective, dot

# The chance that a probe misses a flat direction is below UNLIKELY. That both do is below one in a million.
PROBES, UNLIKELY = 2, 1e-3
# The probes are the same in every call. This seed is one that the caller's own data will not have.
SEED = 0x5EED0DE5
# Columns far from zero are rounded coarsely. A descent that fits their rounding does no harm, but one that took all
# that is so flat for rounding would stop early.
MAX_RESOLUTION = 1e-5

# Progress is reviewed after this many steps, and then whenever their number has doubled.
FIRST_REVIEW = 1024
# A problem has stalled if this many more doublings would not finish it.
DOUBLINGS_AHEAD = 3
# A ridge is sure to finish it in about this many steps, over the root of the least eigenvalue.
STEPS_BY_RIDGE = 10


class Probes(Stopping):
    """The probes are the last lines of the descent.

    Attributes:
        least: (b, 1), a lower bound on the eigenvalues.
        singular: (b, 1), whether the minimiser is known not to be unique.
        reach: (b, J), -p'(0).
        terms: (b, J), what the polynomial of the direction is at 0.
        smoothed: (b, J, D), the weighted mean of the slopes so far that has the least gradient.
    """

    judges_each_step = False

    def __init__(self, objective: Objective, tol: float, patience: int | None) -> None:
        """With a `patience`, which is the most steps that will be taken, a problem stops once it has stalled."""
        self.objective, self.tol, self.fit_radius = objective, tol, fit_tolerance(objective, tol) / 2
        problem, ridges, live = objective.problem, objective.ridges[:, 0], objective.live
        self.least = ridges.where(live, 1.0).amin(1, keepdim=True)
        self.may_be_singular = self.least <= (problem.cutoff * self.fit_radius / tol) ** 2  # a ridge holds up the rest
        self.most_rank = objective.rows[:, None] - int(problem.intercept)
        self.singular = (live & (ridges == 0)).sum(1, keepdim=True) > self.most_rank
        self.arrived = objective.absent
        self.resting = torch.cat([self.arrived, self.arrived.all(1, keepdim=True).expand(-1, PROBES)], 1)
        self.reach, self.terms = (torch.full_like(self.resting, start, dtype=torch.float64) for start in (0, 1))
        self.patience, self.steps = patience, 0

    def start(self, slopes: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(SEED)
        random = torch.randn(PROBES, slopes.shape[2], generator=generator, dtype=torch.float64, device="cpu")
        self.smoothed = torch.cat([slopes, random.to(slopes.device) * self.objective.live[:, None]], 1)
        self.errors = [_squared_error(self.smoothed)]
        return self.smoothed

    def step(self, descent: Conjugate) -> None:
        along = self.objective.along(descent.direction)
        flat = self._find_flat(descent, along.value)
        # A target's direction is flat once only rounding is left of its gradient. By then its last steps have begun
        # to fit that rounding, which the smoothed slopes have not.
        descent.slopes = self.smoothed.where(flat[..., None], descent.slopes)
        descent.gradient = descent.gradient.masked_fill(flat[..., None], 0.0)
        self.singular = self.singular | flat.any(1, keepdim=True)
        self.resting[:, -PROBES:] |= flat[:, -PROBES:]

        length, memory = descent.step(along, self.resting | flat)
        self.reach.addcmul_(length, self.terms, value=1 / 2)
        self.terms = memory.mul_(self.terms).add_(1)
        self.smoothed = self.smoothed.lerp(descent.slopes, self.terms.reciprocal()[..., None])
        self.steps += 1
        if self.patience and 4 * self.steps >= FIRST_REVIEW and self.steps.bit_count() == 1:
            self.errors.append(_squared_error(descent.slopes))
            if self.steps >= FIRST_REVIEW:
                self.resting |= self._has_stalled(self.patience)

    def restart(self, descent: Conjugate, which: Tensor) -> None:
        descent.restart(which)
        self.terms.masked_fill_(which, 1.0)

    def judge(self, descent: Conjugate) -> None:
        size, probes = vector_norm(descent.slopes, dim=-1).tensor_split([-PROBES], 1)
        shrunk = (probes <= UNLIKELY / 2) & (self.reach[:, -PROBES:] > 0)
        bound = (0.5 / self.reach[:, -PROBES:]).where(shrunk, 0.0).amin(1, keepdim=True)
        self.least = self.least.maximum(bound)

        gradient, noise, value, start_value, refinable = (
            t[:, :-PROBES]
            for t in (
                descent.squares.sqrt(),
                descent.noise(),
                descent.value,
                descent.start_value,
                descent.can_be_refined(),
            )
        )
        # Rounding the residuals themselves moves the slopes by NOISE times their size, over the least singular value.
        proved = (gradient + noise) / self.least <= size.clamp(min=1.0) * (self.tol / 2 - NOISE * self.least.rsqrt())
        fits_exactly = value.abs() + VALUE_NOISE * start_value <= self.fit_radius**2 / 2
        is_level = (gradient <= noise) & ~refinable
        self.arrived = self.arrived | torch.where(self.singular, fits_exactly | is_level, proved) | (noise == 0)
        self.resting |= torch.cat([self.arrived, shrunk], 1)

    def answer(self, descent: Conjugate) -> Tensor:
        return self.smoothed[:, :-PROBES].where((self.singular & ~self.arrived)[..., None], descent.slopes[:, :-PROBES])

    def _find_flat(self, descent: Conjugate, half_curvature: Tensor) -> Tensor:
        """(b, J): which of the targets' directions, and of the probes themselves, are zero by the rank rule."""
        probes = descent.slopes[:, -PROBES:]
        misfit = dot(probes, descent.gradient[:, -PROBES:])
        misfit.addcmul_(descent.noise()[:, -PROBES:], vector_norm(probes, dim=-1))
        lines = torch.cat([descent.direction[:, :-PROBES], probes], 1)
        squares = torch.cat([2 * half_curvature[:, :-PROBES], misfit], 1)
        return _is_zero(self.objective, lines, squares, self.may_be_singular & ~self.resting)

    def _has_stalled(self, patience: int) -> Tensor:
        """(b, 1). A probe's squared error is about the number of eigenvalues that the descent has yet to reach.

        Where they spread over many orders of magnitude, each doubling of the steps reaches about equally many.
        Near the end of the spectrum that number falls off.
        """
        start, (before, last, now) = self.errors[0], self.errors[-3:]
        pace, left = last - now, now.minimum(self.most_rank - (start - now))
        is_far = left > pace * min(DOUBLINGS_AHEAD, math.log2(patience / self.steps))
        return is_far & (pace > (before - last) / 2) & (patience * self.least.sqrt() < STEPS_BY_RIDGE)


def _squared_error(slopes: Tensor) -> Tensor:
    """(b, 1), the mean of the probes'."""
    return slopes[:, -PROBES:].square().sum(2).mean(1, keepdim=True)


def _is_zero(objective: Objective, lines: Tensor, squares: Tensor, asked: Tensor) -> Tensor:
    """Which of the `asked` combinations of columns (b, J, D), of these squared norms, are zero by the rank rule.

    Heavy rows can hide what light ones determine, so with uneven weights it must also hold with even ones.
    """
    rounding = dots(lines.abs(), objective.resolution.clamp(max=MAX_RESOLUTION))
    zero = asked & (squares < rounding.square())
    if not objective.is_uneven or not (objective.problem.on_gpu or zero.any()):
        return zero
    evened = objective.evened
    lines = lines * (evened.x_scale / objective.x_scale)[:, None]
    return _is_zero(evened, lines, 2 * evened.along(lines).value, zero)
