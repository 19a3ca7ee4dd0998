"""`summarize`: fit, whiten the design, sum up the residuals, and make the statistics of those."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ..derivatives import refuse
from ..inputs.alignment import align, check_time_order
from ..inputs.arguments import to_problem, warn_if_feature_axis_is_missing
from ..inputs.containers import ArrayLike
from ..inputs.memory import check_room
from ..model import LinearModel
from ..problem import Omit, Problem, edits
from ..problem.solution import Predictor, Solution
from ..runtime.transforms import never_compiled
from ..solvers.closed_form import ladder, regrouping
from ..solvers.whitening import whiten
from .options import to_covariance
from .sandwich import sum_residuals
from .statistics import Goodness, from_factor
from .summary import Summary


@never_compiled
def summarize(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike = None,
    nan_policy: str = "raise",
    cov: str = "classical",
    clusters: ArrayLike = None,
    lags: int | None = None,
) -> Summary:
    """Fit by least squares, with standard errors, tests and intervals for every problem of a batch.

    Each problem minimises `sum(weights * (X @ coef + intercept - y)²)`, as in `fit`. The statistics
    are those of statsmodels' `WLS` with `use_t=True`, on the rows that are present.

    Args:
        X, y, intercept, nan_policy: as in `fit`: (B, N, D), and (B, N) or (B, N, K).
        weights: (B, N), the precision of each row, or a bool mask. A row of weight 0 is absent, and
            no degree of freedom.
        cov: "classical"; "HC0" to "HC3" for unequal variances; "cluster" for errors that are
            correlated within `clusters`; or "HAC" for errors correlated over up to `lags` rows.
        clusters: (N,) or (B, N) labels: numbers, strings, dates or categories.
        lags: the width of Bartlett's kernel. An index of times that decreases is then refused.

    Example:
        >>> import torchlinreg as tlr
        >>> s = tlr.summarize([[0], [1], [2], [3]], [1.0, 3.0, 4.0, 8.0])
        >>> s.params, s.stderr
        (tensor([0.7000, 2.2000], dtype=torch.float64), tensor([0.7937, 0.4243], dtype=torch.float64))
    """
    (X, y, weights, clusters), axes, indexes = align(X=X, y=y, weights=weights, clusters=clusters)
    problem, many_targets = to_problem(X, y, weights, intercept=intercept, nan_policy=nan_policy)
    if many_targets:
        warn_if_feature_axis_is_missing(problem)
    covariance = to_covariance(problem, cov, clusters, lags)
    if lags:
        check_time_order(indexes, 'cov="HAC"')
    refuse(problem, "summarize")
    _check_room(problem, robust=cov != "classical")

    solution = ladder.solve(replace(problem, dtype=torch.float64), "auto", nan_policy)
    model = LinearModel(_rounded(solution, problem.dtype), many_targets, axes)
    has_gaps = bool(problem.omit and problem.y.numel() and problem.y.amax().isnan())
    if has_gaps:  # each target has its own rows
        problem, covariance = problem.target_by_target(), covariance.target_by_target()
        solution = solution.targets_apart()
    elif problem.omit:
        problem = replace(problem, omit=Omit.IN_X)
    design = whiten(_distinct_designs(problem), full_rank=not problem.is_wide)
    residual_norm, sandwich = sum_residuals(problem, solution, design, covariance)
    estimates, goodness = from_factor(problem, solution, design, residual_norm, sandwich)
    if has_gaps:
        estimates, goodness = estimates.targets_rejoined(), partial(_rejoined, goodness)
    return Summary(model, estimates, goodness, cov, problem.intercept)


def _check_room(problem: Problem, robust: bool) -> None:
    sharing = math.prod(problem.batch[axis] for axis in regrouping.shared_axes(problem))
    terms, fits = problem.features + 1, problem.count * problem.targets
    matrices = 2 * problem.count + fits if robust else 2 * problem.count // sharing
    size = 8 * (matrices * terms**2 + fits * (3 * terms + 12))
    check_room("the summary", size, problem.device, X=problem.X, y=problem.y)


def _rounded(solution: Solution, dtype: torch.dtype) -> Solution:
    """The statistics need the fit in float64, as its residuals may be as small as the rounding of float32."""
    if dtype is torch.float64:
        return solution
    (coef, centre, level), intercept = edits.in_dtype(
        Predictor(solution.coef, solution.centre, solution.level), solution.intercept, dtype
    )
    return Solution(coef.to(dtype), intercept.to(dtype), centre.to(dtype), level.to(dtype), solution.counts)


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


def _rejoined(goodness: Callable[[], Goodness]) -> Goodness:
    return Goodness(*(part.squeeze(-1) for part in goodness()))
