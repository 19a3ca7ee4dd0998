"""The cross-validated error of ridge regression, for all ridges and targets from one decomposition a fold.

Leave-one-out needs only one in all: a row's held-out residual is its ordinary residual over
1 - h, where h is its leverage.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..kernels import portable
from ..problem import CHUNK, Omit, Problem
from ..solution import UNSETTLED, Solution
from . import ladder, regrouping
from .held_out import Rows, Summary, Table, Trained, join

# Below this, 1 - h has lost too many digits, and the fit without the row is computed instead.
MIN_SLACK = 1e-5
# An interpolating fit is the limit of small ridges. This share of the least squared singular value is close enough.
LEAST_RIDGE = 1e-12
# A row with less than this in some singular vectors has only rounding there.
MIN_SHARE = 1e-11
# With fewer targets the final fit is too quick to be worth taking from the decomposition.
MIN_SHARED_TARGETS = 64
# The folds' summaries are kept if they hold at most this many work spaces; else they are summed again.
MAX_KEPT_CHUNKS = 6

Report = Callable[[int], object]  # gets the number of held-out rows just done, times their targets


def solve(
    problem: Problem, ridges: Tensor, folds: Sequence[Rows] | None, per_target: bool, nan_policy: str, report: Report
) -> tuple[Solution, Tensor, Tensor]:
    """The fit of all rows, the ridges chosen for it (B, K), and the mean errors (B, A, K)."""
    table, targets = None, problem.targets
    if (
        problem.count == 1
        and targets >= MIN_SHARED_TARGETS
        and problem.features
        and not (problem.is_wide or problem.omit)
    ):
        table = Table(problem, ridges)
        errors, train = _validate(table, folds, report)
        errors = errors.reshape(*problem.batch, len(ridges), targets)
    elif problem.count and targets:
        errors = _mean_errors(problem, ridges, folds, report)
    else:
        errors = ridges.new_empty(*problem.batch, len(ridges), targets)
    best = (errors if per_target else errors.nanmean(-1, keepdim=True)).nan_to_num(math.inf, math.inf).argmin(-2)
    chosen = ridges[best].expand(*problem.batch, targets)
    if table is None:
        return ladder.solve(replace(problem, ridge=ridges[best].unsqueeze(-2)), "auto", nan_policy), chosen, errors

    solution = table.solution(problem, train(), best.flatten().expand(targets)).reshaped(*problem.batch)
    pending = (solution.rank == UNSETTLED).flatten()
    if pending.any():
        # Faults are named by their place among all the targets, so those that may have one take all along.
        if 2 * pending.sum() > targets or not errors.isfinite().all():
            return ladder.solve(replace(problem, ridge=chosen.unsqueeze(-2)), "auto", nan_policy), chosen, errors
        rest = replace(problem.with_targets(problem.y[..., pending]), ridge=chosen[..., None, pending])
        fitted = ladder.solve(rest, "auto", nan_policy)
        solution.put_targets(pending, fitted)
    return solution, chosen, errors


def _mean_errors(problem: Problem, ridges: Tensor, folds: Sequence[Rows] | None, report: Report) -> Tensor:
    """(B, A, K): the weighted mean squared error over all held-out rows; NaN for data that is not finite."""
    if problem.omit is Omit.IN_X_OR_Y and problem.targets > 1:
        errors = _mean_errors(replace(problem, omit=Omit.IN_X), ridges, folds, report).mT.contiguous()
        gaps = problem.y.isnan().any(-2).expand(*problem.batch, -1).flatten().nonzero()[:, 0]
        apart = _by_chunks(problem.target_by_target().select(gaps), ridges, folds, lambda done: None)
        errors.view(-1, len(ridges))[gaps] = apart[..., 0]
        return errors.mT
    if shared := regrouping.shared_axes(problem):
        return _as_targets(problem, shared[0], lambda joined: _mean_errors(joined, ridges, folds, report))
    return _by_chunks(problem, ridges, folds, report).reshape(*problem.batch, len(ridges), problem.targets)


def _as_targets(problem: Problem, axis: int, errors_of: Callable[[Problem], Tensor]) -> Tensor:
    """Problems along `axis` share their design, so they are its targets."""
    size, weights = problem.batch[axis], problem.weights
    y = problem.y.expand(*problem.batch, -1, -1).movedim(axis, -2).flatten(-2)
    joined = replace(
        problem.with_targets(y),
        X=problem.X.select(axis, 0),
        weights=None if weights is None else weights.select(axis, 0),
        batch=problem.batch[:axis] + problem.batch[axis + 1 :],
    )
    return errors_of(joined).unflatten(-1, (size, problem.targets)).movedim(-2, axis)


def _by_chunks(problem: Problem, ridges: Tensor, folds: Sequence[Rows] | None, report: Report) -> Tensor:
    rows, features, targets = problem.rows, problem.features, problem.targets
    errors = ridges.new_empty(problem.count, len(ridges), targets)
    for place, part in problem.chunks(2 * (rows + features) * (min(features, max(rows, 128)) + targets + len(ridges))):
        errors[place] = _validate(Table(part, ridges), folds, report)[0]
    return errors


def _validate(table: Table, folds: Sequence[Rows] | None, report: Report) -> tuple[Tensor, Callable[[], Trained]]:
    """The mean errors (b, A, K), and a function that trains on all rows with what is already at hand."""
    if table.design.features > table.design.rows and table.design.rows * table.design.features > CHUNK:
        table.rotate()
    design, targets = table.design, table.y.shape[2]
    pieces = [table.pieces(fold) for fold in folds or [slice(0, design.rows)]]

    def summarise(fold: int) -> Summary:
        return table.summarise(pieces[fold])

    if len(pieces) * design.count * design.features * (design.features + targets) <= MAX_KEPT_CHUNKS * CHUNK:
        summarise = cache(summarise)

    @cache
    def train() -> Trained:
        return table.train(join(_summaries(range(len(pieces)), summarise)))

    def done(rows: int) -> None:
        report(design.count * rows * targets)

    if folds:
        total = _visit(table, pieces, range(len(pieces)), [], summarise, done)
    elif design.rows - design.intercept <= design.features:
        total = _leave_one_out_wide(table, done)
    else:
        total = _leave_one_out(table, pieces[0], train(), done)
    if (weights := design.weights) is None:
        return total / design.rows, train
    return (total / weights.sum(1, True)).where((weights != 0).sum(1, True) > 1, math.nan), train


def _visit(
    table: Table, folds: list[list[Rows]], own: range, outside: list[Summary],
    summarise: Callable[[int], Summary], done: Report,
) -> Tensor:  # fmt: skip
    """The errors of the folds `own`, given summaries of all the others.

    Each half of `own` is held out with the other half added to the training rows, so nothing is subtracted.
    """
    if len(own) == 1:
        trained, errors = table.train(join(outside)), []
        for rows in folds[own[0]]:
            scores, weights = table.scores(rows, trained)
            errors.append(table.errors(rows, trained, scores, weights.sqrt()))
            done(scores.shape[1])
        return torch.stack(errors).sum(0)
    outside = [join(outside)] if len(outside) > 2 else outside
    left, right = own[: len(own) // 2], own[len(own) // 2 :]
    errors = [
        _visit(table, folds, held, outside + _summaries(others, summarise), summarise, done)
        for held, others in ((left, right), (right, left))
    ]
    return errors[0] + errors[1]


def _summaries(folds: range, summarise: Callable[[int], Summary]) -> list[Summary]:
    """At most three, since joining a few at once is quicker than one by one."""
    if len(folds) <= 3:
        return [summarise(fold) for fold in folds]
    return [join(_summaries(half, summarise)) for half in (folds[: len(folds) // 2], folds[len(folds) // 2 :])]


def _leave_one_out(table: Table, pieces: list[Rows], trained: Trained, done: Report) -> Tensor:
    constant = table.design.intercept / trained.summary.design.weight[:, None, None]
    total, flags = torch.zeros_like(trained.summary.y_mean), []
    for rows in pieces:
        scores, weights = table.scores(rows, trained)
        slack = 1 - weights * (constant + trained.spectrum.filters @ scores.square().mT)
        flags.append((slack < MIN_SLACK).any(1))
        gains = (weights.sqrt() / slack).masked_fill_(flags[-1][:, None], 0.0)
        total = total + table.errors(rows, trained, scores, gains)
        done(scores.shape[1])
    # Leverages add up to at most D + 1, so few rows are flagged. Each round takes one of every problem.
    flagged = torch.cat(flags, 1)
    while flagged.any():
        present, row = flagged.max(1)
        total += _errors_of_row(table, row, table.train(table.summarise(pieces, row.where(present, -1))), present)
        flagged.scatter_(1, row[:, None], False)
    return total


def _errors_of_row(table: Table, row: Tensor, trained: Trained, present: Tensor) -> Tensor:
    rows = row.unique()
    scores, weights = table.scores(rows, trained)
    return table.errors(rows, trained, scores, weights.sqrt() * ((rows == row[:, None]) & present[:, None])[:, None])


def _leave_one_out_wide(table: Table, done: Report) -> Tensor:
    """With U complete, both the residual and 1 - h are sums over it of ridge / (s² + ridge). Nothing cancels."""
    design, rows = table.design, slice(0, table.design.rows)
    centred, weights = portable.centred_rows(design)
    root = weights.sqrt()[..., None]
    complement = torch.eye(design.rows, dtype=root.dtype, device=root.device)[None]
    if design.intercept:  # a reflection that takes the constant's direction to the first axis
        mirror = root / centred.weight.sqrt()[:, None, None] + complement[:, :, :1]
        complement = (complement - mirror * (mirror / mirror[:, :1]).mT)[:, :, 1:]
    decomposed = table.decompose(centred._replace(factor=complement.mT @ centred.factor))
    U, squares = complement @ decomposed.left, decomposed.squares
    # Repeated rows span directions that no ridge shrinks. The other rows' rounding in those must not count.
    cut = (squares == 0).any(1, keepdim=True)
    U = U.masked_fill(cut & ((U * cut).norm(dim=2, keepdim=True) < MIN_SHARE), 0.0)
    least = squares.where(squares > 0, math.inf).amin(2, keepdim=True).nan_to_num(posinf=1.0)
    filters = (squares + (LEAST_RIDGE * least).maximum(table.ridges[:, None])).reciprocal()
    gains = (filters @ U.square().mT).reciprocal().masked_fill_(root.mT == 0, 0.0)
    errors = [
        table.held_out_errors(U, torch.zeros_like(y), (U * root).mT @ y, filters, gains)
        for _, y in table.targets(rows, design)
    ]
    done(design.rows)
    return torch.cat(errors, 2)
