"""The pass over the rows for a summary: the norm of the residuals, and for robust errors the meat of the sandwich.

`WhitenedFit` defines a row's score. The estimators differ in which pairs of scores they multiply.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..model import scoring
from ..problem import Problem, spans
from ..problem.solution import Predictor, Solution
from ..problem.statistics import ScoreSums, WhitenedFit
from ..problem.tolerances import RANGE
from ..solvers.whitening import Whitening
from .options import Options
from .statistics import Sandwich, whitened_slopes

# These divide each squared residual by a power of 1 - leverage.
LEVERAGE_POWERS = {"HC2": 1, "HC3": 2}
# Scores that are written out come in runs of at least so many rows, beside which adding to the meat is cheap.
LONG_RUN = 4096
# So many arrays of a run's size are alive at once.
COPIES = 4


def sum_residuals(
    problem: Problem, solution: Solution, design: Whitening, options: Options
) -> tuple[Tensor, Sandwich | None]:
    """The weighted norm of the residuals (B, K), and the sandwich unless the errors are classical."""
    unit, robust = _unit(problem, solution, design), options.cov != "classical"
    if not robust and (norm := _norm_from_mse(problem, solution, design, unit)) is not None:
        return norm, None
    fit = WhitenedFit(
        solution.coef, solution.centre, solution.level, unit[..., None],
        design.origin, design.drift, design.weight, design.inverse,
    )  # fmt: skip
    sums, clusters = _sums(problem, fit, options)
    errors, meat, blind = (t.reshape(*problem.batch, *t.shape[1:]) for t in sums)
    clusters = None if clusters is None else clusters.reshape(*problem.batch, 1)
    norm = errors.sqrt() * unit if _may_leave_range(problem) else errors.sqrt()
    if not robust:
        return norm, None
    meat, blind = (t if problem.intercept else t[..., 1:, 1:] for t in (meat, blind))
    if options.cov in ("HC1", "cluster"):
        rank, rows = solution.counts.double().unbind(-1)
        factor = rows if clusters is None else (rows - 1) * clusters / (clusters - 1)
        meat *= (factor / (rows - rank - int(problem.intercept)))[..., None, None]
    return norm, Sandwich(meat, blind, meat[..., :0], unit, clusters)


def _may_leave_range(problem: Problem) -> bool:
    """Squares of any other dtype are far inside the range of float64."""
    return any(t is not None and t.dtype is torch.float64 for t in (problem.X, problem.y, problem.weights))


def _unit(problem: Problem, solution: Solution, design: Whitening) -> Tensor:
    """(B, K): about the norm of the fitted values, or 1 where that is 0 or cannot matter."""
    if not _may_leave_range(problem):
        return torch.ones_like(solution.intercept)
    sizes = torch.cat(
        [solution.level[..., :1] * design.weight.sqrt(), whitened_slopes(solution.coef, design.factor)], -1
    )
    unit = sizes.abs_().amax(-1)
    return unit.where(unit > 0, 1.0)


def _norm_from_mse(problem: Problem, solution: Solution, design: Whitening, unit: Tensor) -> Tensor | None:
    """None if a mean square may have left the range of float64."""
    predictor, weight = Predictor(solution.coef, solution.centre, solution.level), design.weight[..., 0]
    mse = scoring.score(replace(problem, dtype=torch.float64), predictor, "propagate", r2=False)
    if _may_leave_range(problem):
        typical = unit.square() / weight
        in_range = (mse < RANGE * typical) & (typical < RANGE**0.5) & (typical > RANGE**-0.5)
        if not (in_range | solution.intercept.isnan()).all():
            return None
    return mse.sqrt() * weight.sqrt()


def _sums(problem: Problem, fit: WhitenedFit, options: Options) -> tuple[ScoreSums, Tensor | None]:
    """With the number of clusters (count,), if there are any. It takes as many fits at a time as there is room for."""
    count, targets, terms = problem.count, problem.targets, problem.features + 1
    is_written = options.lags or options.clusters or options.frequencies is not None
    length = min(problem.rows, LONG_RUN + options.lags) if is_written else 0
    for_each_fit = terms * (COPIES * (terms + length) + options.clusters)
    if 0 < count * targets * for_each_fit <= problem.work_space:
        return _sum_piece(problem, fit, options)
    whole = ScoreSums.zeros(count, problem.features, targets, problem.device)
    clusters = None if options.codes is None else whole.errors.new_zeros(count)
    for some in spans(targets, for_each_fit, problem.work_space):
        group, centre = (
            problem.some_targets(some),
            fit.centre if fit.centre.shape[-2] == 1 else fit.centre[..., some, :],
        )
        own = WhitenedFit(fit.coef[..., some, :], centre, fit.level[..., some, :], fit.unit[..., some, :], *fit[4:])
        for place, part in group.chunks(group.targets * for_each_fit):
            sums, counted = _sum_piece(part, own, options)
            whole.errors[place, some], whole.meat[place, some], whole.blind[place] = sums
            if clusters is not None and counted is not None:
                clusters[place] = counted
    return whole, clusters


def _sum_piece(part: Problem, fit: WhitenedFit, options: Options) -> tuple[ScoreSums, Tensor | None]:
    fit = WhitenedFit(*(part.take(t).expand(part.count, -1, -1) for t in fit))
    if options.codes is not None:
        return _clustered(part, fit, options.codes, options.clusters)
    if options.lags:
        return _autocorrelated(part, fit, options.lags), None
    power = LEVERAGE_POWERS.get(options.cov, 0)
    if options.frequencies is not None and options.cov != "classical":
        return _repeated(part, fit, options.frequencies, power), None
    return kernels.backend_for(part).sum_scores(part, fit, power), None


def single_copies(problem: Problem, frequencies: Tensor | None) -> Problem:
    """With the weights as they were before they were multiplied by the `frequencies`."""
    if frequencies is None or problem.weights is None:
        return problem
    return replace(problem, weights=problem.weights / frequencies.clamp(min=1))


def _repeated(part: Problem, fit: WhitenedFit, frequencies: Tensor, power: int) -> ScoreSums:
    """Each copy of a row has a score and a leverage of its own."""
    backend, shape = kernels.backend_for(part), (part.targets, 1 + part.features)
    _, meat, blind = ScoreSums.zeros(part.count, part.features, part.targets, part.device)
    for rows in spans(part.rows, COPIES * part.count * shape[0] * shape[1], part.work_space):
        run = single_copies(part.row_range(rows), frequencies[..., rows, :])
        scores = meat.new_empty(part.count, run.rows, *shape)
        blind += backend.sum_scores(run, fit, power, scores).blind
        meat += _products(scores.flatten(2).mul_(part.take(frequencies[..., rows, :]).sqrt()), part)
    return ScoreSums(backend.sum_scores(part, fit, 0).errors, meat, blind)


def _runs_of_scores(part: Problem, fit: WhitenedFit, errors: Tensor) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Runs of rows, their scores (b, n, K P), and which are present (b, n) if not all. It adds to `errors` (b, K)."""
    shape = part.targets, 1 + part.features
    for rows in spans(part.rows, COPIES * part.count * shape[0] * shape[1], part.work_space):
        run = part.row_range(rows)
        scores = errors.new_empty(part.count, run.rows, *shape)
        errors += kernels.backend_for(part).sum_scores(run, fit, 0, scores).errors
        weights = run.fetch()[2] if part.is_weighted else None
        yield rows, scores.flatten(2), None if weights is None else weights[..., 0] != 0


