"""The rows of some problems as cross-validation reads them: summarised for training, or held out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...kernels import portable
from ...problem import Omit, Problem, spans
from ...problem.penalty import NO_PENALTY
from ...problem.solution import UNSETTLED, Solution
from ...problem.tolerances import DOUBLE_CUTOFF, RANGE
from ...problem.triangle import Triangle, merge, triangulate
from .. import triangles
from . import spectrum

Rows = slice | Tensor
# Past this width, runs stop getting shorter: merging their triangles would cost more than reading them.
MAX_WIDTH = 1024
# The relative error allowed in held-out predictions: a fit's own in float64, and far below y's rounding in float32.
FILTER_SLACK = {torch.float32: 1e-9, torch.float64: 1e-13}


class Summary(NamedTuple):
    """Training rows. Only the design goes through QR, which would be slow for thousands of targets."""

    design: Triangle  # with no targets; where there is a `gram`, its factor has no rows
    gram: Tensor | None  # (b, D, D), the centred, weighted products of the columns
    y_mean: Tensor  # (b, 1, K), above the table's base
    cross: Tensor  # (b, D, K), the centred, weighted products of X and y


class Trained(NamedTuple):
    summary: Summary
    spectrum: spectrum.Spectrum
    coef: Tensor  # (b, r, K), in its basis and before its filters


class Table:
    """A chunk of problems, with one batch dimension and with all absent rows marked in the weights.

    Unless it is `careful` it decomposes Gram matrices, and what those cannot certify is NaN.
    """

    def __init__(self, problem: Problem, ridges: Tensor, careful: bool) -> None:
        self.ridges, self.careful, self.backend, self.noise = ridges, careful, kernels.backend_for(problem), 0.0
        X, self.y = (_own(problem, t) for t in (problem.X, problem.y))
        weights = None
        if problem.is_weighted:
            watched = problem if problem.omit is Omit.IN_X_OR_Y else problem.with_targets(problem.y[..., :0])
            weights = torch.cat([part.load()[1] for part in watched.row_chunks()], 1)
        self.design = replace(
            problem, X=X, y=X[..., :0], targets=0, weights=weights, penalty=NO_PENALTY, batch=(problem.count,),
            omit=Omit.NOWHERE, index=None,
        )  # fmt: skip
        heaviest = self.y[:, :1] if weights is None else self.y.take_along_dim(weights.argmax(1, keepdim=True), 1)
        self.base = heaviest.double() if problem.intercept else torch.zeros_like(heaviest, dtype=torch.float64)
        self.held_out_errors = partial(self.backend.held_out_errors, slack=FILTER_SLACK[problem.dtype])
        self.multiply = self.backend.matmul

    def centred_columns(self) -> Iterator[tuple[Triangle, Tensor]]:
        """`portable.centred_rows` of a wide design, in runs of its columns."""
        for run in spans(self.design.features, min(self.design.rows, MAX_WIDTH), self.design.work_space):
            yield portable.centred_rows(replace(self.design, X=self.design.X[..., run], features=run.stop - run.start))

    def rotate(self) -> None:
        """Replace a wide design by N columns with the same products of rows, which no ridge can tell apart."""
        design, factor = self.design, self.base.new_zeros(self.design.count, 0, self.design.rows)
        for centred, weights in self.centred_columns():
            columns = (centred.factor / weights.sqrt()[..., None]).where(weights[..., None] != 0, 0.0).mT
            factor = triangulate(torch.cat([factor, columns], 1), design.rows)
        self.design = replace(design, X=factor.mT, features=design.rows, cutoff=DOUBLE_CUTOFF)
        self.noise = DOUBLE_CUTOFF * (factor * weights.sqrt()[:, None]).norm().item()

    def pieces(self, rows: Rows) -> list[Rows]:
        """`rows` in runs that fit into the work space."""
        features, length = self.design.features, rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        runs = spans(length, self.design.count * (min(features, MAX_WIDTH) + len(self.ridges)), self.design.work_space)
        if isinstance(rows, slice):
            return [slice(rows.start + run.start, rows.start + run.stop) for run in runs]
        return [rows[run] for run in runs]

    def part(self, rows: Rows) -> Problem:
        X, weights = self.design.X[:, rows], self.design.weights
        weights = None if weights is None else weights[:, rows]
        return replace(self.design, X=X, y=X[..., :0], weights=weights, rows=X.shape[1])

    def targets(self, rows: Rows, part: Problem) -> Iterator[tuple[slice, Tensor]]:
        """Runs of targets above the base, with absent rows zeroed. Each run overwrites the last."""
        runs, lines = list(spans(self.y.shape[2], part.count * part.rows, part.work_space)), part.count * part.rows
        space = self.base.new_empty(lines * runs[0].stop)
        for run in runs:
            y = space[: lines * (run.stop - run.start)].view(part.count, part.rows, -1)
            y.copy_(self.y[:, rows, run]).sub_(self.base[..., run])
            yield run, y if part.weights is None else y.masked_fill_(part.weights == 0, 0.0)

    def summarise(self, pieces: Sequence[Rows], without: Tensor | None = None) -> Summary:
        """`without` (b,) is a row to leave out; it needs slices."""
        if len(pieces) > 1:
            half = len(pieces) // 2
            return join([self.summarise(pieces[:half], without), self.summarise(pieces[half:], without)])
        rows, part = pieces[0], self.part(pieces[0])
        if without is not None and isinstance(rows, slice):
            kept = (torch.arange(rows.start, rows.stop, device=without.device) != without[:, None])[..., None]
            part.weights = kept if part.weights is None else part.weights * kept
        centred, weights = portable.centred_rows(part)
        if self.careful:
            design, gram = triangles.shortest(part), None
        else:
            design = centred._replace(factor=centred.factor[:, :0].clone())
            gram = self.multiply(centred.factor.mT, centred.factor)
        shares = (weights / centred.weight[:, None]).where(weights != 0, 0.0) * part.intercept
        left = torch.cat([shares[..., None], centred.factor.mul_(weights.sqrt()[..., None])], 2).mT
        products = left.new_empty(*left.shape[:2], self.y.shape[2])
        for run, y in self.targets(rows, part):
            products[..., run] = self.multiply(left, y)
        return Summary(design, gram, products[:, :1], products[:, 1:])

    def train(self, summary: Summary) -> Trained:
        if summary.gram is None:
            decomposed = spectrum.of_factor(summary.design, self.ridges, self.design.cutoff, self.noise)[0]
        else:
            decomposed = spectrum.of_products(summary.gram, summary.design, self.ridges, self.design)
        return Trained(summary, decomposed, self.multiply(decomposed.basis.mT, summary.cross))

    def solution(self, problem: Problem, trained: Trained, best: Tensor) -> Solution:
        """A single problem's fit with ridge best[k] for target k, UNSETTLED where that is not certified."""
        (design, _, y_mean, cross), decomposed = trained.summary, trained.spectrum
        coef = self.multiply(decomposed.basis, decomposed.filters.mT[..., best] * trained.coef).mT
        size = cross.abs().amax(1)  # products this small may have underflowed
        certified = spectrum.certify(decomposed, self.ridges, problem)[:, best] & (size > 1 / RANGE)
        level = self.base + y_mean
        offset = ((self.base - level) + y_mean)[:, 0] - (coef * design.drift[:, None]).sum(-1)
        rank = torch.where(certified & offset.isfinite(), problem.features, UNSETTLED)
        return Solution.through(problem, coef, torch.cat([design.origin, level[:, 0]], 1), offset, rank, design.rows)

    def scores(self, rows: Rows, trained: Trained) -> tuple[Tensor, Tensor]:
        """The rows in the trained basis (b, n, r), and their weights (b, 1, n)."""
        (X, weights), design = self.part(rows).load(), trained.summary.design
        X = X.sub_(design.origin[:, None]).sub_(design.drift[:, None]).masked_fill_(weights == 0, 0.0)
        return self.multiply(X, trained.spectrum.basis), weights.mT

    def errors(self, rows: Rows, trained: Trained, scores: Tensor, gains: Tensor) -> Tensor:
        """(b, A, K): the sums of the squared residuals, each residual times its gain (b, A or 1, n)."""
        y_mean, filters = trained.summary.y_mean, trained.spectrum.filters
        gains, errors = gains.expand(-1, len(self.ridges), -1), y_mean.new_empty(*filters.shape[:2], y_mean.shape[2])
        for run, y in self.targets(rows, self.part(rows)):
            y -= y_mean[..., run]
            errors[..., run] = self.held_out_errors(scores, y, trained.coef[..., run], filters, gains)
        untrained = (trained.summary.design.rows == 0) & (gains != 0).any(2).any(1)
        return errors.masked_fill_(untrained[:, None, None], math.nan)


