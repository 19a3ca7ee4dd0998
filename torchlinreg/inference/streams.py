"""The summary of the rows that an accumulator holds, from its triangles."""

import math
from dataclasses import replace
from functools import partial

import torch

from ..inputs.arguments import to_problem
from ..inputs.containers import ArrayLike
from ..inputs.origins import NO_ORIGIN, Origin
from ..model import LinearModel
from ..problem import Problem
from ..problem.triangle import Triangle
from ..solvers import triangles
from ..solvers.streams.contents import Contents
from ..solvers.streams.precision import Precision
from ..solvers.streams.stream import solve_totals
from . import factors
from .estimate import check_summary
from .options import check_data, with_ridge
from .records import Kind
from .rounding import Rounding
from .summary import Summary


def summarize_contents(held: Contents, intercept: bool, ridge: ArrayLike) -> Summary:
    (batch, features, targets), precision = held.layout, held.precision
    dtype, many_targets = torch.float64 if precision.double else torch.float32, targets is not None
    X, y = (
        torch.empty(*batch, 0, n, dtype=dtype, device=held.device)
        for n in (features, 1 if targets is None else targets)
    )
    problem = to_problem(X, y, None, 0.0, intercept, "propagate", precision.cutoff)[0]
    problem = with_ridge(replace(problem, coarse=precision.coarse), ridge, many_targets, held.axes)
    check_data(problem, "propagate")
    check_summary(problem, problem.count, problem.count)
    kind, rounding = (
        Kind("classical", intercept, penalised=problem.penalty.has_ridge),
        Rounding.of(problem, precision.eps),
    )

    totals = held.totals(apart := held.stream.apart or problem.penalty.per_target)
    _check_sums(held, totals[0])
    if apart:
        problem, rounding, batch = problem.target_by_target(), rounding.target_by_target(), (*batch, problem.targets)
    if problem.batch != batch:  # the ridge has widened it
        own = torch.arange(math.prod(batch), device=held.device).view(batch).expand(problem.batch).flatten()
        totals = [triangles.pick(rows, own) for rows in totals]
    totals, origin = _from_means(totals, problem, precision, apart)

    solution = solve_totals(replace(problem, dtype=torch.float64), totals, False, problem.batch, None)
    runs = (
        (place, triangles.pick(totals[0], place), partial(triangles.pick, totals[1], place) if totals[1:] else None)
        for place, _ in problem.chunks(factors.numbers_each(problem))
    )
    analysis = factors.from_triangles(problem, solution, rounding, runs).with_origin(origin)
    solution = origin.restore(solution)
    if apart:
        solution, analysis = solution.targets_rejoined(), analysis.targets_rejoined()
    return Summary(LinearModel(solution, many_targets, held.axes), dtype, kind, *analysis)


def _check_sums(held: Contents, rows: Triangle) -> None:
    if held.has_decayed:
        raise ValueError(
            "this accumulator holds rows that have decayed, and weights that fade are no precisions, so there are no "
            "standard errors; use fit(), or summarize an accumulator without decay"
        )
    if (rows.log_weight.isnan() & (rows.rows > 0) & rows.weight.isfinite()).any():
        raise ValueError(
            "this accumulator holds rows from a state of format 1 or 2, which was saved without the sums of the "
            "residuals that a summary needs; use fit(), or pass those rows to a new accumulator"
        )


def _from_means(
    totals: list[Triangle], problem: Problem, precision: Precision, apart: bool
) -> tuple[list[Triangle], Origin]:
    """Measure large integers from their mean, as their distance from zero has cost them no digits."""
    if not (problem.intercept and (precision.exact or precision.exact_targets)):
        return totals, NO_ORIGIN
    x, y = (
        totals[0]
        .origin.view(*problem.batch, 1, problem.features + problem.targets)
        .tensor_split([problem.features], -1)
    )
    in_x, in_y = (
        torch.tensor(mask or (False,), device=x.device) for mask in (precision.exact, precision.exact_targets)
    )
    x, y = x.where(in_x, 0.0), y.where(in_y[:, None, None] if apart else in_y, 0.0)
    start = torch.cat([x, y], -1).view_as(totals[0].origin)
    return [rows._replace(origin=rows.origin - start) for rows in totals], Origin(x, y)
