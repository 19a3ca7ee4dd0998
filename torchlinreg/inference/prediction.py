"""Predictions with their standard errors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..glm.offsets import to_offset
from ..inputs import origins
from ..inputs.containers import ArrayLike
from ..problem import Problem, spans
from ..runtime.host import KeptOnHost
from . import distributions, variances
from .records import Estimates, each
from .results import Results


class Prediction(KeptOnHost):
    """What `Summary.predict` returns. Its results are (B, N) or (B, N, K)."""

    def __init__(
        self, scores: Tensor, stderr: Tensor, df: Tensor | None, residual_std: Tensor, family: str, dtype: torch.dtype
    ) -> None:
        self._scores, self._stderr, self._df, self._residual_std = scores, stderr, df, residual_std
        self._family, self._dtype = family, dtype

    @property
    def mean(self) -> Tensor:
        """The expected y: for a logistic fit the chance of the positive label, and for a Poisson fit the mean count."""
        return self._through_link(self._scores)

    @property
    def stderr(self) -> Tensor:
        """That of the `mean`. NaN for a row that the fitted ones do not span."""
        stderr, scores = self._stderr, self._scores
        if self._family != "gaussian":  # times the derivative of the mean
            stderr = stderr * (scores.exp() if self._family == "poisson" else scores.sigmoid() * (-scores).sigmoid())
        return stderr.to(self._dtype)

    def conf_int(self, level: float = 0.95, observation: bool = False) -> Tensor:
        """The interval of the `mean`, with a last axis for its two ends.

        With `observation`, that of y itself in a new row of weight 1.
        """
        if observation and self._family != "gaussian":
            raise ValueError(f'observation=True adds normal noise, which family="{self._family}" lacks; leave it out')
        stderr = self._stderr.hypot(self._residual_std) if observation else self._stderr
        return self._through_link(distributions.interval(self._scores, stderr, self._df, level))

    def __repr__(self) -> str:
        return f"Prediction(\n  mean={self.mean!r},\n  stderr={self.stderr!r}\n)"

    def _through_link(self, scores: Tensor) -> Tensor:
        inverse = dict(logistic=torch.sigmoid, poisson=torch.exp).get(self._family)
        return (inverse(scores) if inverse else scores).to(self._dtype)


@torch.no_grad()
def predict(results: Results, X: ArrayLike, offset: ArrayLike, *given: Any, **named: Any) -> Prediction:
    """The other arguments are those of the model's own `predict`."""
    model, of, family = results._planes, results._estimates, results._kind.family
    scores = model._by_target(model.predict(X, *given, **named)).double()
    X, offset = model._aligned(X=X, offset=offset)
    design = model._problem(X)
    if offset is not None:
        scores = scores + to_offset(offset, design)[1]
    std = results._goodness.residual_std

    if results._has_fit_for_each_row:
        fits = results._numbered.predict(X, *given, **named).nan_to_num(0.0, 0.0, 0.0).long()
        of, std = each(lambda part: part.flatten(0, of.scale.ndim - 2), (of, std))
        stderr, df, std = _stderr(of, design, scores.shape, fits), of.df_tests[fits], std[fits]
    else:
        stderr, df, std = _stderr(of, design, scores.shape, None), of.df_tests.unsqueeze(-2), std.unsqueeze(-2)
    scores, stderr, df, std = map(model._like_y, (scores, stderr.masked_fill_(~scores.isfinite(), torch.nan), df, std))
    dtype = torch.promote_types(design.dtype, results._dtype)
    return Prediction(scores, stderr, df if family == "gaussian" else None, std, family, dtype)


def _stderr(of: Estimates, design: Problem, shape: torch.Size, fits: Tensor | None) -> Tensor:
    """(B, N, K). With `fits` (B, N), each row has its own in the flat batch `of`."""
    out, terms, integers = of.scale.new_empty(shape), of.params.shape[-1], origins.large_integers(design)[0]
    first = terms - design.features
    numbers_each = variances.COPIES * shape[:-2].numel() * shape[-1] * terms * (1 if fits is None else terms)
    for run in spans(design.rows, numbers_each, design.work_space):
        rows = pad(design.X[..., run, :].double(), (first, 0), value=1.0)
        low = (
            pad(integers.remainders.reshape(design.X.shape)[..., run, :], (first, 0))
            if integers
            else rows.new_zeros(1, 1)
        )
        if fits is None:
            own, rows, low = of, rows.unsqueeze(-3), low.unsqueeze(-3)
        else:
            own, rows, low = (
                Estimates(*(part[fits[..., run]] for part in of)),
                rows[..., None, None, :],
                low[..., None, None, :],
            )
        found = variances.stderr(own, variances.whitened(own, variances.from_origin(own, rows, low)[1]))
        out[..., run, :] = found.mT if fits is None else found[..., 0]
    return out
