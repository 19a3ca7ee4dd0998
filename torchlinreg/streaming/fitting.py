"""The model of the rows that an accumulator holds."""

from typing import Any

import torch

from .. import derivatives
from ..inputs.arguments import to_problem
from ..inputs.containers import ArrayLike
from ..model import LinearModel
from ..solvers.closed_form import ladder
from ..solvers.streams.contents import Contents
from ..solvers.streams.stream import solve_stream


def fit_contents(
    held: Contents,
    intercept: bool,
    nan_policy: str,
    ridge: ArrayLike,
    lasso: ArrayLike,
    penalty_weights: ArrayLike,
    bounds: Any,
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
    problem.coarse = held.precision.coarse
    derivatives.refuse(problem, "Accumulator.fit")
    solution = (
        ladder.solve(problem, "auto", policy)
        if rows
        else solve_stream(problem, held.stream, batch, held.precision.exact)
    )
    return LinearModel(solution, many_targets, held.axes)
