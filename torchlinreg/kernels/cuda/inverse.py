"""Launch and check the kernel that factors Gram matrices and solves with them."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.statistics import GramFactor, RightSides
from ...problem.tolerances import GRADIENT_ACCURACY
from ...runtime import devices
from ..portable import inverse as portable
from ..portable.cholesky import NormalEquations
from . import backend, guard, shapes
from .device.inverse import factor_sums
from .fitting import Sums
from .guard import Comparison, Comparisons, Unusable
from .operands import Totals, as_moments
from .sampling import ROUNDING, choose

# A larger matrix would not stay in the registers, and a program solves for its right-hand sides one after another.
MAX_FEATURES, MAX_SIDES = 64, 32
# Small problems share a program, up to this many numbers in its tile and a problem for each thread.
SHARED_NUMBERS, WARP_THREADS = 256, 32
# A large matrix gets a warp for each so many of its numbers.
WARP_NUMBERS = 512
# Two factors of one matrix may differ by this many times the certificate's estimate of their error.
ESTIMATES = 16


def solve_gram(problem: Problem, right: RightSides | None, out: GramFactor | None) -> tuple[Tensor, Tensor]:
    most = min(MAX_FEATURES, shapes.max_features(devices.capability(problem.device)))
    if shapes.has_kernel(problem, most) and (right is None or right.vectors.shape[1] <= MAX_SIDES):
        with suppress(Unusable):
            return _solve(problem, right, out)
    return portable.solve_gram(problem, right, out, backend.moments)


def _solve(problem: Problem, right: RightSides | None, out: GramFactor | None) -> tuple[Tensor, Tensor]:
    sums, certified = Sums(problem), torch.empty(problem.count, dtype=torch.uint8, device=problem.device)
    totals, ridges = sums.totals(), problem.ridges().contiguous() if problem.penalty.has_ridge else None
    width = max(2, shapes.padded(problem.features))
    each = max(1, min(WARP_THREADS, SHARED_NUMBERS // width**2))
    sides, centre_step = (0, 0) if right is None else (right.vectors.shape[1], right.centre.stride(0))
    solved = totals[0].new_empty(problem.count, sides, 1 + problem.features)
    guard.launch(
        partial(_compare, problem, totals, sums.noise, right, out, solved, certified),
        factor_sums, -(-problem.count // each), problem.device,
        *totals, ridges, right and tuple(right), out and tuple(out), right and solved, certified,
        problem.count, problem.features, sides, centre_step, sums.noise, problem.cutoff,
        GRADIENT_ACCURACY[problem.dtype],
        P=width, G=each, INTERCEPT=problem.intercept, num_warps=max(1, width**2 // WARP_NUMBERS),
    )  # fmt: skip
    return solved, certified.view(torch.bool)


def _compare(
    problem: Problem, totals: Totals, noise: float, right: RightSides | None, out: GramFactor | None,
    solved: Tensor, certified: Tensor,
) -> Comparisons:  # fmt: skip
    """From the kernel's own sums, for some problems that it has certified."""
    chosen = torch.tensor(choose(certified != 0), device=problem.device)
    part = replace(problem.select(chosen), dtype=torch.float64)
    moments = as_moments(totals[0][chosen], totals[1][chosen], noise)
    normal, wanted = NormalEquations(part, moments), GramFactor.empty(len(chosen), problem.features, problem.device)
    right = right and RightSides(*(t[chosen] for t in right))
    wanted_solutions, _ = portable.solve_gram(part, right, wanted, lambda _: moments)

    sound = normal.can_invert(problem.dtype)
    borderline = (normal.contraction[:, 0] / GRADIENT_ACCURACY[problem.dtype] - 1).abs() < 0.5
    yield Comparison("certificates", certified[chosen].double(), sound.double(), borderline.double())
    error = (ESTIMATES * normal.contraction).clamp(min=ROUNDING).where(sound[:, None], torch.inf)[..., None]
    norms, inverse_norms = normal.centred[0].sqrt()[:, None], normal.factor.inverse_norms[:, None]
    if out is not None:
        found = GramFactor(*(t[chosen] for t in out))
        drift = found.origin - wanted.origin + found.drift
        yield Comparison("weights or means", drift, wanted.drift, error * norms / wanted.weight.sqrt())
        yield Comparison("weights or means", found.weight, wanted.weight, error * wanted.weight)
        yield Comparison("factors", found.scales, wanted.scales, error * wanted.scales)
        yield Comparison("factors", found.factor, wanted.factor, error * norms)
        yield Comparison("inverses", found.inverse, wanted.inverse, error * inverse_norms.mT)
    if right is not None:  # no entry of the inverse Gram matrix exceeds the product of two of these bounds
        mean = (wanted.origin - right.centre[:, None] + wanted.drift).abs()
        of_constant = (wanted.weight.rsqrt() + mean @ inverse_norms.mT) * problem.intercept
        bounds = torch.cat([of_constant, inverse_norms], 2)
        allowed = error * bounds * (right.vectors.abs() @ bounds.mT)
        yield Comparison("solutions", solved[chosen], wanted_solutions, allowed)
