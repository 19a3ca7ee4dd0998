"""The model of the rows that an accumulator holds."""

import torch

from .. import derivatives
from ..inputs.arguments import to_problem
from ..inputs.containers import ArrayLike
from ..inputs.penalties import Bounds, check_min_rows, with_penalty
from ..model import LinearModel
from ..solvers import penalised
from ..solvers.streams.contents import Contents
from ..solvers.streams.stream import solve_stream


def fit_contents(
    held: Contents,
    intercept: bool,
    nan_policy: str,
    ridge: ArrayLike,
    lasso: ArrayLike,
    penalty_weights: ArrayLike,
    bounds: Bounds,
    min_rows: int,
) -> LinearModel:
    (batch, _, targets), rows = held.layout, held.stream.all_rows()
    if rows:
        X, y, weights = rows.X, rows.y, None if rows.weights is None else rows.weights[..., 0]
    else:
        dtype, weights = torch.float64 if held.precision.double else torch.float32, None
        X, y = (
            torch.empty(*batch, 0, n, dtype=dtype, device=held.device)
            for n in (held.layout.features, 1 if targets is None else targets)
        )
    y = y.squeeze(-1) if targets is None else y
    policy = nan_policy if rows else "propagate"
    problem, many_targets = to_problem(X, y, weights, ridge, intercept, policy, held.precision.cutoff, axes=held.axes)
    problem = with_penalty(problem, many_targets, held.axes, lasso, penalty_weights, bounds)
    check_min_rows(min_rows)
    problem.coarse = held.precision.coarse
    derivatives.refuse(problem, "Accumulator.fit")
    solution = (
        penalised.solve(problem, "auto", policy)
        if rows
        else solve_stream(problem, held.stream, batch, held.precision.exact)
    )
    return LinearModel(penalised.apply_min_rows(solution, problem.penalty, min_rows), many_targets, held.axes)