def _clustered(part: Problem, fit: WhitenedFit, codes: Tensor, size: int) -> tuple[ScoreSums, Tensor]:
    """The scores of a cluster are added up first. Only clusters with a usable row count."""
    errors, _, blind = ScoreSums.zeros(part.count, part.features, part.targets, part.device)
    sums = errors.new_zeros(part.count, size + 1, part.targets * (1 + part.features))
    used, problems = errors.new_zeros(part.count, size + 1), torch.arange(part.count, device=part.device)[:, None]
    for rows, scores, present in _runs_of_scores(part, fit, errors):
        places = problems, part.take(codes[..., rows, :])[..., 0].long()
        # Unlike index_add_, this adds in the same order every time, also on CUDA.
        sums.index_put_(places, scores, accumulate=True)
        used.index_put_(places, used.new_ones(()) if present is None else present.double(), accumulate=True)
    if used[:, -1].any():
        raise ValueError("clusters has a missing label in a row that is used; label the row, or give it weight 0")
    return ScoreSums(errors, _products(sums, part), blind), used.count_nonzero(1).double()


def _autocorrelated(part: Problem, fit: WhitenedFit, lags: int) -> ScoreSums:
    """Newey and West's estimator. Absent rows leave no gap: their neighbours are one lag apart.

    Two rows j apart share lags + 1 - j windows of lags + 1 rows, which is Bartlett's weight. So the meat is
    made of the products of the sums over all such windows, also those that reach past either end.
    """
    errors, meat, blind = ScoreSums.zeros(part.count, part.features, part.targets, part.device)
    tail = errors.new_zeros(part.count, lags, part.targets * (1 + part.features))  # the last usable rows so far
    for _, scores, present in _runs_of_scores(part, fit, errors):
        series = torch.cat([errors.new_zeros(part.count, 1, tail.shape[2]), tail, scores], 1)
        if present is not None:  # in front of the others, the zeros of the absent rows change nothing
            order = pad(present, (1 + lags, 0), value=True).byte().argsort(dim=1, stable=True)
            series = series.take_along_dim(order[..., None], 1)
        tail = series[:, -lags:].clone()
        running = series.cumsum_(1)
        windows = running[:, 1 + lags :] - running[:, : -1 - lags]
        if present is not None:  # only the last windows end at a usable row of this run
            absent = (~present).sum(1, keepdim=True)
            windows.masked_fill_((torch.arange(present.shape[1], device=part.device) < absent)[..., None], 0.0)
        meat += _products(windows, part)
    meat += _products(tail.flip(1).cumsum_(1), part)
    return ScoreSums(errors, meat / (lags + 1), blind)


def _products(scores: Tensor, part: Problem) -> Tensor:
    """(b, K, P, P): the sum of the products of scores (b, n, K P) with themselves, target by target."""
    by_target = scores.unflatten(2, (part.targets, -1)).transpose(1, 2).flatten(0, 1)
    return kernels.backend_for(part).matmul(by_target.mT, by_target).unflatten(0, (part.count, part.targets))
