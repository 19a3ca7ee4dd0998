"""Predictions, residuals and scores in plain torch, computed in float64 from the model's centre."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Omit, Problem, edits, spans
from ...problem.membership import Membership
from ...problem.solution import Predictor
from ...runtime.pages import on_huge_pages
from . import scores

# What finds the residuals (B, N, K) of a problem, or its predictions if it has no targets.
Values = Callable[[Problem, Predictor], Tensor]


def evaluate(
    problem: Problem, predictor: Predictor, score: str | None = None,
    intercept: Tensor | None = None, members: Membership | None = None,
) -> Tensor:  # fmt: skip
    return evaluate_with(values, problem, edits.checked(predictor, intercept), score, members)


def evaluate_with(
    find: Values, problem: Problem, predictor: Predictor, score: str | None, members: Membership | None,
    whole: bool = False,
) -> Tensor:  # fmt: skip
    """`evaluate` on top of any function like `values`. The rows go in runs, unless autograd needs them `whole`."""
    if members is None and not score:
        return find(problem, predictor)
    fits = None if members is None else members.fits()
    # Each row with a fit of its own holds a copy of it, and some float64 arrays of that size.
    copied = 0 if fits is None else 4 * sum(part.shape[-2] * part.shape[-1] for part in predictor)

    def of_rows(part: Problem, rows: slice) -> Tensor:
        return find(part, predictor) if fits is None else _row_by_row(find, part, predictor, fits[rows])

    if score:
        exact, slots = replace(problem, dtype=torch.float64), scores.Slots.of(members, fits, predictor)
        found = scores.summed(exact, lambda *run: of_rows(*run).square(), score == "r2", whole, slots, copied)
        return found.to(problem.dtype)
    runs = list(spans(problem.rows, 0 if whole else problem.count * copied, problem.work_space))
    if whole or len(runs) < 2:
        return of_rows(problem, slice(None))
    return torch.cat([of_rows(problem.row_range(rows), rows) for rows in runs], -2)


def _row_by_row(find: Values, problem: Problem, predictor: Predictor, fits: Tensor) -> Tensor:
    """Make each row a problem of its own, with a copy of its fit."""
    X, y, batch = problem.X.unsqueeze(-2), problem.y.unsqueeze(-2), (*problem.batch, problem.rows)
    each = replace(problem, X=X, y=y, weights=None, omit=Omit.NOWHERE, batch=batch, rows=1)
    own = Predictor(*(part.index_select(-3, fits.clamp(min=0)) for part in predictor))
    return find(each, own).squeeze(-2).masked_fill(fits[:, None] < 0, math.nan)


def values(problem: Problem, predictor: Predictor) -> Tensor:
    """(B, N, K) for the problems meant, a work space at a time."""
    predictor = with_common_centre(problem.X, predictor)
    targets, centres = predictor.coef.shape[-2], predictor.centre.shape[-2]
    sharing = max(problem.count, 1) if problem.X.shape[:-2].numel() == centres == 1 else 1
    width = 3 * targets + problem.features * centres // sharing
    if problem.index is None and problem.count * problem.rows * width <= problem.work_space:
        return from_centre(*(t.double() for t in (problem.X, problem.y, *predictor))).to(problem.dtype)
    out = on_huge_pages(torch.empty(problem.count, problem.rows, targets, dtype=problem.dtype, device=problem.device))
    for place, part in problem.chunks(problem.rows * width):
        own = [part.take(t) for t in predictor]
        for rows in spans(part.rows, width, problem.work_space):
            data = part.row_range(rows)
            out[place, rows] = from_centre(part.take(data.X), part.take(data.y), *own)
    return out.reshape(*problem.shape, problem.rows, targets)


def from_centre(X: Tensor, y: Tensor, coef: Tensor, centre: Tensor, level: Tensor) -> Tensor:
    """`values` of float64 tensors, in one piece."""
    if centre.shape[-2] == 1:
        X = X - centre  # matmul would copy a shared design for each model, which einsum does not
        rise = X @ coef.mT if X.shape[:-2] == coef.shape[:-2] else torch.einsum("...nd,...kd->...nk", X, coef)
    else:
        rise = ((X.unsqueeze(-2) - centre.unsqueeze(-3)) * coef.unsqueeze(-3)).sum(-1)
    base, offset = level.unsqueeze(-3).unbind(-1)
    return (y - base) - (rise + offset) if y.shape[-1] else (rise + offset) + base


def with_common_centre(X: Tensor, predictor: Predictor) -> Predictor:
    """Models that share an X get one centre, or X would be copied for each of them.

    It is that of theirs which lies nearest to zero, so that no model's is spoilt by another's outlier, but within the
    range of X, so that none is spoilt by another's data near zero. Models without an answer have no say.
    """
    coef, centre, level = predictor
    axes = [axis for axis in range(X.ndim - 2) if X.shape[axis] == 1 and centre.shape[axis] > 1]
    if not (axes and X.shape[-2]):
        return predictor
    answered = level[..., 1:].isfinite()
    common = centre.double().where(answered if centre.shape[-2] > 1 else answered.any(-2, keepdim=True), math.inf)
    for axis in axes:
        common = common.take_along_dim(common.abs().argmin(axis, keepdim=True), axis)
    common = common.nan_to_num(0.0, 0.0, 0.0)
    if X.dtype.is_signed:  # torch has no extremes of unsigned integers
        lowest, highest = (extreme(X.detach(), -2, keepdim=True).double() for extreme in (torch.amin, torch.amax))
        common = common.fmax(lowest).fmin(highest).nan_to_num(0.0, 0.0, 0.0)
    rise = ((common - centre).nan_to_num(0.0, 0.0, 0.0) * coef).sum(-1, keepdim=True)
    return Predictor(coef, common, level + torch.nn.functional.pad(rise, (1, 0)))
