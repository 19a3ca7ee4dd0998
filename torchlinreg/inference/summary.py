"""The result of `summarize`, and of its kin for groups, windows and streams."""

import math
import numbers
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from ..groups import GroupModel
from ..inputs.axes import Names
from ..inputs.containers import ArrayLike
from ..runtime.extras import require
from ..runtime.host import needs_float64
from ..runtime.transforms import never_compiled
from . import distributions, prediction, table, variances
from .contrasts import in_two_parts, to_contrast, to_restrictions
from .results import Results


class TTest(NamedTuple):
    """Each is (B,) for one contrast and (B, M) for M of them, with a last axis K if `y` had it."""

    effect: Tensor
    stderr: Tensor
    tvalue: Tensor
    pvalue: Tensor


class FTest(NamedTuple):
    """Each is (B,) or (B, K)."""

    fvalue: Tensor  # Wald's statistic over `df`
    pvalue: Tensor
    df: Tensor  # how many of the restrictions are independent


class Summary(Results):
    """Statistics of one fit, or of a batch. `torchlinreg.summarize` returns it.

    The P parameters are the intercept, if there is one, and then the slopes. Results have the
    model's dtype, but p-values are float64: float32 ends at 1e-45.
    """

    @property
    def cov(self) -> str:
        """The name of the kind of standard error, such as "HC3". For the matrix, see `cov_params()`."""
        return self._kind.cov

    @property
    def names(self) -> Names:
        """Of the parameters: "intercept", then a frame's columns or "x0", "x1" and so on."""
        features = self._fit.feature_names or tuple(f"x{j}" for j in range(self._fit._centre.shape[-1]))
        return ("intercept",) * self._kind.intercept + features

    @property
    def params(self) -> Tensor:
        """(B, P) or (B, P, K), like the next three."""
        return self._by_parameter(self._params)

    @property
    def stderr(self) -> Tensor:
        """NaN for a parameter that the data cannot identify, and where it would be only rounding."""
        return self._by_parameter(self._stderr)

    @property
    def tvalues(self) -> Tensor:
        return self._by_parameter(self._params / self._stderr)

    @cached_property
    def pvalues(self) -> Tensor:
        """Two-sided, from Student's t with `df_tests` degrees of freedom."""
        return self._pvalues(self._params / self._stderr)

    @property
    def r2(self) -> Tensor:
        """(B,) or (B, K), like the rest. It is uncentred if there is no intercept, and the columns span no constant."""
        return self._by_fit(self._goodness.r2)

    @property
    def adj_r2(self) -> Tensor:
        return self._by_fit(self._goodness.adj_r2)

    @property
    def residual_std(self) -> Tensor:
        """The estimated standard deviation of the error of a row of weight 1."""
        return self._by_fit(self._goodness.residual_std)

    @property
    def df_resid(self) -> Tensor:
        """The rows used, less the rank and the intercept. Under a ridge, less the trace of the hat matrix."""
        return self._as_count(self._estimates.df_resid)

    @property
    def df_tests(self) -> Tensor:
        """`df_resid`, or for clustered errors the number of clusters less one. It is infinite for normal tests."""
        if self._kind.family != "gaussian":
            return self._by_fit(torch.full_like(self._estimates.df_tests, math.inf))
        return self._as_count(self._estimates.df_tests)

    @property
    def fvalue(self) -> Tensor:
        """Of the test, under `cov`, that all slopes are zero. A constant that the columns span is left out."""
        return self._by_fit(self._goodness.fvalue)

    @property
    @never_compiled
    def f_pvalue(self) -> Tensor:
        return self._fit._like_y(distributions.upper_tail(self._goodness.fvalue, self._goodness.df_model, self._df()))

    @property
    def log_likelihood(self) -> Tensor:
        """At the fit, over the usable rows. For least squares the errors are normal, with the most likely variance."""
        return self._by_fit(self._log_likelihood())

    @property
    def aic(self) -> Tensor:
        """Akaike's criterion. The parameters are counted as the rows less `df_resid`."""
        return self._criterion(2.0)

    @property
    def bic(self) -> Tensor:
        """Schwarz's criterion."""
        return self._criterion(self._fit._counts[..., 1].double().log())

    @never_compiled
    def cov_params(self) -> Tensor:
        """The covariance of the parameters, (B, P, P) or (B, K, P, P). It is NaN wherever a standard error is."""
        matrix = variances.of_parameters(self._estimates, variances.covariance).to(self._dtype)
        return matrix if self._fit._many_targets else matrix.squeeze(-3)

    @never_compiled
    def conf_int(self, level: float = 0.95) -> Tensor:
        """Shaped like `params`, with a last axis for the lower and the upper end."""
        ends = distributions.interval(self._params, self._stderr, self._df(-1), level)
        return (ends.transpose(-3, -2) if self._fit._many_targets else ends.squeeze(-3)).to(self._dtype)

    @never_compiled
    def t_test(self, contrast: ArrayLike, value: float = 0.0) -> TTest:
        """Test whether `contrast @ params` equals `value`.

        Args:
            contrast: (P,), or (M, P) for M separate tests. A name, a dict, a Series, a list of those or a frame's
                columns are matched with `names`, and the parameters that they leave out have the factor 0.
        """
        if not isinstance(value, numbers.Real):
            raise TypeError(f"value must be a number, got {value!r}")
        of, axis = self._estimates, len(self._fit.batch_shape)
        contrast = to_contrast("contrast", contrast, self.names, self._kind.intercept).to(of.params.device)
        start, rows = variances.from_origin(of, *in_two_parts(torch.atleast_2d(contrast)))
        effect, stderr = (
            (of.params[..., None, :] @ rows.mT)[..., 0, :],
            variances.stderr(of, variances.whitened(of, rows)),
        )
        low_digits = int(value) - int(float(value)) if isinstance(value, numbers.Integral) else 0
        tvalue, effect = ((start - float(value) - low_digits) + effect) / stderr, start + effect
        results = *map(self._by_parameter, (effect, stderr, tvalue)), self._pvalues(tvalue)
        return TTest(*(result if contrast.ndim == 2 else result.squeeze(axis) for result in results))

    @never_compiled
    def f_test(self, contrasts: ArrayLike, value: ArrayLike = 0.0) -> FTest:
        """Test whether all of `contrasts @ params` equal `value` at once, by Wald's test under `cov`.

        Args:
            contrasts: as for `t_test`, such as `["x0", "x1"]`. One that follows from the others is not counted.
            value: a number, or (M,).
        """
        restrictions = to_restrictions(contrasts, value, self.names, self._kind.intercept)
        fvalue = variances.joint_test(self._estimates, restrictions) / len(restrictions.rows)
        df = torch.full_like(fvalue, len(restrictions.rows), dtype=torch.int64)
        pvalue = distributions.upper_tail(fvalue, df, self._df())
        return FTest(self._by_fit(fvalue), self._fit._like_y(pvalue), self._fit._like_y(df))

    @never_compiled
    def predict(self, X: ArrayLike, *given: Any, offset: ArrayLike = None, **named: Any) -> prediction.Prediction:
        """The `mean` of y for each row of `X` (B, N, D), with its `stderr` and `conf_int()`.

        It takes `groups` or `lag` as the model's own `predict` does. The `offset` of a logistic or Poisson fit is a
        number or (B, N). Without one it is 0, so that a Poisson mean is the rate.
        """
        if self._kind.family == "gaussian" and offset is not None:
            raise TypeError('offset is only for a summary with family="poisson" or "logistic"; leave it out')
        if self._kind.family != "gaussian" and given and offset is None and not isinstance(self._fit, GroupModel):
            offset, given = given[0], given[1:]
        return prediction.predict(self, X, offset, *given, **named)

    def to_frame(self, level: float = 0.95) -> Any:
        """A DataFrame with a row for each fit, target and parameter. The fits have the labels of the model's frame."""
        pandas = require("pandas", "stats", "to_frame")
        levels = [pandas.Index(self.names, name="parameter", tupleize_cols=False)]
        if self._fit._many_targets:
            levels.insert(0, pandas.Index(self._target_labels(), name="target", tupleize_cols=False))
        if self._fit.batch_shape:
            levels.insert(0, self._fit._frame_index())
        columns = {name: column.cpu().flatten().numpy() for name, column in self._columns(level).items()}
        return pandas.DataFrame(columns, table.product(pandas, levels) if levels[1:] else levels[0])

    @needs_float64
    def __repr__(self) -> str:
        batch, targets = tuple(self._fit.batch_shape), len(self._target_labels())
        total, blocks = math.prod(batch) * targets, []
        shown = range(min(total, table.MAX_FITS))
        if self._has_fit_for_each_row and not isinstance(self._fit, GroupModel):  # the first windows are mostly empty
            shown = range(total - len(shown), total)
        for position in shown:
            *where, target = map(int, np.unravel_index(position, (*batch, targets)))
            index = (*where, target) if self._fit._many_targets else tuple(where)
            one = self[index] if index else self
            facts = {name: getattr(one, name).item() for name in table.FACTS}
            facts |= dict(rows=one._fit.n_rows.item(), log_likelihood=one._goodness.log_likelihood.item())
            facts["chi2"] = facts["fvalue"] * one._goodness.df_model.item()
            columns = {name: column[0].tolist() for name, column in one._columns(0.95).items()}
            blocks.append(table.of_fit(self._title(tuple(where), target), facts, self.names, columns, self._kind))
        return table.of_batch(self._kind, total, blocks)

    @cached_property
    @never_compiled
    def _params(self) -> Tensor:
        params, origin = self._estimates.params, self._estimates.origin
        if not origin.shape[-1]:
            return params
        intercept = params[..., 0] - vecdot(origin[..., 1:], params[..., 1:]) + origin[..., 0]
        return torch.cat([intercept[..., None], params[..., 1:]], -1)

    @cached_property
    @never_compiled
    def _stderr(self) -> Tensor:
        return variances.of_parameters(self._estimates, variances.stderr)

    def _df(self, axis: int | None = None) -> Tensor | None:
        """For `distributions`: (B, K), or with a new `axis`."""
        df = self._estimates.df_tests
        return None if self._kind.family != "gaussian" else df if axis is None else df.unsqueeze(axis)

    @never_compiled
    def _pvalues(self, tvalues: Tensor) -> Tensor:
        return self._fit._like_y(distributions.two_sided(tvalues, self._df(-1)).mT)

    def _log_likelihood(self) -> Tensor:
        if not self._kind.has_likelihood:
            raise ValueError(
                "this summary was saved in an older format, without the sums for a likelihood; summarize the data again"
            )
        return self._goodness.log_likelihood

    def _criterion(self, cost: Tensor | float) -> Tensor:
        return self._by_fit(cost * (self._fit._counts[..., 1] - self._estimates.df_resid) - 2 * self._log_likelihood())

    def _columns(self, level: float) -> dict[str, Tensor]:
        """Each (B, K, P)."""
        columns = self.params, self.stderr, self.tvalues, self.pvalues, *self.conf_int(level).unbind(-1)
        return {
            name: column.mT if self._fit._many_targets else column.unsqueeze(-2)
            for name, column in zip(("estimate", "stderr", "t", "p", "lower", "upper"), columns, strict=True)
        }

    def _title(self, where: tuple[int, ...], target: int) -> list[str]:
        """How the caller would name one fit."""
        if isinstance(self._fit, GroupModel):
            title = [f"group {(self._fit[where] if where else self._fit).labels}"]
        else:
            noun = "entry" if self._has_fit_for_each_row else "problem"
            title = [f"{noun} {where[0] if len(where) == 1 else where}"] if where else []
        return title + [f"target {self._target_labels()[target]}"] * self._fit._many_targets

    def _target_labels(self) -> Any:
        return self._fit.target_names or range(self._estimates.params.shape[-2])

    def _as_count(self, by_target: Tensor) -> Tensor:
        return self._by_fit(by_target) if self._kind.penalised else self._fit._like_y(by_target).long()

    def _by_fit(self, by_target: Tensor) -> Tensor:
        return self._fit._like_y(by_target).to(self._dtype)

    def _by_parameter(self, by_target: Tensor) -> Tensor:
        return self._by_fit(by_target.mT)


torch.serialization.add_safe_globals([Summary])
