"""The analysis of least-squares fits whose rows are at hand: whiten the design, and sum up the residuals."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..problem import Omit, Problem, spans
from ..problem.solution import Solution
from ..solvers import triangles
from ..solvers.closed_form import orthogonal, regrouping
from ..solvers.whitening import Whitening, by_cholesky, whiten
from . import factors, leverage
from .constant import find_constant
from .options import Options
from .records import Analysis
from .rounding import Rounding, bounded, measured, sizes_of_rows
from .sandwich import LEVERAGE_POWERS, single_copies, sum_residuals
from .statistics import from_factor


def from_rows(problem: Problem, solution: Solution, options: Options, rounding: Rounding) -> Analysis:
    """The targets of a problem share their rows and their ridge."""
    if not problem.penalty.has_ridge:
        return _analyse(problem, solution, options, rounding, on_trust=problem.on_gpu)
    parts = replace(problem, intercept=True).chunks(factors.numbers_each(problem))
    runs = ((place, triangles.shortest(part), orthogonal.evened_rows(part)) for place, part in parts)
    return factors.from_triangles(problem, solution, rounding, runs)


def count_rows(problem: Problem, options: Options) -> tuple[Tensor | None, Tensor | None]:
    """How many usable rows each problem has, and the sum of the logarithms of their weights, both (B, 1).

    Each copy of a row counts. The first is None without frequencies, and the second without weights.
    """
    frequencies, counted, logs = options.frequencies, [], []
    if frequencies is None and not options.has_weights:
        return None, None
    for rows in spans(max(problem.rows, 1), problem.count * (problem.features + problem.targets), problem.work_space):
        run = problem.row_range(rows)
        weights = run.fetch()[2] if run.omit else run.weights
        assert weights is not None
        weights = weights.reshape(*problem.batch, run.rows, 1) if run.omit else weights.double()
        copies = None if frequencies is None else frequencies[..., rows, :] * (weights != 0)
        if copies is not None:
            counted.append(copies.sum(-2))
        if options.has_weights:
            terms = weights.log() if copies is None else torch.xlogy(copies, weights / copies.clamp(min=1))
            logs.append(terms.nan_to_num_(neginf=0.0).sum(-2))
    return sum(counted[1:], counted[0]) if counted else None, sum(logs[1:], logs[0]) if logs else None


def _analyse(problem: Problem, solution: Solution, options: Options, rounding: Rounding, on_trust: bool) -> Analysis:
    """Only fits that may be exact or have a leverage near 1 are read again.

    `on_trust`, the Cholesky factor is used before its certificate is read, so one wait for the GPU serves both.
    """
    designs, power = _distinct_designs(problem), LEVERAGE_POWERS.get(options.cov, 0)
    on_trust = on_trust and bool(problem.features and problem.count) and not problem.is_wide
    design, certified = _by_cholesky(designs) if on_trust else (whiten(designs, full_rank=not problem.is_wide), None)
    norm, sandwich = sum_residuals(problem, solution, design, options)
    residuals = bounded(problem, solution, design, norm, rounding)
    doubtful = residuals.are_doubtful
    if sandwich and power:
        doubtful |= (has_high_rows := sandwich.blind.flatten(-2).any(-1))
    if sandwich:
        sandwich = sandwich._replace(blind=sandwich.blind[..., :0, :0])
    clear = not doubtful.any() if certified is None else bool((certified > doubtful).all())
    if not clear:
        if certified is not None and not (certified | residuals.std.isnan()).all():
            return _analyse(problem, solution, options, rounding, on_trust=False)
        residuals = measured(problem, solution, design, residuals, rounding, partial(sizes_of_rows, design))
        if sandwich and power and (which := (has_high_rows & (residuals.std > residuals.noise)).any(-1)).any():
            once = single_copies(problem, options.frequencies)
            blind, influence = leverage.refit(problem, once, solution, design, which, power)
            sandwich = sandwich._replace(blind=blind, influence=influence / sandwich.unit[..., None, None])
    constant = find_constant(designs, design, rounding)
    return from_factor(problem, solution, design, residuals, sandwich, constant, has_exact_fits=not clear)


def _by_cholesky(designs: Problem) -> tuple[Whitening, Tensor]:
    """With the certificates (B, 1), which it does not wait for."""
    found, certified = by_cholesky(designs)
    design = Whitening(*(t.reshape(*designs.batch, *t.shape[1:]) for t in (*found, found.factor[..., :0])))
    return design, certified.view(*designs.batch, 1)


def _distinct_designs(problem: Problem) -> Problem:
    """The batch without the dimensions along which only y varies, and with a single target."""
    if problem.omit is Omit.IN_X_OR_Y:
        return problem
    shared = regrouping.shared_axes(problem)
    if problem.targets == 1 and not shared:
        return problem
    first = tuple(slice(1 if axis in shared else None) for axis in range(len(problem.batch)))
    batch = tuple(1 if axis in shared else size for axis, size in enumerate(problem.batch))
    y = problem.y[first][..., :1] if problem.targets else problem.y.new_zeros(*batch, problem.rows, 1)
    weights = None if problem.weights is None else problem.weights[first]
    return replace(problem.with_targets(y), X=problem.X[first], weights=weights, batch=batch)
