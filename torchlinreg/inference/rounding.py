"""Tell residuals from rounding.

A fit's noise is the residual standard deviation that rounding alone may cause. Residuals up to it say nothing about
the errors. A bound that reads no rows clears nearly every fit, and the noise of the others is measured.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import threshold

from ..problem import Problem
from ..problem.solution import Solution
from ..problem.statistics import HIGH_LEVERAGE, column_norms
from ..problem.tolerances import EPS32, EPS64
from ..solvers import triangles
from ..solvers.whitening import Whitening
from .leverage import whitened_runs

# A target may be off by this many eps. That covers a constant with two steps of rounding, but not ten steps.
TARGET_EPS = 1.4
# The solver's own error in each slope's term, as a share of that term's norm over all the rows.
SOLVER_ERROR = 8 * EPS64
# Unless the residuals are this far above the bound, it is too coarse to judge a robust variance by.
MARGIN = 8

# From some problems of a batch, the sizes (b, D + K) of their columns, as `sizes_of_rows` has them.
Sizes = Callable[[Problem], Tensor]


class Rounding(NamedTuple):
    """The relative error of each column's numbers. It is on the host."""

    x: Tensor  # (1, D)
    y: Tensor  # (B, 1, K), with size 1 along B
    most: float  # the largest of x and the largest of y, added up

    @staticmethod
    def of(problem: Problem, eps: Sequence[float]) -> "Rounding":
        """`eps` is that of the dtypes of the D + K columns."""
        x, y = np.split(np.array(eps, np.float64), [problem.features])
        # Besides X itself, the sum that made an exact y of it was rounded, in float32 at worst.
        x, y = (x + x.clip(max=EPS32) * math.sqrt(problem.features + 1)) / 3, TARGET_EPS * y
        most = float(x.max(initial=0) + y.max(initial=0))
        return Rounding(torch.from_numpy(x[None]), torch.from_numpy(y[(None,) * (len(problem.batch) + 1)]), most)

    def target_by_target(self) -> "Rounding":
        return self._replace(y=self.y.mT.unsqueeze(-1))

    def some_targets(self, which: Tensor) -> "Rounding":
        return self._replace(y=self.y[..., which.cpu()])

    def of_ones(self) -> "Rounding":
        """For a target of ones, which is exact."""
        return self._replace(y=self.x.new_zeros(1, 1))


class Residuals(NamedTuple):
    """Each is float64 (B, K)."""

    norm: Tensor  # weighted
    df: Tensor
    std: Tensor  # NaN without a degree of freedom, like the noise
    noise: Tensor

    @property
    def are_doubtful(self) -> Tensor:
        return self.std <= MARGIN * self.noise

    @property
    def are_noise(self) -> Tensor:
        return self.std <= self.noise


def bounded(
    problem: Problem, solution: Solution, design: Whitening, norm: Tensor, rounding: Rounding, df: Tensor | None = None
) -> Residuals:
    """The residuals of this weighted `norm`, with a bound in place of their noise. Only a ridge needs to give `df`."""
    if df is None:
        rank, rows = solution.counts.unbind(-1)
        df = torch.sub(rows, rank, out=torch.empty_like(norm)).sub_(int(problem.intercept)).clamp_(min=0)
    per_df = threshold(df, 0.0, math.nan).rsqrt_()
    size = triangles.dots(solution.coef.abs(), design.scales)[..., 0]
    if problem.intercept:
        size.addcmul_(solution.level[..., 0].abs(), design.weight[..., 0].sqrt())
    noise = (size * SOLVER_ERROR).addcmul_(size, per_df, value=rounding.most)
    return Residuals(norm, df, norm * per_df, noise)


def measured(
    problem: Problem, solution: Solution, design: Whitening, residuals: Residuals, rounding: Rounding, sizes: Sizes
) -> Residuals:
    """The same with the noise itself, wherever the bound leaves a doubt."""
    noise = residuals.noise.reshape(problem.count, problem.targets).clone()
    doubtful = residuals.are_doubtful.reshape_as(noise).any(1).nonzero()[:, 0]
    numbers_each = (problem.features + problem.targets + 1) * (problem.features + 1 + 4 * problem.rows)
    for place, part in problem.select(doubtful).chunks(numbers_each):
        coef, df, std = (part.take(t) for t in (solution.coef, residuals.df[..., None], residuals.std[..., None]))
        found = SOLVER_ERROR * (coef.abs() * norms(part.take(design.factor))[:, None]).sum(-1)
        if (is_open := std[..., 0] > found).any():
            x, y = sizes(part)[:, None].tensor_split([problem.features], 2)
            terms = torch.cat([coef * x * part.take(rounding.x), (y * part.take(rounding.y)).mT], -1)
            found += (norms(terms.mT) / df[..., 0].sqrt()).where(is_open, 0.0)
        noise[doubtful[place]] = found
    return residuals._replace(noise=noise.view_as(residuals.noise))


def sizes_of_rows(design: Whitening, part: Problem) -> Tensor:
    """(b, D + K): the weighted norms of the columns, as far as their rounding reaches the residuals.

    The fit follows a row by its leverage, so that of a very heavy row does not. Dummies are not rounded.
    """
    sizes = design.weight.new_zeros(part.count, part.features + part.targets)
    for _, data, weights, u in whitened_runs(part, design):
        X, slack = data[..., : part.features], 1 - u.square_().sum(-1, keepdim=True)
        X.masked_fill_(X == 1, 0.0)
        sizes = sizes.hypot(column_norms(data.mul_(weights.sqrt() * threshold(slack, 1 - HIGH_LEVERAGE, 0.0).sqrt())))
    return sizes


def norms(matrix: Tensor) -> Tensor:
    """`column_norms`, also of an empty matrix."""
    return column_norms(matrix) if matrix.numel() else matrix.sum(1)