def join(parts: Sequence[Summary]) -> Summary:
    if len(parts) == 1:
        return parts[0]
    count, features, _ = parts[0].cross.shape
    designs, grams = [part.design for part in parts], [part.gram for part in parts if part.gram is not None]
    if grams:
        design = merge(designs, count, features, lambda between, _: between)
        gram, design = sum(grams, design.factor.mT @ design.factor), design._replace(factor=design.factor[:, :0])
    else:
        gram, design = None, triangles.merged(designs, features)
    weights = torch.stack([part.design.weight for part in parts], 1)[..., None]
    y_means = torch.cat([part.y_mean for part in parts], 1)
    y_mean = (weights / design.weight[:, None, None]).where(weights != 0, 0.0).mT @ y_means
    gaps = torch.stack([(part.design.origin - design.origin) + (part.design.drift - design.drift) for part in parts], 1)
    cross = (gaps * weights).mT @ (y_means - y_mean)
    for part in parts:
        cross += part.cross
    return Summary(design, gram, y_mean, cross)


def _own(problem: Problem, tensor: Tensor) -> Tensor:
    """(b, m, n). A single problem may be large, and stays where and as it is."""
    return problem.take(tensor).expand(problem.count, -1, -1) if problem.count > 1 else problem.only(tensor)
