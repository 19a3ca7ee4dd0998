"""`summarize`: a fused kernel where the back end has one, and `whitened` for what that cannot certify."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..derivatives import refuse
from ..inputs.alignment import align, check_time_order
from ..inputs.arguments import to_problem, warn_if_feature_axis_is_missing
from ..inputs.containers import ArrayLike
from ..inputs.memory import check_room
from ..model import LinearModel
from ..problem import Omit, Problem
from ..problem.solution import Solution
from ..runtime.transforms import never_compiled
from ..solvers.closed_form import ladder, regrouping
from . import whitened
from .options import Covariance, to_covariance
from .summary import Estimates, Summary

# The kernel sums a shared design again for each problem. With more features and more products than these,
# factoring it once in plain torch is faster.
MAX_REPEATED_FEATURES, MIN_SHARED_PRODUCTS = 8, 10**7
_ZERO, _ONE = (torch.full((), value, dtype=torch.float64, device="cpu") for value in (0, 1))


class _Fused(NamedTuple):
    solution: Solution
    estimates: Estimates
    stderr: Tensor
    settled: bool  # else the other fields say nothing about the problems whose intercept is NaN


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
    terms, fits = problem.features + 1, problem.count * problem.targets
    matrices = 2 * problem.count // _sharing(problem, cov) + fits * (cov != "classical")
    check_room(
        "the summary", 8 * (matrices * terms**2 + fits * (3 * terms + 12)), problem.device, X=problem.X, y=problem.y
    )

    lined_up, apart = problem, problem.omit and problem.y.numel() and problem.y.amax().isnan()
    if apart:  # each target has its own rows
        lined_up, covariance = problem.target_by_target(), covariance.apart()
    elif problem.omit:
        lined_up = replace(problem, omit=Omit.IN_X)
    fused, stderr = _fused(lined_up, covariance), None
    if fused and fused.settled:
        solution, estimates, stderr, _ = fused
        model = LinearModel(solution.targets_rejoined() if apart else solution, many_targets, axes)
    else:
        solution = ladder.solve(replace(problem, dtype=torch.float64), "auto", nan_policy)
        model = LinearModel(solution, many_targets, axes).to(problem.dtype)
        estimates = _complete(lined_up, solution.targets_apart() if apart else solution, covariance, fused)
    if apart:
        estimates = Estimates(*(part.squeeze(len(problem.batch) + 1) for part in estimates))
        stderr = None if stderr is None else stderr.squeeze(-2)
    return Summary(model, estimates, cov, problem.intercept, stderr)


def _sharing(problem: Problem, cov: str) -> int:
    """How many problems have the same matrices in their `Estimates`."""
    axes = regrouping.shared_axes(problem) if problem.batch and cov == "classical" else ()
    return math.prod(problem.batch[axis] for axis in axes)


def _fused(problem: Problem, covariance: Covariance) -> _Fused | None:
    products = problem.count * problem.rows * problem.features * (problem.features - MAX_REPEATED_FEATURES)
    if products > MIN_SHARED_PRODUCTS and _sharing(problem, covariance.name) > 2:
        return None
    if not (found := kernels.backend_for(problem).fused_summary(problem, *covariance)):
        return None
    solution, (lines, numbers, filling, root), settled = found
    (params, stderr), shape = lines.unbind(), root.shape[:-1]
    null, reach = _ZERO.expand(*shape, problem.features), _ONE.expand(*shape, 1)
    blind = _ZERO.expand(*shape[:-1], *filling.shape[-2:])
    estimates = Estimates._make((params, *numbers.unbind(), filling, root, null, reach, blind))
    return _Fused(solution, estimates, stderr, settled)


def _complete(problem: Problem, exact: Solution, covariance: Covariance, fused: _Fused | None) -> Estimates:
    """Add the problems that the kernel has left, or take them all if those are most."""
    if not fused:
        return whitened.estimate(problem, exact, covariance)
    left = fused.solution.flat().intercept[:, 0].isnan()
    # Problems without a row, as under the mask of an image, are all alike.
    empty = (left & (exact.flat().counts[:, 0, 1] == 0)).nonzero()[:, 0]
    pending = left.index_fill_(0, empty[1:], False).nonzero()[:, 0]
    if 2 * len(pending) > problem.count:
        return whitened.estimate(problem, exact, covariance)
    estimates, exact = Estimates(*(part.contiguous() for part in fused.estimates)), exact.flat()
    for place, part in problem.select(pending).chunks(problem.rows * (problem.features + problem.targets + 2)):
        take, index = part.only if part.count == 1 else part.take, pending[place]
        weights, codes = (None if t is None else take(t) for t in (part.weights, covariance.codes))
        own = replace(part, X=take(part.X), y=take(part.y), weights=weights, batch=(part.count,), index=None)
        found = whitened.estimate(own, Solution(*(t[index] for t in exact)), covariance._replace(codes=codes))
        for field, values in zip(estimates, found, strict=True):
            field.flatten(0, len(problem.batch) - 1)[index] = values
    for field in estimates if len(empty) > 1 else ():
        lines = field.flatten(0, len(problem.batch) - 1)
        lines[empty] = lines[empty[:1]]
    return estimates
