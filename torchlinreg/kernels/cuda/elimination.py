"""Launch and check the kernel that solves triangles of any rank."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.rank_rule import under_rank_rule
from ...problem.solution import Solution, solve_in_chunks
from ...problem.statistics import Elimination, column_norms
from ...problem.tolerances import EPS64
from ...problem.triangle import Triangle, through_mean
from .. import portable
from . import guard, qr, shapes
from .device.elimination import solve_factor
from .guard import Comparison, Unusable
from .operands import describe_flat
from .sampling import choose, is_informative, to_rounding

# Padded features -> warps. A thread holds up to 16 numbers of each matrix.
WARPS = {8: 1, 16: 1, 32: 4, 64: 8}
# Each target has a program, which finds the basis anew. That is affordable for as many as an inverse has.
MAX_TARGETS = max(WARPS)
# Two answers may differ by this share of their size, and by so many times what rounding the factor does to them.
AGREEMENT, AMPLIFIED = 1e-11, 1000


def least_norm(small: Elimination) -> tuple[Tensor, Tensor]:
    (count, rows, columns), features = small.factor.shape, small.floors.shape[1]
    if count and 0 < rows <= features <= max(WARPS) and 0 < columns - features <= MAX_TARGETS:
        with suppress(Unusable):
            return _launch(small, None)
    return portable.least_norm(small)


def solve_by_qr(problem: Problem) -> tuple[Solution, bool] | None:
    """The two primitives, of which the second writes the solution. Nothing waits for the GPU."""
    if not (qr.has_kernel(problem) and 0 < problem.targets <= MAX_TARGETS):
        return None
    numbers_each = qr.numbers_each(problem) + problem.features * (problem.targets + 1)
    if numbers_each > problem.work_space or (problem.is_wide and problem.penalty.has_ridge):
        return None
    try:
        return solve_in_chunks(problem, numbers_each, _solve), False
    except Unusable:
        return None


def _solve(problem: Problem) -> Solution:
    ridges = problem.ridges().contiguous() if problem.penalty.has_ridge else None
    rows, solution = qr.by_kernels(problem, ridges), Solution.empty(problem).flat()
    small = under_rank_rule(rows, problem)
    if ridges is not None:
        small = small._replace(max_ranks=small.max_ranks.masked_fill(ridges > 0, problem.features))
    _launch(small, (problem, rows, solution))
    return solution


def _launch(small: Elimination, fit: tuple[Problem, Triangle, Solution] | None) -> tuple[Tensor, Tensor]:
    """With a `fit`, the kernel also fills in that solution, from the means of those triangles."""
    (count, rows, columns), features = small.factor.shape, small.floors.shape[1]
    coef, ranks = small.factor.new_empty(count, columns - features, features), small.max_ranks.new_empty(count)
    width = max(min(WARPS), shapes.padded(features))
    for_fit: tuple[object, ...] = None, None, None, None
    if fit:
        _, triangles, solution = fit
        means = (describe_flat(part[:, None]) for part in (triangles.origin, triangles.drift))
        for_fit = *means, triangles.rows, tuple(solution)

    def compare() -> guard.Comparisons:
        chosen = torch.tensor(choose(is_informative(coef).flatten(1).any(1)), device=coef.device)
        yield from _compare(Elimination(*(t[chosen] for t in small)), coef[chosen], ranks[chosen])
        if fit:
            found, some = Solution(*(t[chosen] for t in solution)), Triangle(*(t[chosen] for t in triangles))
            yield from _compare_fits(fit[0], some, coef[chosen], ranks[chosen], found)

    guard.launch(
        compare, solve_factor, count * (columns - features), coef.device, describe_flat(small.factor),
        *(t.contiguous() for t in small[1:]), coef, ranks, *for_fit, rows, features, columns - features,
        P=width, num_warps=WARPS[width],
    )  # fmt: skip
    return coef, ranks


def _compare(small: Elimination, coef: Tensor, ranks: Tensor) -> Iterator[Comparison]:
    """Only what hardly moves when the factor is rounded otherwise, and the cut-off is halved or doubled."""
    features, finite = small.floors.shape[1], (small.factor.sum((1, 2)) + small.floors.sum(1)).isfinite()
    small = small._replace(factor=small.factor.where(finite[:, None, None], 0.0), floors=small.floors.nan_to_num())
    jitter = torch.arange(small.factor[0].numel(), device=coef.device).double().square().sin().view_as(small.factor[0])
    (wanted, rank), *others = (
        portable.least_norm(
            small._replace(factor=small.factor * (1 + 2 * EPS64 * sign * jitter), cutoffs=small.cutoffs * 2.0**sign)
        )
        for sign in (0, -1, 1)
    )
    norms = column_norms(small.factor)
    units = norms[:, None, :features].hypot(small.floors[:, None])
    clear = finite & (others[0][1] == rank) & (others[1][1] == rank)
    moves = ((others[0][0] - wanted).abs() + (others[1][0] - wanted).abs()) * units
    size = (wanted * units).abs().amax(2).maximum(norms[:, features:])
    allowed = (AGREEMENT * size + AMPLIFIED * moves.amax(2))[..., None]
    yield Comparison("coefficients", (coef * units)[clear], (wanted * units)[clear], allowed[clear])
    yield Comparison("ranks", ranks[clear], rank[clear], 0.0)


def _compare_fits(
    problem: Problem, rows: Triangle, coef: Tensor, ranks: Tensor, found: Solution
) -> Iterator[Comparison]:
    """With the kernel's own float64 coefficients."""
    wanted, features = through_mean(rows, problem, coef, ranks[:, None].expand(coef.shape[:2])), problem.features
    sizes = rows.origin.abs() + rows.drift.abs()
    terms = sizes[:, features:] + (coef.abs() * sizes[:, None, :features]).sum(2)
    yield to_rounding("solutions", found.coef, wanted.coef, coef)
    yield to_rounding("solutions", found.centre, wanted.centre, sizes[:, None, :features])
    yield to_rounding("solutions", found.intercept, wanted.intercept, terms)
    yield to_rounding("solutions", found.level, wanted.level, terms[..., None].expand_as(wanted.level))
    settled = wanted.rank >= 0
    yield Comparison("solutions", found.counts[settled], wanted.counts[settled], 0.0)
