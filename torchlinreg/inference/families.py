"""Logistic and Poisson summaries.

At the minimum, Newton's step is a weighted regression that stays where it is. Its Gram matrix is the Fisher
information and its scores are the likelihood's, so the analysis is that of least squares with a variance of 1.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..classification import LogisticModel, logistic
from ..glm import poisson
from ..glm.minimum import Minimum
from ..inputs.axes import Axes
from ..model import ConvergenceError, LinearModel, prediction
from ..problem import Omit, Problem, spans, unravel
from ..problem.solution import Solution
from ..problem.tolerances import EPS64
from ..solvers.closed_form import ladder
from ..solvers.reweighting import Outcome
from .options import Options
from .records import Analysis
from .rounding import Rounding
from .rows import count_rows, from_rows
from .summary import Summary

REASONS = dict(logistic=logistic.REASONS, poisson=poisson.REASONS)
# What rounding and the last Newton step may leave in the working residuals of an exact fit.
WORKING_NOISE = 1e-12
# From this count on, Stirling's series is more accurate than the difference that it stands for.
STIRLING_FROM = 1e3


class Fitted(NamedTuple):
    solution: Solution  # float64, and NaN where there is no minimum
    analysis: Analysis
    outcomes: Tensor  # (B, K)


def fit(
    problem: Problem, options: Options, rounding: Rounding, nan_policy: str
) -> tuple[Fitted, Callable[[Solution, bool, Axes], LinearModel]]:
    """With the constructor of the family's model."""
    exact, offset = replace(problem, dtype=torch.float64), None if options.offset is None else options.offset[..., 0]
    make_model: Callable[..., LinearModel]
    if options.family == "poisson":
        minimum = poisson.minimise_poisson(exact, offset, nan_policy)
        make_model = partial(poisson.PoissonModel, has_offset=offset is not None)
    else:
        minimum, negative = logistic.minimise_logistic(exact, nan_policy, *[offset] * (offset is not None))
        make_model = partial(LogisticModel, label_dtype=problem.y.dtype, negative=negative)
    solution, failed, options = minimum.solution(), ~minimum.converged, options.target_by_target()
    for part in solution.coef, solution.intercept[..., None], solution.level:
        part.masked_fill_(failed[..., None], math.nan)
    if (rows := count_rows(minimum.problem.target_by_target(), options._replace(has_weights=False))[0]) is not None:
        solution.counts[..., 1] = rows[..., 0]

    # That regression's own fit takes out of the scores what the iteration has left in them.
    step = replace(minimum.regression(), dtype=problem.dtype)
    last = ladder.solve(replace(step, dtype=torch.float64), "auto", "propagate")
    last.counts[..., 1] = solution.counts[..., 1:]
    rounding = Rounding(rounding.x, rounding.x.new_full((1, 1), EPS64), rounding.most)
    estimates, variation = from_rows(step, last, options, rounding).targets_rejoined()

    missing, scale, floor = solution.intercept.isnan(), estimates.scale, estimates.floor
    if options.cov == "classical":
        scale = torch.ones_like(scale)
    elif step.weights is not None:
        floor = floor + (WORKING_NOISE / scale).square() * step.weights.sum((-2, -1)) / solution.counts[..., 1]
    params = torch.cat([solution.intercept[..., None]] * problem.intercept + [solution.coef], -1)
    estimates = estimates._replace(params=params, scale=scale.masked_fill(missing, math.nan), floor=floor)
    log_likelihood = _log_likelihood(minimum, options.family).masked_fill_(missing, math.nan)
    fitted = Fitted(solution, Analysis(estimates, variation).with_log_terms(log_likelihood), minimum.outcomes)
    return fitted, partial(make_model, converged=minimum.converged)


def check(outcomes: Tensor, summary: Summary) -> None:
    """Raise for the first of the `outcomes` (B, K) that is a failure."""
    if len(failed := (outcomes != Outcome.CONVERGED).flatten().nonzero()[:, 0]):
        *place, target = map(int, unravel(failed[0], outcomes.shape))
        title = summary._title(tuple(place), target)
        reason = REASONS[summary._kind.family][Outcome(int(outcomes.flatten()[failed[0]]))]
        message = reason.format(where=f" in {', '.join(title)}" if title else "")
        if outcomes.numel() > 1:
            message += f". {len(failed)} of {outcomes.numel()} fits failed, and are NaN in this error's model"
        raise ConvergenceError(message, cast(LinearModel, summary))


def _log_likelihood(minimum: Minimum, family: str) -> Tensor:
    """(B, K): that of a fit through every row, less half of the deviance."""
    problem, total = minimum.problem, torch.zeros_like(minimum.outcomes, dtype=torch.float64)
    for rows in spans(problem.rows, 8 * problem.count * problem.targets, problem.work_space):
        run = problem.row_range(rows)
        loss = minimum.loss.map(lambda t, rows=rows: t[..., rows, :] if t.shape[-2] > 1 else t)  # type: ignore[misc]
        design = replace(run.with_targets(run.y[..., :0]), weights=None, omit=Omit.NOWHERE)
        scores, y = prediction.evaluate(design, minimum.predictor), run.y.double()
        terms = loss.deviances(scores, loss.encode(y)) / -2
        if family == "poisson":
            stirling = (2 * math.pi * y).log() / -2 - 1 / (12 * y) + 1 / (360 * y**3)
            terms += (torch.xlogy(y, y) - y - torch.lgamma(y + 1)).where(y < STIRLING_FROM, stirling)
        used = ~(scores + y).isnan()
        if run.weights is not None:
            terms, used = terms * run.weights, used & (run.weights != 0)
        total += terms.where(used, 0.0).sum(-2)
    return total
