"""The analysis of fits from their triangles alone: for windows and streams, which keep no rows, and under a ridge.

The triangles are always those of the centred data. Without an intercept, the means are then there to find a design's
own constant with.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad, threshold

from ..problem import Problem
from ..problem.penalty import NO_PENALTY
from ..problem.solution import Solution
from ..problem.tolerances import EPS32
from ..problem.triangle import Triangle
from ..solvers import triangles, whitening
from ..solvers.closed_form.orthogonal import Evened
from .constant import exact_fits
from .records import Analysis, collect
from .rounding import Rounding, bounded, measured, norms
from .statistics import from_factor

# Under a ridge, fewer residual degrees of freedom than this are the rounding of the hat matrix's trace.
MIN_DF = 1e-9
# A column whose variance is mean * (1 - mean) to within this share is taken for a dummy.
DUMMY_MISMATCH = 1e-9

# A run of the flattened batch, its triangles, and the way to those of the evened rows, if the weights may be uneven.
Run = tuple[slice, Triangle, Evened | None]


def numbers_each(problem: Problem) -> int:
    """How much of the work space one fit takes."""
    return 2 * (problem.features + 2) * (problem.features + problem.targets + 2)


def from_triangles(problem: Problem, solution: Solution, rounding: Rounding, runs: Iterable[Run]) -> Analysis:
    """With classical errors. `problem` gives all but the data, and the targets of a problem share their ridge."""
    flat = solution.flat()

    def of_run(place: slice, rows: Triangle, evened: Evened | None) -> tuple[slice, Analysis]:
        part = problem.select(range(place.start, place.stop))
        settings = replace(part, batch=(part.count,), index=None, rows=0, penalty=part.penalty.map(part.take))
        own = rounding._replace(y=part.take(rounding.y)) if rounding.y.shape[:-2].numel() > 1 else rounding
        return place, _analyse(settings, Solution(*(t[place] for t in flat)), rows, own, evened)

    if not problem.count:
        runs = [(slice(0, 0), triangles.empty((0,), problem.features, problem.targets, problem.device), None)]
    return collect((of_run(*run) for run in runs), problem.batch)


def _analyse(
    problem: Problem, solution: Solution, centred: Triangle, rounding: Rounding, evened: Evened | None
) -> Analysis:
    features, targets, has_ridge = problem.features, problem.targets, problem.penalty.has_ridge
    rows = centred if problem.intercept else triangles.about_zero(_with_ones(centred), features)
    if evened and not problem.intercept:
        evened = cache(partial(_about_zero, evened, features))
    if rows.factor.shape[1] < features:
        rows = rows._replace(factor=pad(rows.factor, (0, 0, 0, features - rows.factor.shape[1])))
    (rank, used), unfitted = solution.counts.unbind(-1), solution.intercept.isnan()
    # Without a degree of freedom there are no errors, so nothing needs the null space.
    low_rank = (rank < features) & ~unfitted & (has_ridge | (used > rank + int(problem.intercept)))
    design = whitening.of_triangles(rows, problem, low_rank.any(1), evened)

    norm, df = rows.residual[:, :targets], None
    if has_ridge or design.null.shape[-1]:
        shrunk = low_rank | (problem.ridges()[:, None] > 0)
        norm = norm.hypot(_misfit(rows, solution.coef, slice(features, features + targets)).where(shrunk, 0.0))
    if has_ridge:
        trace = (rows.factor[..., :features] @ design.inverse).square().sum((1, 2))[:, None]
        trace = trace.where((problem.ridges()[:, None] > 0) & ~unfitted, rank)
        df = threshold(used - int(problem.intercept) - trace, MIN_DF, 0.0)
    residuals = bounded(problem, solution, design, norm.masked_fill(unfitted, math.nan), rounding, df)
    if has_exact_fits := bool(residuals.are_doubtful.any()):
        residuals = measured(problem, solution, design, residuals, rounding, partial(_sizes, centred, rounding))

    constant = None
    if features and targets and not problem.intercept:
        plain = None if has_ridge else (design, rank.amax(1, keepdim=True))
        constant = _find_constant(problem, rows, centred, rounding, plain, evened)
    found = from_factor(problem, solution, design, residuals, None, constant, has_exact_fits)
    if has_ridge:
        total = _norms(centred)[:, features:]
        if not problem.intercept:
            uncentred = _norms(rows)[:, features:-1]
            total = uncentred if constant is None else total.where(constant.any(-1), uncentred)
        found = found._replace(variation=found.variation._replace(total=total[..., None]))
    return found.with_log_terms(rows.log_weight[:, None])


def _about_zero(evened: Evened, features: int) -> Triangle | None:
    rows = evened()
    return rows and triangles.about_zero(rows, features)


def _with_ones(centred: Triangle) -> Triangle:
    """With one more target, which is 1 in every row."""
    factor, drift, residual = (pad(field, (0, 1)) for field in (centred.factor, centred.drift, centred.residual))
    return centred._replace(
        factor=factor, origin=pad(centred.origin, (0, 1), value=1.0), drift=drift, residual=residual
    )


def _misfit(rows: Triangle, coef: Tensor, targets: slice) -> Tensor:
    """(b, K): the norms of what these slopes leave of the part of the targets that the factor holds."""
    return norms(rows.factor[..., targets].baddbmm(rows.factor[..., : coef.shape[2]], coef.mT, alpha=-1))


def _norms(rows: Triangle) -> Tensor:
    """(b, D + K), of the weighted columns."""
    inside = norms(rows.factor)
    return inside.hypot(pad(rows.residual, (inside.shape[1] - rows.residual.shape[1], 0)))


def _sizes(centred: Triangle, rounding: Rounding, part: Problem) -> Tensor:
    """`rounding.sizes_of_rows` without the rows. The pair weight leaves out one row that outweighs all others.

    Dummies count as exact unless y has single precision: a stream's factor then has only half of float64's digits.
    """
    assert isinstance(part.index, Tensor)
    rows, features = triangles.pick(centred, part.index), part.features
    spread = _norms(rows)
    sizes = spread.hypot(rows.origin * rows.pair_weight.sqrt()[:, None])
    of_dummy = (rows.origin + rows.drift) * (1 - rows.origin - rows.drift) * rows.weight[:, None]
    is_dummy = (spread.square() - of_dummy).abs() <= DUMMY_MISMATCH * of_dummy
    is_dummy &= (part.take(rounding.y)[:, 0] < EPS32).all(1, keepdim=True) & (part.dtype is torch.float64)
    sizes[:, :features].masked_fill_(is_dummy[:, :features], 0.0)
    return sizes[:, : features + part.targets].nan_to_num(0.0)


def _find_constant(
    problem: Problem, rows: Triangle, centred: Triangle, rounding: Rounding,
    plain: tuple[whitening.Whitening, Tensor] | None, evened: Evened | None,
) -> Tensor | None:  # fmt: skip
    """`constant.find_constant`, where the last target of the `rows` is the ones.

    `plain` is the whitening without a ridge and its rank (b, 1), if those are known.
    """
    ones = replace(problem, targets=1, penalty=NO_PENALTY)
    if plain is None:
        design = whitening.of_triangles(rows, ones, rows.rows > 0, evened)
        plain = design, (design.factor * design.inverse.mT).sum((1, 2))[:, None].round().nan_to_num(0.0).long()
    (design, rank), used = plain, rows.rows[:, None]
    coef = (design.inverse @ rows.factor[..., -1:]).mT
    norm = rows.residual[:, -1:].hypot(_misfit(rows, coef, slice(-1, None)).where(rank < problem.features, 0.0))
    zeros = coef.new_zeros(len(coef), 1, 2)
    solution = Solution(coef, zeros[..., 0], design.origin, zeros, torch.stack([rank, used], -1))
    return exact_fits(ones, solution, design, norm, rounding, partial(_sizes, centred, rounding))
