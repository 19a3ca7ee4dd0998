"""The rows of some problems, as seen from coordinates in which their Gram matrix and their ridge are both diagonal."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import kernels
from ...problem import Problem, spans
from ...problem.statistics import column_norms
from ...problem.tolerances import DOUBLE_CUTOFF
from .. import eigen, triangles, whitening

# Products with X as it is lose few digits if no column's mean is more than so many times its spread.
MAX_OFF_CENTRE = 100.0
# Coordinates serve badly once a column's variance among the rows that matter is below this share of what they assume.
MIN_SPREAD = 1e-6
# A pass holds about so many numbers for each row and class.
NUMBERS_A_SCORE = 4


class Run(NamedTuple):
    """Some rows. Their scores are (b, C, n), which makes sums over the classes quick."""

    X: Tensor  # (b, n, D), less `Design.shift`
    labels: Tensor  # (b, 1, n), as positions among the classes
    weights: Tensor | None  # (b, 1, n)

    def weighted(self, values: Tensor) -> Tensor:
        """In place."""
        return values if self.weights is None else values.mul_(self.weights)


class Design:
    """A point (b, C, 1 + D) stands for the planes `point @ basis.mT` in the terms [1, x - centre].

    Attributes:
        ridge_shares: (b, 1, 1 + D), the diagonal of the ridge. That of the weighted Gram matrix is 1 less this.
        idle: (b, 1 + D, 1 + D), the projector on the coordinates that change no plane.
        condition: (b,), about that of the weighted X with unit columns, by which the products' rounding grows.
        usable: (b,), whether there are rows, and all of them are finite. The other problems are given no weight.
    """

    def __init__(self, problem: Problem, classes: int, emphasis: Tensor | None = None) -> None:
        """The problem comes from `runs.gather`. The Gram matrix has its weights, or else the `emphasis` (b, N, 1)."""
        self.problem, self.backend, self.ridges = problem, kernels.backend_for(problem), problem.ridges()[:, None, None]
        found = _whiten(problem if emphasis is None else replace(problem, weights=emphasis, cutoff=DOUBLE_CUTOFF))
        labels = problem.y if problem.weights is None else problem.y.where(problem.weights != 0, 0.0)
        totals = found.weight + found.factor.sum((1, 2), True) + labels.sum(1, True)
        self.usable = ((totals + self.ridges).isfinite() & (found.weight > 0))[:, 0, 0]
        self.centre, self.weight, factor, inverse, self.ridges = (
            t.where(self.usable[:, None, None], 0.0)
            for t in (found.origin, found.weight, found.factor, found.inverse, self.ridges)
        )
        shares = torch.zeros_like(self.centre)
        if problem.penalty.has_ridge and problem.features:
            scaled = inverse * self.ridges.sqrt()
            shares, vectors = eigen.eigh(self.backend.matmul(scaled.mT, scaled))
            shares, inverse = shares[:, None].clamp(0.0, 1.0), self.backend.matmul(inverse, vectors)
        self.ridge_shares, self.basis = pad(shares, (1, 0)), pad(inverse, (1, 0, 1, 0))
        self.basis[:, :1, :1] = self.weight.rsqrt().nan_to_num(0.0, 0.0) * problem.intercept
        self.idle = torch.zeros_like(self.basis)
        self.idle[:, 0, 0] = ~self.usable | (not problem.intercept)
        if found.null.numel():
            kept = factor @ inverse
            self.idle[:, 1:, 1:] = torch.eye(problem.features, dtype=kept.dtype, device=kept.device) - kept.mT @ kept
        self.rank = problem.features - self.idle.diagonal(0, 1, 2)[:, 1:].sum(1).round().long()

        width = problem.count * (problem.features + NUMBERS_A_SCORE * classes)
        self._spans = list(spans(problem.rows, width, problem.work_space))
        norms = column_norms(pad(factor, (0, 0, 0, 1)))
        self.condition = (inverse * norms[..., None]).square().sum((1, 2)).add_(1).sqrt_()
        self._squares = norms[:, None].square()
        self._in_place = len(self._spans) > 1 and self._can_read_in_place()
        self.shift = torch.zeros_like(self.centre) if self._in_place else self.centre
        self._kept = self._load(slice(None)) if len(self._spans) == 1 else None

    def runs(self) -> Iterator[Run]:
        return iter([self._kept]) if self._kept else map(self._load, self._spans)

    def moved(self, planes: Tensor, centre: Tensor) -> Tensor:
        """The same planes (b, C, 1 + D), which had another `centre`."""
        return planes + pad(planes[..., 1:] @ (self.centre - centre).mT, (0, self.problem.features))

    def planes(self, point: Tensor) -> Tensor:
        return self.backend.matmul(point, self.basis.mT)

    def scores(self, run: Run, planes: Tensor) -> Tensor:
        """(b, C, n), for planes in the terms [1, x - centre]."""
        level = planes[..., :1].baddbmm(planes[..., 1:], (self.shift - self.centre).mT)
        return self.backend.matmul(planes[..., 1:], run.X.mT).add_(level)

    def sums(self, run: Run, values: Tensor) -> Tensor:
        """The transpose of `scores`: the products (b, C, 1 + D) of `values` (b, C, n) with the terms."""
        total, products = values.sum(2, keepdim=True), self.backend.matmul(values, run.X)
        return torch.cat([total, products.addcmul_(total, self.centre, value=-1) if self._in_place else products], 2)

    def pulled_back(self, sums: Tensor) -> Tensor:
        """The transpose of `planes`."""
        return self.backend.matmul(sums, self.basis)

    def whitened(self, X: Tensor) -> Tensor:
        """Some rows of a run in these coordinates, as (b, 1 + D, n)."""
        return self.backend.matmul(self.basis.mT, pad(X + (self.shift - self.centre), (1, 0), value=1.0).mT)

    def is_skewed(self, emphasis: Tensor) -> Tensor:
        """(b,): whether a column has nearly all of its spread in rows that have lost their `emphasis` (b, N, 1)."""
        sums, squares = torch.zeros_like(self.centre), torch.zeros_like(self.centre)
        for rows, run in zip(self._spans, self.runs(), strict=True):
            X, weights = run.X.double(), emphasis[:, rows].mT
            sums, squares = sums.baddbmm(weights, X), squares.baddbmm(weights, X.square())
        total = emphasis.sum(1, keepdim=True)
        return ((squares - sums.square() / total + self.ridges) / total < MIN_SPREAD * self._squares / self.weight).any(
            (1, 2)
        )

    def _can_read_in_place(self) -> bool:
        """For a problem that has several runs, and so is alone."""
        limits = MAX_OFF_CENTRE**2 * (self._squares / self.weight)[0]
        is_sound = (self.centre.square() <= limits).all() & self.usable.all()
        if (weights := self.problem.weights) is not None:  # absent rows may hold anything
            for rows in self._spans:
                is_sound &= (self.problem.X[0, rows][weights[0, rows, 0] == 0].double().square() <= limits).all()
        return self.problem.count == 1 and bool(is_sound)

    def _load(self, rows: slice) -> Run:
        part = self.problem.row_range(rows)
        used = self.usable[:, None, None] if part.weights is None else self.usable[:, None, None] & (part.weights != 0)
        X = part.X if self._in_place else (part.X - self.centre).masked_fill_(~used, 0.0)
        weights = None if part.weights is None else part.weights.where(used, 0.0).mT
        return Run(X, part.y.where(used, 0.0).long().mT, weights)


def _whiten(problem: Problem) -> whitening.Whitening:
    """With the ridge."""
    problem = replace(problem, y=torch.zeros_like(problem.y))
    if problem.features:
        found, certified = whitening.by_cholesky(problem)
        if certified.all():
            return whitening.Whitening(*found, found.factor[..., :0])
    rows = triangles.of_rows(problem, kernels.backend_for(problem))
    return whitening.of_triangles(rows, problem, torch.ones_like(rows.rows, dtype=torch.bool))
