"""Coordinates in which a weighted, centred design Z has orthonormal columns, under the rank rule."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..problem import Problem
from ..problem.formulas import power_of_two
from ..problem.penalty import NO_PENALTY
from ..problem.statistics import GramFactor, column_norms
from ..problem.triangle import Triangle
from . import triangles
from .closed_form import orthogonal


class Whitening(NamedTuple):
    """A `GramFactor` of any rank. Each field has the batch dimensions in front, so `Problem.take` reads it."""

    origin: Tensor  # (1, D), the mean of X, rounded; zero without an intercept
    drift: Tensor  # (1, D), the mean less the origin
    weight: Tensor  # (1, 1), the sum of the weights
    scales: Tensor  # (1, D), against which each column was rounded
    factor: Tensor  # (D, D): R, with R^T R = Z^T Z
    inverse: Tensor  # (D, D): G, a generalised inverse of R, so that Z G is orthonormal up to the rank
    null: Tensor  # (D, D): the projector on the null space of Z / scales; (D, 0) if Cholesky has served all problems


def whiten(problem: Problem, full_rank: bool) -> Whitening:
    """By QR, but if the designs may have `full_rank`, by Cholesky wherever that is certified.

    The problem has one target, which only says under `Omit.IN_X_OR_Y` which rows are absent.
    The fields of a problem without usable rows, or with data that is not finite, mean nothing.
    """
    features = problem.features
    if full_rank and features and problem.rows and problem.count:
        found, certified = by_cholesky(problem)
        if certified.all():
            pending = torch.empty(0, dtype=torch.int64, device=problem.device)
        else:
            pending = ((found.weight[:, 0, 0] > 0) & ~certified).nonzero()[:, 0]
    else:
        found = GramFactor.empty(problem.count, features, problem.device)
        pending = torch.arange(problem.count if problem.rows else 0, device=problem.device)
        for field in found:
            field.zero_()
    whole = Whitening(*found, found.factor.new_zeros(problem.count, features, features if len(pending) else 0))
    for place, part in problem.select(pending).chunks((features + 1) * max(problem.rows, 8 * features + 8)):
        for field, values in zip(whole, _by_qr(part), strict=True):
            field[pending[place]] = values
    return Whitening(*(field.reshape(*problem.shape, *field.shape[1:]) for field in whole))


def by_cholesky(problem: Problem) -> tuple[GramFactor, Tensor]:
    """The factors and their certificates (b,), which it does not wait for."""
    found, backend = GramFactor.empty(problem.count, problem.features, problem.device), kernels.backend_for(problem)
    pieces = problem.chunks(4 * (problem.features + 2) ** 2)
    verdicts = [backend.solve_gram(part, None, GramFactor(*(t[place] for t in found)))[1] for place, part in pieces]
    return found, verdicts[0] if len(verdicts) == 1 else torch.cat(verdicts)


def of_triangles(
    rows: Triangle, problem: Problem, low_rank: Tensor | None = None, evened: orthogonal.Evened | None = None
) -> Whitening:
    """Of square triangles, without their targets and with the ridge of `problem`, whose data is not read.

    Those that are not of `low_rank` (b,) are simply inverted.
    """
    features = problem.features
    rows = rows._replace(factor=rows.factor[..., :features])
    if problem.penalty.has_ridge:
        rows, evened = orthogonal.penalised(rows, problem.ridges(), features), None
    R, (origin, drift), weight = rows.factor, (t[:, None, :features] for t in rows[1:3]), rows.weight[:, None, None]
    scales = triangles.sum_along(R.abs(), 1)[:, None].addcmul_(origin.abs(), weight.sqrt())  # at least their norms
    whole = Whitening(origin, drift, weight, scales, R, triangles.inverse(R), R[..., :0])
    if features and low_rank is not None and len(some := low_rank.nonzero()[:, 0]):
        even = evened and (lambda: (found := evened()) and triangles.pick(found, some))
        found = _of_any_rank(triangles.pick(rows, some), replace(problem, penalty=NO_PENALTY), even)
        whole = whole._replace(null=torch.zeros_like(R))
        whole.scales[some], whole.inverse[some], whole.null[some] = found.scales, found.inverse, found.null
    return whole


def _by_qr(problem: Problem) -> Whitening:
    return _of_any_rank(triangles.shortest(problem), problem, orthogonal.evened_rows(problem))


def _of_any_rank(rows: Triangle, problem: Problem, even_rows: orthogonal.Evened | None) -> Whitening:
    features, backend = problem.features, kernels.backend_for(problem)
    origin, drift = rows.origin[:, None, :features], rows.drift[:, None, :features]
    R = rows.factor[..., :features]
    if not features:
        return Whitening(origin, drift, rows.weight[:, None, None], origin, R, R, R)
    # In these units the inverse of least norm is as accurate for one column as for another.
    # Powers of two keep the steps in which the columns were rounded.
    scales = column_norms(R)[:, None].hypot(origin * rows.pair_weight.sqrt()[:, None, None])
    scales = power_of_two(scales)
    scales = scales.where(scales > 0, 1.0)

    def in_units(some: Triangle) -> Triangle:
        return some._replace(
            factor=some.factor[..., :features] / scales, origin=some.origin[:, :features] / scales[:, 0]
        )

    scaled, evened = in_units(rows), even_rows and cache(lambda: (found := even_rows()) and in_units(found))
    inverse, rank = orthogonal.pseudo_inverse(scaled, problem, "auto", backend, evened)
    low, null = (rank < features).any(1)[:, None, None], R.new_zeros(())
    if low.any():  # solving for R's own columns is accurate where the product G R would not be
        twice = scaled._replace(factor=scaled.factor.repeat(1, 1, 2))
        kept = orthogonal.solve_triangle(twice, problem, "auto", backend, evened)[0].mT
        null = (torch.eye(features, dtype=R.dtype, device=R.device) - kept).where(low, 0.0)
    R, inverse = (pad(matrix, (0, 0, 0, features - R.shape[1])) for matrix in (R, inverse / scales))
    return Whitening(origin, drift, rows.weight[:, None, None], scales, R, inverse.mT, null)
