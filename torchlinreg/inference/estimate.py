"""`summarize`: fit, whiten the design, sum up the residuals, and make the statistics of those."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..derivatives import refuse
from ..inputs import origins
from ..inputs.alignment import align, check_time_order
from ..inputs.arguments import to_problem, warn_if_feature_axis_is_missing
from ..inputs.containers import ArrayLike
from ..inputs.memory import check_room
from ..model import LinearModel
from ..problem import Omit, Problem
from ..problem.solution import Solution
from ..runtime.transforms import never_compiled
from ..solvers.closed_form import ladder, regrouping
from ..solvers.whitening import Whitening, by_cholesky, whiten
from . import leverage
from .constant import find_constant
from .options import Covariance, to_covariance
from .rounding import Rounding, bounded, measured
from .sandwich import LEVERAGE_POWERS, sum_residuals
from .statistics import Estimates, Goodness, from_factor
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

    rounding = Rounding.of(problem, y)
    problem, origin = origins.subtract(problem)
    # The statistics need the fit in float64, as its residuals may be as small as the rounding of float32.
    solution = ladder.solve(replace(problem, dtype=torch.float64), "auto", nan_policy)
    model = LinearModel(origin.restore(solution), many_targets, axes)
    has_gaps = bool(problem.omit and problem.y.numel() and problem.y.amax().isnan())
    if has_gaps:  # each target has its own rows
        problem, covariance = problem.target_by_target(), covariance.target_by_target()
        solution, rounding = solution.targets_apart(), rounding.target_by_target()
    elif problem.omit:
        problem = replace(problem, omit=Omit.IN_X)
    estimates, goodness = _analyse(problem, solution, covariance, rounding, on_trust=problem.on_gpu)
    if has_gaps:
        estimates, goodness = estimates.targets_rejoined(), partial(_rejoined, goodness)
    return Summary(model, problem.dtype, _with_origin(estimates, origin), goodness, cov, problem.intercept)


def _analyse(
    problem: Problem, solution: Solution, covariance: Covariance, rounding: Rounding, on_trust: bool
) -> tuple[Estimates, Callable[[], Goodness]]:
    """Only fits that may be exact or have a leverage near 1 are read again.

    `on_trust`, the Cholesky factor is used before its certificate is read, so one wait for the GPU serves both.
    """
    designs, power = _distinct_designs(problem), LEVERAGE_POWERS.get(covariance.name, 0)
    on_trust = on_trust and bool(problem.features and problem.count) and not problem.is_wide
    design, certified = _by_cholesky(designs) if on_trust else (whiten(designs, full_rank=not problem.is_wide), None)
    norm, sandwich = sum_residuals(problem, solution, design, covariance)
    residuals = bounded(problem, solution, design, norm, rounding)
    doubtful = residuals.are_doubtful
    if sandwich and power:
        doubtful |= (has_high_rows := sandwich.blind.flatten(-2).any(-1))
    if sandwich:
        sandwich = sandwich._replace(blind=sandwich.blind[..., :0, :0])
    clear = not doubtful.any() if certified is None else bool((certified > doubtful).all())
    if not clear:
        if certified is not None and not (certified | residuals.std.isnan()).all():
            return _analyse(problem, solution, covariance, rounding, on_trust=False)
        residuals = measured(problem, solution, design, residuals, rounding)
        if sandwich and power and (which := (has_high_rows & (residuals.std > residuals.noise)).any(-1)).any():
            blind, influence = leverage.refit(problem, solution, design, which, power)
            sandwich = sandwich._replace(blind=blind, influence=influence / sandwich.unit[..., None, None])
    constant = find_constant(designs, design, rounding)
    return from_factor(problem, solution, design, residuals, sandwich, constant, has_exact_fits=not clear)


def _by_cholesky(designs: Problem) -> tuple[Whitening, Tensor]:
    """With the certificates (B, 1), which it does not wait for."""
    found, certified = by_cholesky(designs)
    design = Whitening(*(t.reshape(*designs.batch, *t.shape[1:]) for t in (*found, found.factor[..., :0])))
    return design, certified.view(*designs.batch, 1)


def _with_origin(estimates: Estimates, origin: origins.Origin) -> Estimates:
    if origin.x is None and origin.y is None:
        return estimates
    both = torch.zeros_like(estimates.params)
    both[..., :1], both[..., 1:] = 0.0 if origin.y is None else origin.y.mT, 0.0 if origin.x is None else origin.x
    return estimates._replace(origin=both)


def _check_room(problem: Problem, robust: bool) -> None:
    sharing = math.prod(problem.batch[axis] for axis in regrouping.shared_axes(problem))
    terms, fits = problem.features + 1, problem.count * problem.targets
    matrices = 2 * problem.count + fits if robust else 2 * problem.count // sharing
    size = 8 * (matrices * terms**2 + fits * (3 * terms + 12))
    check_room("the summary", size, problem.device, X=problem.X, y=problem.y)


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
