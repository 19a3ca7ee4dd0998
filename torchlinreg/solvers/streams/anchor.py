"""Fit again after a few more rows, in O(D²) and without a new factor.

An earlier fit is the anchor. In the coordinates that whiten its design, the new rows are U and their residuals e.
The parameters then move by the u that minimises |u|² + |U u - e|², which is Uᵀ (I + U Uᵀ)⁻¹ e.
The anchor is always made from the stream itself, so rounding does not pile up.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.solution import Solution
from ...problem.triangle import Triangle, through_mean
from .. import triangles
from ..closed_form import orthogonal
from .stream import inverse_if_determined

# With fewer features a new factor costs no more than the calls here.
MIN_FEATURES = 64
# An anchor serves for so many new rows, and is made after a piece of up to so many.
MAX_ROWS, MAX_PIECE_ROWS = 128, 32
# A bound on |U|², and so on the condition of I + U Uᵀ and on the growth of the columns' squared norms.
MAX_GROWTH = 256.0


class Anchor(NamedTuple):
    """It never changes."""

    settings: tuple[Tensor | float, float]  # the ridge and the cut-off
    rows: Triangle  # with the ridge. Its count is that of the data's rows, the new ones too.
    inverse: Tensor | None  # (b, D, D). None without a safe full rank: then it only counts the rows until the next try.
    coef: Tensor  # (b, D, K)
    terms: Tensor  # (b, m, P), which is U
    residuals: Tensor  # (b, m, K)
    seen: int = 0  # m
    scale: float = 1.0  # what the weights of its own rows have been multiplied by since

    @staticmethod
    def of(total: Triangle, problem: Problem) -> "Anchor":
        features, (count, targets) = problem.features, total.residual.shape
        rows = total if problem.intercept else triangles.about_zero(total, features)
        if problem.penalty.has_ridge:
            rows = orthogonal.penalised(rows, problem.ridges(), features)._replace(rows=total.rows)
        (R, coef), inverse = rows.factor.tensor_split([features], 2), None
        if coef.isfinite().all() and (rows.weight > 0).all():
            inverse = inverse_if_determined(rows, problem, (1 + MAX_GROWTH) ** 0.5)
        coef = coef if inverse is None else torch.linalg.solve_triangular(R, coef, upper=True)
        terms, residuals = (R.new_empty(count, 0, n) for n in (features + problem.intercept, targets))
        return Anchor((problem.penalty.ridge, problem.cutoff), rows, inverse, coef, terms, residuals)

    def serves(self, problem: Problem) -> bool:
        return self.settings == (problem.penalty.ridge, problem.cutoff)

    def decayed(self, factor: float) -> "Anchor | None":
        """Against a ridge the weights themselves count, and not only their ratios."""
        return None if self.settings[0] else self._replace(scale=self.scale * factor)

    def with_rows(self, piece: Problem) -> "Anchor | None":
        """None if the new rows are too many, too far out, or not finite."""
        rows, seen = self.rows, self.seen + piece.rows
        if seen > MAX_ROWS or self.inverse is None:
            return None if seen > MAX_ROWS else self._replace(seen=seen)
        data, weights = piece.load()
        roots = (weights / self.scale).sqrt_()
        X, y = data.sub_(rows.origin[:, None]).sub_(rows.drift[:, None]).mul_(roots).tensor_split([piece.features], 2)
        terms = torch.cat([X @ self.inverse] + [roots / rows.weight.sqrt()[:, None, None]] * piece.intercept, 2)
        terms, residuals = torch.cat([self.terms, terms], 1), y.baddbmm(X, self.coef, alpha=-1)
        if not (terms.square().sum((1, 2)) + 0 * residuals.sum((1, 2)) <= MAX_GROWTH).all():
            return None
        return self._replace(
            rows=rows._replace(rows=rows.rows + weights.count_nonzero(1)[:, 0]),
            terms=terms, residuals=torch.cat([self.residuals, residuals], 1), seen=seen,
        )  # fmt: skip

    def solution(self, problem: Problem) -> Solution:
        assert self.inverse is not None
        rows, features, products = self.rows, problem.features, self.terms @ self.terms.mT
        products.diagonal(0, 1, 2).add_(1)
        move = self.terms.mT @ torch.cholesky_solve(self.residuals, torch.linalg.cholesky_ex(products)[0])
        if problem.intercept:
            drift = rows.drift.clone()
            drift[:, features:] += move[:, features] / rows.weight.sqrt()[:, None]
            rows = rows._replace(drift=drift)
        coef = self.coef.baddbmm(self.inverse, move[:, :features]).mT
        return through_mean(rows, problem, coef, rows.rows.new_full(coef.shape[:2], features)).reshaped(*problem.batch)


def can_anchor(problem: Problem) -> bool:
    """On a GPU each piece would cost a wait."""
    penalty, features = problem.penalty, problem.features
    has_room = problem.count == 1 or 0 < problem.count * features * (features + MAX_ROWS) <= problem.work_space
    return features >= MIN_FEATURES and has_room and penalty.is_plain and not (penalty.tensors or problem.on_gpu)
