"""`summarize`: fit, whiten the design, sum up the residuals, and make the statistics of those."""

import math
from dataclasses import replace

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
from ..runtime.host import needs_float64
from ..runtime.transforms import never_compiled
from ..solvers.closed_form import ladder, regrouping
from ..solvers.streams import gaps
from ..solvers.streams.precision import eps_of_columns
from . import families
from .options import Options, check_data, to_options, with_ridge
from .records import Analysis, collect_targets
from .rounding import Rounding
from .rows import count_rows, from_rows
from .summary import Summary

# Beside so many targets for each feature, the design's own products cost little.
TARGETS_PER_FEATURE = 4


@needs_float64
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
    frequencies: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    family: str = "gaussian",
    offset: ArrayLike = None,
) -> Summary:
    """Fit, with standard errors, tests and intervals for every problem of a batch.

    By default each problem minimises `sum(weights * (X @ coef + intercept - y)²)`, as in `fit`. The statistics
    are those of statsmodels' `WLS` with `use_t=True`, on the rows that are present.

    Args:
        X, y, intercept, nan_policy: as in `fit`: (B, N, D), and (B, N) or (B, N, K).
        weights: (B, N), the precision of each row, or a bool mask. A row of weight 0 is absent, and
            no degree of freedom.
        cov: "classical"; "HC0" to "HC3" for unequal variances; "cluster" for errors that are
            correlated within `clusters`; or "HAC" for errors correlated over up to `lags` rows.
        clusters: (N,) or (B, N) labels: numbers, strings, dates or categories.
        lags: the width of Bartlett's kernel. An index of times that decreases is then refused.
        frequencies: (B, N) whole numbers. The result is that of repeating each row so often.
        ridge: as in `fit`. The errors are then those of the posterior under a Gaussian prior, and classical only.
        family: "logistic" or "poisson" for the fit of `fit_logistic` or `fit_poisson`, with the statistics of
            statsmodels' `GLM`. Those have no HC2, HC3 or HAC.
        offset: (B, N) or a number, which is added to the log-odds or to the logarithm of the mean.

    Raises:
        ConvergenceError: if a logistic or Poisson problem has no minimum. The error's `model` is the summary, which
            is NaN there.

    Example:
        >>> import torchlinreg as tlr
        >>> s = tlr.summarize([[0], [1], [2], [3]], [1.0, 3.0, 4.0, 8.0])
        >>> s.params, s.stderr
        (tensor([0.7000, 2.2000], dtype=torch.float64), tensor([0.7937, 0.4243], dtype=torch.float64))
    """
    aligned, axes, indexes = align(X=X, y=y, weights=weights, clusters=clusters, frequencies=frequencies, offset=offset)
    X, y, weights, clusters, frequencies, offset = aligned
    problem, many_targets = to_problem(X, y, weights, intercept=intercept, nan_policy=nan_policy)
    refuse(problem, "summarize")
    problem, options = to_options(problem, cov, clusters, lags, frequencies, family, offset)
    problem = with_ridge(problem, ridge, many_targets, axes)
    if many_targets:
        warn_if_feature_axis_is_missing(problem)
    if lags:
        check_time_order(indexes, 'cov="HAC"')
    kind, rounding = options.kind(problem), Rounding.of(problem, eps_of_columns(problem, y))
    is_plain = cov == "classical" and kind.family == "gaussian" and not kind.penalised
    sharing = math.prod(problem.batch[axis] for axis in regrouping.shared_axes(problem))
    check_summary(problem, problem.count, problem.count // sharing if is_plain else None)

    problem, origin = origins.subtract(problem, targets=kind.family == "gaussian")
    if kind.family == "gaussian":
        solution, analysis = least_squares(problem, options, rounding, nan_policy)
        model = LinearModel(origin.restore(solution), many_targets, axes)
        return Summary(model, problem.dtype, kind, *analysis.with_origin(origin))
    (solution, analysis, outcomes), make_model = families.fit(problem, options, rounding, nan_policy)
    model = make_model(origin.restore(solution), many_targets, axes)
    summary = Summary(model, problem.dtype, kind, *analysis.with_origin(origin))
    families.check(outcomes, summary)
    return summary


def least_squares(problem: Problem, options: Options, rounding: Rounding, nan_policy: str) -> tuple[Solution, Analysis]:
    """The fit is float64, as its residuals may be as small as the rounding of float32."""
    gapped = gaps.in_few_targets(problem)
    if gapped is None:
        return _all_at_once(problem, options, rounding, nan_policy)
    try:
        parts = [
            (some, _all_at_once(problem.some_targets(some), options, rounding.some_targets(some), nan_policy))
            for some in (gapped, *_others(gapped, problem))
        ]
    except ValueError:
        check_data(problem, nan_policy)  # which names the caller's own target
        raise
    return collect_targets(parts, len(problem.batch), problem.targets)


def _others(targets: Tensor, problem: Problem) -> tuple[Tensor, ...]:
    """In runs whose copies fit into the work space, but that are long enough to be worth factoring the design for."""
    is_other = torch.ones(problem.targets, dtype=torch.bool, device=targets.device).index_fill_(0, targets, False)
    fitting = problem.work_space // problem.y[..., 0].numel()
    return is_other.nonzero()[:, 0].split(max(fitting, TARGETS_PER_FEATURE * (problem.features + 1)))


def _all_at_once(problem: Problem, options: Options, rounding: Rounding, nan_policy: str) -> tuple[Solution, Analysis]:
    """The targets all share their design, or else each has its own."""
    solution = own = ladder.solve(replace(problem, dtype=torch.float64), "auto", nan_policy)
    if apart := has_targets_apart(problem):
        problem, options, rounding = problem.target_by_target(), options.target_by_target(), rounding.target_by_target()
        own = solution.targets_apart()
    elif problem.omit:
        problem = replace(problem, omit=Omit.IN_X)
    rows, log_weights = count_rows(problem, options)
    if rows is not None:
        own.counts[..., 1] = rows
    analysis = from_rows(problem, own, options, rounding)
    if log_weights is not None:
        analysis = analysis.with_log_terms(log_weights)
    return solution, analysis.targets_rejoined() if apart else analysis


def has_targets_apart(problem: Problem) -> bool:
    """Whether each target has rows or a ridge of its own."""
    return problem.penalty.per_target or bool(problem.omit and problem.y.numel() and problem.y.amax().isnan())


def check_summary(problem: Problem, count: int, designs: int | None) -> None:
    """For `count` problems. Classical errors keep matrices only for the distinct `designs`."""
    terms, fits = problem.features + 1, count * problem.targets
    matrices = 2 * count + fits if designs is None else 2 * designs
    size = 8 * (matrices * terms**2 + fits * (4 * terms + 12))
    check_room("the summary", size, problem.device, X=problem.X, y=problem.y)
