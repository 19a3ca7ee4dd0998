"""Choose each target's lasso by its cross-validated error, and fit all rows with it.

Each fold's rows are reduced to a triangle once. Those of the other folds merge into the triangle to train on, the
active set follows the path of lassos there, and the fold's own triangle gives the errors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import kernels
from ...inputs.faults import raise_first_fault
from ...problem import Problem, spans
from ...problem.penalty import NO_PENALTY, PenalisedFits, Penalty
from ...problem.solution import UNSETTLED, Solution
from ...problem.triangle import Triangle
from ...problem.weights import rescaled, scale_of, scaled_ridge
from ...runtime.progress import Report
from .. import triangles
from ..closed_form import ladder, orthogonal, regrouping
from ..closed_form.orthogonal import Evened
from ..penalised import arrangement, reduction, small, working_set
from .folds import Fold, Unions, flattened, kept_if_small, parts

# The first lasso of a grid over its last, as in scikit-learn.
GRID_RANGE = 1e3


class Search(NamedTuple):
    lassos: Tensor | int  # (A,) candidates, or the length of each target's own grid
    folds: Sequence[Fold]
    together: int  # how many consecutive targets share a lasso
    report: Report  # gets the number of held-out rows just done, times their targets

    @property
    def length(self) -> int:
        return self.lassos if isinstance(self.lassos, int) else len(self.lassos)


class Choice(NamedTuple):
    """Like a `Solution`'s parts, each has an axis for the targets after the batch."""

    lasso: Tensor  # (B, K); NaN for a target that has no finite error, as is its fit
    lassos: Tensor  # (B, K, A)
    errors: Tensor  # (B, K, A): the weighted mean squared error over all held-out rows


def solve(problem: Problem, search: Search, nan_policy: str) -> tuple[Solution, Choice]:
    """The problem's penalty has no lasso."""
    scale = scale_of(problem)
    scaled, unit = rescaled(problem, scale), problem.X.new_ones([1] * problem.X.ndim, dtype=torch.float64)
    # On its way through the arrangement, the penalty's lasso is the unit of the candidates.
    scaled = replace(scaled, penalty=scaled.penalty._replace(lasso=unit if scale is None else scale))
    solution, choice = _arrange(scaled, search)
    if (unsettled := solution.rank == UNSETTLED).any():
        raise_first_fault(problem, unsettled, nan_policy, certain=True)
    return solution.filled(choice.lasso.isnan(), math.nan), choice


def _arrange(problem: Problem, search: Search) -> tuple[Solution, Choice]:
    if not (problem.count and problem.targets):
        blank = problem.X.new_empty(*problem.batch, problem.targets, search.length, dtype=torch.float64)
        return ladder.solve(replace(problem, penalty=NO_PENALTY), "auto", "raise"), Choice(blank[..., 0], blank, blank)
    problem, is_apart = arrangement.with_gaps_apart(problem)
    if is_apart:
        solution, choice = _in_chunks(problem, search)
        return solution.targets_rejoined(), Choice(*(part.squeeze(len(problem.batch)) for part in choice))
    if not (shared := arrangement.shared_axes(problem)):
        return _in_chunks(problem, search)
    together = regrouping.join_targets(replace(problem, penalty=NO_PENALTY), shared)
    together.penalty = problem.penalty.map(arrangement.joining(problem, shared))
    found = _in_chunks(together, search)
    of_fit, of_choice = ([regrouping.split_targets(t, problem, shared, len(together.batch)) for t in r] for r in found)
    return Solution(*of_fit), Choice(*of_choice)


