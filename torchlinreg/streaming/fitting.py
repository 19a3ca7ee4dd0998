"""The model of the rows that an accumulator holds."""

from dataclasses import replace

import torch

from .. import derivatives
from ..inputs.arguments import to_problem, with_batch_dims
from ..inputs.containers import ArrayLike
from ..inputs.penalties import Bounds, check_min_rows, with_penalty
from ..model import LinearModel
from ..problem import Omit, Problem
from ..solvers import penalised
from ..solvers.streams.anchor import MAX_PIECE_ROWS, Anchor, can_anchor
from ..solvers.streams.contents import Contents
from ..solvers.streams.gaps import FewGaps
from ..solvers.streams.stream import solve_totals


def fit_contents(
    held: Contents,
    intercept: bool,
    nan_policy: str,
    ridge: ArrayLike,
    lasso: ArrayLike,
    penalty_weights: ArrayLike,
    bounds: Bounds,
    min_rows: int,
) -> tuple[LinearModel, Anchor | None]:
    """With the anchor for the next fit."""
    (batch, features, targets), precision = held.layout, held.precision
    dtype, columns = torch.float64 if precision.double else torch.float32, () if targets is None else (targets,)
    X, y = (torch.empty(*batch, 0, *shape, dtype=dtype, device=held.device) for shape in ((features,), columns))
    problem, many_targets = to_problem(X, y, None, ridge, intercept, "propagate", precision.cutoff, axes=held.axes)
    problem = with_penalty(problem, many_targets, held.axes, lasso, penalty_weights, bounds)
    check_min_rows(min_rows)
    problem.coarse = precision.coarse
    derivatives.refuse(problem, "Accumulator.fit")

    anchor = _anchor_for(held, problem)
    if anchor and anchor.inverse is not None:
        solution = anchor.solution(problem)
    elif isinstance(held.stream, FewGaps):
        solution = held.stream.solve(problem, batch, precision.exact)
    elif rows := held.stream.all_rows():
        solution = penalised.solve(_with_rows(problem, rows, nan_policy), "auto", nan_policy)
    else:
        solution = solve_totals(problem, held.stream.totals(), held.stream.apart, batch, precision.exact)
    solution = penalised.apply_min_rows(solution, problem.penalty, min_rows)
    return LinearModel(solution, many_targets, held.axes), anchor


def _anchor_for(held: Contents, problem: Problem) -> Anchor | None:
    """A new one is only worth making after a short piece."""
    if held.stream.apart or held.precision.exact or held.precision.exact_targets or not can_anchor(problem):
        return None
    if held.anchor and held.anchor.serves(problem):
        return held.anchor
    return Anchor.of(held.stream.totals()[0], problem) if 0 < held.last_rows <= MAX_PIECE_ROWS else None


def _with_rows(problem: Problem, rows: Problem, nan_policy: str) -> Problem:
    X, y = (with_batch_dims(data, problem.batch) for data in (rows.X, rows.y))
    weights = None if rows.weights is None else with_batch_dims(rows.weights, problem.batch)
    omit = Omit.IN_X_OR_Y if nan_policy == "omit" else Omit.NOWHERE
    return replace(problem, X=X, y=y, weights=weights, rows=rows.rows, omit=omit)
