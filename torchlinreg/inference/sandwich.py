"""The filling of the sandwich: the covariance of the sum of the rows' scores.

A row's score is its whitened regressors u times its weighted residual, so the bread is the identity.
Each estimator takes the rows of some problems run by run, and keeps only what the next run needs.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from .. import kernels
from ..problem import Problem
from ..problem.tolerances import FULL_LEVERAGE


class Rows(NamedTuple):
    """A run of n rows. A size of 1 stands for b where the problems share their design."""

    problem: Problem
    place: slice  # among all rows
    regressors: Tensor  # (b, P, n), zero in an absent row
    residuals: Tensor  # (b, K, n), likewise
    present: Tensor  # (b, 1, n)

    def scores(self) -> Tensor:
        """(b, K, P, n)"""
        return self.regressors[:, None] * self.residuals[:, :, None]


class Sandwich:
    """HC0, which the others vary."""

    def __init__(self, zeros: Tensor) -> None:
        self.total = zeros  # (b, K, P, P)
        self.blind = torch.zeros_like(zeros[:, :1])  # the sum of u u^T over rows whose error is unseen

    def add(self, rows: Rows) -> None:
        u, (_, targets, size, _) = rows.regressors, self.total.shape
        if targets * len(self.total) <= size * len(u):
            self.total += _gram(rows.scores(), rows.problem)
        else:  # with many targets for each design, all their fillings are one product
            pairs, squares = (u[:, None] * u[:, :, None]).flatten(1, 2).mT, rows.residuals.square()
            self.total += (squares @ (pairs[0] if len(u) == 1 else pairs)).unflatten(-1, (size, size))

    def finish(self, n_rows: Tensor, df_resid: Tensor) -> tuple[Tensor, Tensor]:
        """The filling, and the degrees of freedom (b, K) of the tests that use it."""
        return self.total, df_resid


class Rescaled(Sandwich):
    """HC1"""

    def finish(self, n_rows: Tensor, df_resid: Tensor) -> tuple[Tensor, Tensor]:
        return self.total * (n_rows / df_resid)[..., None, None], df_resid


class Leveraged(Sandwich):
    """HC2 and HC3 divide a residual by a power of 1 - leverage."""

    def __init__(self, zeros: Tensor, power: float) -> None:
        super().__init__(zeros)
        self.power = power

    def add(self, rows: Rows) -> None:
        slack = 1 - vector_norm(rows.regressors, dim=1, keepdim=True).square_()
        unseen = slack < FULL_LEVERAGE
        if unseen.any():
            self.blind += _gram(rows.regressors * unseen, rows.problem)[:, None]
            slack.masked_fill_(unseen, torch.inf)
        super().add(rows._replace(residuals=rows.residuals / slack.pow_(self.power)))


class Clustered(Sandwich):
    """The scores of a cluster are added up first. Only clusters with a usable row count."""

    def __init__(self, zeros: Tensor, codes: Tensor, size: int) -> None:
        super().__init__(zeros)
        self.codes = codes  # (B, N, 1), from 0 to size - 1, or -1 for a missing label
        self.sums = zeros.new_zeros(len(zeros), size + 1, zeros.shape[1] * zeros.shape[2] + 1)

    def add(self, rows: Rows) -> None:
        codes = rows.problem.take(self.codes[..., rows.place, :])[..., 0].long()
        lines = torch.cat([rows.scores().flatten(1, 2), rows.present.expand(len(self.sums), -1, -1)], 1)
        problems = torch.arange(len(self.sums), device=codes.device)[:, None]
        # Unlike index_add_, this adds in the same order every time, also on CUDA.
        self.sums.index_put_((problems, codes), lines.mT, accumulate=True)

    def finish(self, n_rows: Tensor, df_resid: Tensor) -> tuple[Tensor, Tensor]:
        if self.sums[:, -1, -1].any():
            raise ValueError("clusters has a missing label in a row that is used; label the row, or give it weight 0")
        count = self.sums[..., -1].count_nonzero(1)[:, None].to(df_resid)
        sums = self.sums[..., :-1].mT.unflatten(1, self.total.shape[1:3])
        correction = count / (count - 1) * (n_rows - 1) / df_resid
        return sums @ sums.mT * correction[..., None, None], (count - 1).clamp(min=0).expand_as(df_resid)


class Autocorrelated(Sandwich):
    """Newey and West's estimator. Absent rows leave no gap: their neighbours are one lag apart."""

    def __init__(self, zeros: Tensor, lags: int) -> None:
        super().__init__(zeros)
        self.lags, self.tail = lags, zeros[..., :0]

    def add(self, rows: Rows) -> None:
        series = torch.cat([self.tail, rows.scores()], -1)
        if rows.problem.is_weighted:
            # In front of the others, the zeros of the absent rows change nothing.
            order = pad(rows.present, (self.tail.shape[-1], 0), value=True).byte().argsort(dim=-1, stable=True)
            series = series.take_along_dim(order[:, None], -1)
        self.total += self._bartlett(series, rows.problem)
        if self.tail.shape[-1]:
            self.total -= self._bartlett(self.tail, rows.problem)
        self.tail = series[..., max(0, series.shape[-1] - self.lags) :]

    def _bartlett(self, series: Tensor, problem: Problem) -> Tensor:
        """Two rows j apart share lags + 1 - j windows of lags + 1 rows, which is Bartlett's weight."""
        window = self.lags + 1
        running = pad(series, (window, self.lags)).cumsum_(-1)
        return _gram(running[..., window:] - running[..., :-window], problem) / window


def _gram(lines: Tensor, problem: Problem) -> Tensor:
    flat = lines.flatten(0, -3)
    return kernels.backend_for(problem).matmul(flat, flat.mT).unflatten(0, lines.shape[:-2])