def _in_chunks(problem: Problem, search: Search) -> tuple[Solution, Choice]:
    solution, shape = Solution.empty(problem), (problem.count, problem.targets)
    choice = Choice(
        *(problem.X.new_empty(*shape, *more, dtype=torch.float64) for more in [(), *[(search.length,)] * 2])
    )
    # Where the targets have become problems, those that share a lasso stay in one chunk.
    step = search.together if problem.targets == 1 else 1
    numbers_each = 2 * problem.rows * (problem.features + problem.targets)
    for run in spans(problem.count // step, step * numbers_each, problem.work_space):
        place = slice(run.start * step, run.stop * step)
        part = problem.select(range(place.start, place.stop))
        fitted, chosen = _choose(flattened(part), part.penalty.map(part.take), search)
        solution.flat().put(place, fitted)
        for whole, some in zip(choice, chosen, strict=True):
            whole[place] = some
    return solution.reshaped(*problem.batch), Choice(*(t.view((*problem.batch, *t.shape[1:])) for t in choice))


def _choose(problem: Problem, penalty: Penalty, search: Search) -> tuple[Solution, Choice]:
    """For flattened problems."""
    folds, unit, penalty = search.folds, penalty.lasso, penalty._replace(lasso=None)
    assert unit is not None

    def join(some: list[Triangle]) -> Triangle:
        return triangles.merged(some, problem.features)

    def reduced(index: int) -> Triangle:
        return join([reduction.triangle(part, needs_residual=True) for part in parts(problem, folds[index])])

    of_fold = kept_if_small(reduced, problem, len(folds), min(problem.features, problem.rows // len(folds) + 1))
    trained = map(join, Unions(problem, len(folds), of_fold, join).complements())
    first = next(trained)
    whole, evened = join([first, of_fold(0)]), orthogonal.evened_rows(problem)
    if isinstance(search.lassos, int):
        top = _shared(_least_holding_lasso(whole, problem, penalty, evened)[..., None], search.together, torch.amax)
        lassos = top * torch.logspace(0, -1, search.length, GRID_RANGE, dtype=top.dtype, device=top.device)
    else:
        lassos = scaled_ridge(search.lassos, unit.mT).expand(problem.count, problem.targets, -1)

    errors, all_trained = torch.zeros_like(lassos), chain([first], trained)
    numbers_each = (
        small.rows_of_factor(problem) * (problem.features + problem.targets) + search.length * problem.features
    )
    for run in spans(len(folds), problem.count * numbers_each, problem.work_space):
        indices = range(run.start, run.stop)
        training, held_out = _batched(list(islice(all_trained, len(indices)))), _batched([*map(of_fold, indices)])
        rows, evened_folds = sum(map(_length, folds[run])), _evened_without(problem, folds[run])
        for some, found in _errors(training, held_out, whole.weight, problem, penalty, lassos, evened_folds):
            errors[:, some] += found
            search.report(problem.count * rows * (some.stop - some.start))

    scores = _shared(errors, search.together, torch.nanmean)
    best = scores.nan_to_num(math.inf, math.inf).argmin(2, keepdim=True)
    final = replace(problem, penalty=penalty._replace(lasso=lassos.gather(2, best).mT))
    solution = small.solution_of(whole, final, kernels.backend_for(problem), evened=evened)
    lassos = lassos / unit.mT if isinstance(search.lassos, int) else search.lassos.expand_as(errors)
    return solution, Choice(lassos.gather(2, best)[..., 0].where(errors.isfinite().any(2), math.nan), lassos, errors)


def _shared(values: Tensor, together: int, combine: Callable[..., Tensor]) -> Tensor:
    """(b, K, n), with each run of so many targets combined."""
    runs = values.reshape(-1, together, values.shape[2])
    return combine(runs, 1, keepdim=True).expand_as(runs).reshape(values.shape)


def _least_holding_lasso(rows: Triangle, problem: Problem, penalty: Penalty, evened: Evened | None) -> Tensor:
    """(b, K): the least that holds each penalised coefficient at its allowed value nearest 0. It is 0 for bad data."""
    if not problem.features:
        return rows.factor.new_zeros(problem.count, problem.targets)
    floors = rows.origin[:, : problem.features]
    fits = PenalisedFits.of(rows.factor, floors, problem.cutoff, penalty, None, None)
    coef = torch.zeros_like(fits.lower).clamp(fits.lower, fits.upper)
    if penalty.weights is not None:  # the unpenalised ones are fitted
        lower, upper = (coef.where(fits.weights > 0, bound).mT for bound in (fits.lower, fits.upper))
        held = Penalty(lower=lower, upper=upper)
        coef = small.minimise(rows, problem, held, kernels.backend_for(problem), evened).coef[:, :, 0]
    gains = working_set.gains(fits, coef[:, :, None], coef.new_ones(1, 1, 1))
    needed = (gains / fits.weights).where(fits.weights > 0, 0.0)
    return needed.amax(2).clamp_(min=0).nan_to_num_(0.0, 0.0)


def _batched(some: list[Triangle]) -> Triangle:
    """One after another, with factors of equal height."""
    height = max(rows.factor.shape[1] for rows in some)
    padded = (rows._replace(factor=pad(rows.factor, (0, 0, 0, height - rows.factor.shape[1]))) for rows in some)
    return triangles.each(lambda *fields: torch.cat(fields), *padded)


def _errors(
    training: Triangle, held_out: Triangle, weight: Tensor, problem: Problem, penalty: Penalty, lassos: Tensor,
    evened: Evened | None,
) -> Iterator[tuple[slice, Tensor]]:  # fmt: skip
    """Runs of k targets, each with what F folds add to their mean errors (b, k, A).

    The triangles are F b, and `weight` (b,) is that of all rows.
    """
    features, folds, backend = problem.features, len(training.weight) // problem.count, kernels.backend_for(problem)
    weight = weight.repeat(folds)[:, None, None]
    share = training.weight[:, None, None] / weight
    penalty = penalty.map(lambda term: term.repeat(folds, 1, 1) if len(term) > 1 else term).times(share)
    # One more row stands for the distance between the means of the held-out rows and the training rows.
    apart = (held_out.origin - training.origin + (held_out.drift - training.drift))[:, None]
    root = held_out.weight.sqrt()[:, None, None]
    design, y = (torch.cat([held_out.factor, (apart * root).where(root != 0, 0.0)], 1) / weight.sqrt()).split(
        [features, problem.targets], 2
    )
    left_out = (held_out.residual[..., None] / weight.sqrt()).square().masked_fill_(share == 0, math.nan)
    numbers_each = small.numbers_of_fit(replace(problem, penalty=penalty)) + 2 * lassos.shape[2] * (features + 1)
    for run in spans(problem.targets, len(share) * numbers_each, problem.work_space):
        factor = torch.cat([training.factor[..., :features], training.factor[..., features:][..., run]], 2)
        own = penalty.some_targets(run)
        path = lassos[:, run].repeat(folds, 1, 1) * share
        coef = small.minimise(training._replace(factor=factor), problem, own, backend, evened, path).coef
        fitted = backend.matmul(coef.flatten(1, 2), design.mT).unflatten(1, coef.shape[1:3])
        errors = fitted.sub_(y.mT[:, run, None]).square_().sum(3) + left_out[:, run]
        yield run, errors.unflatten(0, (folds, -1)).sum(0)


def _evened_without(problem: Problem, folds: Sequence[Fold]) -> Evened | None:
    """`orthogonal.evened_rows` for the training rows of each fold."""

    def evened() -> Triangle | None:
        assert problem.weights is not None
        weights = problem.weights.repeat(len(folds), 1, 1, 1)
        for own, fold in zip(weights, folds, strict=True):
            own[:, fold] = 0.0
        batch = replace(problem, X=problem.X[None], y=problem.y[None], weights=weights, batch=weights.shape[:2])
        return (find := orthogonal.evened_rows(batch)) and find()

    return None if problem.weights is None else evened


def _length(fold: Fold) -> int:
    return fold.stop - fold.start if isinstance(fold, slice) else len(fold)
