"""The result of `summarize`."""

import math
import numbers
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import pad

from ..inputs.axes import Axis, Names
from ..inputs.columns import remainders
from ..inputs.containers import ArrayLike
from ..model import LinearModel
from ..model.storage import FORMAT_VERSION, check_format
from ..runtime.extras import require
from ..runtime.transforms import never_compiled
from . import table
from .contrasts import to_contrast
from .statistics import Estimates, Goodness

# However uncertain a contrast is, no more than this share of it may lie in the null space.
MAX_LEAK = 1e-2
# A contrast depends on a row of leverage 1 if the row has this share of its classical variance.
BLIND_SHARE = 1e-12
# The fields that a stored summary has under another name.
STORED_NAMES = {"meat": "filling"}


class TTest(NamedTuple):
    """Each is (B,) for one contrast and (B, M) for M of them, with a last axis K if `y` had it."""

    effect: Tensor
    stderr: Tensor
    tvalue: Tensor
    pvalue: Tensor


class Summary:
    """Statistics of one fit, or of a batch. `torchlinreg.summarize` returns it.

    The P parameters are the intercept, if there is one, and then the slopes. Results have the
    model's dtype, but p-values are float64: float32 ends at 1e-45.

    Attributes:
        cov: the kind of standard error.
    """

    def __init__(
        self, fit: LinearModel, dtype: torch.dtype, estimates: Estimates, goodness: Callable[[], Goodness], cov: str,
        intercept: bool,
    ) -> None:  # fmt: skip
        self._fit, self._dtype, self.cov = fit, dtype, cov
        self._estimates, self._find_goodness, self._intercept = estimates, goodness, intercept

    @cached_property
    @never_compiled
    def model(self) -> LinearModel:
        """The fit."""
        return self._fit if self._fit.coef.dtype is self._dtype else self._fit.to(self._dtype)

    @property
    def names(self) -> Names:
        """Of the parameters: "intercept", then a frame's columns or "x0", "x1" and so on."""
        features = self._estimates.params.shape[-1] - self._intercept
        return ("intercept",) * self._intercept + (self._fit.feature_names or tuple(f"x{j}" for j in range(features)))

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
        """The rows used, less the rank and the intercept."""
        return self._fit._like_y(self._estimates.df_resid).long()

    @property
    def df_tests(self) -> Tensor:
        """`df_resid`, or for clustered errors the number of clusters less one."""
        return self._fit._like_y(self._estimates.df_tests).long()

    @property
    def fvalue(self) -> Tensor:
        """Of the test, under `cov`, that all slopes are zero. A constant that the columns span is left out."""
        return self._by_fit(self._goodness.fvalue)

    @property
    @never_compiled
    def f_pvalue(self) -> Tensor:
        parts = self._goodness.df_model, self._estimates.df_tests, self._goodness.fvalue
        tail = _special().fdtrc(*(part.numpy(force=True) for part in parts))
        return self._fit._like_y(torch.as_tensor(tail, device=parts[0].device))

    @never_compiled
    def conf_int(self, level: float = 0.95) -> Tensor:
        """Shaped like `params`, with a last axis for the lower and the upper end."""
        if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
            raise ValueError(f"level must be a number between 0 and 1, such as 0.95; got {level!r}")
        distinct, which = np.unique(self._estimates.df_tests.numpy(force=True), return_inverse=True)
        quantiles = _special().stdtrit(distinct, (1 - level) / 2)[which, None, None] * (1, -1)
        params = self._params[..., None]
        ends = params.addcmul(self._stderr[..., None], torch.as_tensor(quantiles, device=params.device))
        return (ends.transpose(-3, -2) if self._fit._many_targets else ends.squeeze(-3)).to(self._dtype)

    @never_compiled
    def t_test(self, contrast: ArrayLike, value: float = 0.0) -> TTest:
        """Test whether `contrast @ params` equals `value`.

        Args:
            contrast: (P,), or (M, P) for M separate tests. A dict, a Series or a frame's columns
                are matched with `names`, and the parameters that they leave out have the factor 0.
        """
        if not isinstance(value, numbers.Real):
            raise TypeError(f"value must be a number, got {value!r}")
        contrast = to_contrast(contrast, self.names, self._intercept).to(self._estimates.params.device)
        start, effect, stderr = self._contrasts(torch.atleast_2d(contrast))
        low_digits = int(value) - int(float(value)) if isinstance(value, numbers.Integral) else 0
        tvalue, effect = ((start - float(value) - low_digits) + effect) / stderr, start + effect
        results = *map(self._by_parameter, (effect, stderr, tvalue)), self._pvalues(tvalue)
        axis = len(self._fit.batch_shape)
        return TTest(*(result if contrast.ndim == 2 else result.squeeze(axis) for result in results))

    def to_frame(self, level: float = 0.95) -> Any:
        """A DataFrame with a row for each problem, target and parameter."""
        pandas = require("pandas", "stats", "to_frame")
        batch = self._fit.batch_shape
        levels: dict[str, Any] = {
            "problem" if len(batch) == 1 else f"problem_{axis}": range(size) for axis, size in enumerate(batch)
        }
        if self._fit._many_targets:
            levels["target"] = self._target_labels()
        names = pandas.Index(self.names, name="parameter", tupleize_cols=False)
        index = pandas.MultiIndex.from_product([*levels.values(), names], names=[*levels, names.name])
        columns = {name: column.cpu().flatten().numpy() for name, column in self._columns(level).items()}
        return pandas.DataFrame(columns, index if levels else names)

    def __getitem__(self, index: Any) -> "Summary":
        """Some of the batch, indexed as the model is."""
        model, batch = self.model[index], self._fit.batch_shape
        axes = (torch.arange(size, device=model.coef.device) for size in batch)
        chosen = tuple(grid[index] for grid in torch.meshgrid(*axes, indexing="ij"))
        estimates = Estimates(*(part[chosen] for part in self._estimates))
        goodness = Goodness(*(part[chosen] for part in self._goodness))
        return Summary(model, self._dtype, estimates, lambda: goodness, self.cov, self._intercept)

    def __repr__(self) -> str:
        batch, targets = tuple(self._fit.batch_shape), self._target_labels()
        total, blocks = math.prod(batch) * len(targets), []
        for position in range(min(total, table.MAX_FITS)):
            *where, target = map(int, np.unravel_index(position, (*batch, len(targets))))
            one = self[tuple(where)] if batch else self
            title = [f"problem {where[0] if len(where) == 1 else tuple(where)}"] if batch else []
            title += [f"target {targets[target]}"] * self._fit._many_targets
            facts = one.model.n_rows, one.df_resid, one.residual_std, one.r2, one.adj_r2, one.fvalue, one.f_pvalue
            columns = {name: column[target].tolist() for name, column in one._columns(0.95).items()}
            blocks.append(table.of_fit(title, [fact.flatten()[target].item() for fact in facts], self.names, columns))
        return table.of_batch(self.cov, total, blocks)

    def __getstate__(self) -> dict[str, Any]:
        parts, null = self._estimates._asdict() | self._goodness._asdict(), self._estimates.null
        parts["null"] = pad(null, (0, null.shape[-2] - self._intercept - null.shape[-1]))
        estimates = {STORED_NAMES.get(name, name): part.clone() for name, part in parts.items()}
        settings = dict(format_version=FORMAT_VERSION, cov=self.cov, intercept=self._intercept)
        return settings | dict(model=self.model, estimates=estimates)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state, "this summary")
        self._fit, self.cov, self._intercept = state["model"], state["cov"], state["intercept"]
        self._dtype, parts = self._fit.coef.dtype, state["estimates"]
        if "floor" not in parts:  # before format 3
            params = parts["params"]
            parts = parts | dict(floor=torch.zeros_like(parts["scale"]), df_model=self._fit._counts[..., 0].double())
            parts |= dict(influence=params[..., None][..., :0], origin=params[..., :0])
        self._estimates = Estimates(*(parts[STORED_NAMES.get(name, name)] for name in Estimates._fields))
        self._goodness = Goodness(*(parts[name] for name in Goodness._fields))
        if state["format_version"] == 1 and self._fit._many_targets:  # the summary had these names, not its model
            self._fit._axes = self._fit._axes._replace(target=Axis(None, state["target_names"]))

    @cached_property
    @never_compiled
    def _goodness(self) -> Goodness:
        return self._find_goodness()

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
        of = self._estimates
        if of.origin.shape[-1]:
            return self._contrasts(torch.eye(of.params.shape[-1], dtype=torch.float64, device=of.params.device))[2]
        root, null, reach = self._designs()
        return self._stderr_of(root, null, reach, of.influence)

    def _contrasts(self, given: Tensor) -> tuple[Tensor | float, Tensor, Tensor]:
        """For contrasts (M, P): their values (B, K, M) as the part from y's origin and the rest, and their errors."""
        of, rows = self._estimates, given.double()
        start: Tensor | float = 0.0
        if of.origin.shape[-1]:  # a contrast that is a row of X becomes that row's distance from the origin
            start = of.origin[..., :1] * rows[:, 0]
            rows = rows - rows[:, :1] * pad(of.origin[..., None, 1:], (1, 0))
            if given.dtype in (torch.int64, torch.uint64):
                rows += remainders(given)
        root, null, reach = self._designs()
        reach = rows.abs() @ reach
        stderr = self._stderr_of(rows @ root, rows @ null, reach.where(reach > 0, 1.0), rows @ of.influence)
        return start, (of.params[..., None, :] @ rows.mT)[..., 0, :], stderr

    def _designs(self) -> list[Tensor]:
        """`root`, `null` and `reach`, with size 1 along the batch dimensions that only repeat them."""
        parts = self._estimates.root, self._estimates.null, self._estimates.reach
        return [part[tuple(slice(None if step else 1) for step in part.stride()[:-2])] for part in parts]

    def _stderr_of(self, root: Tensor, null: Tensor, reach: Tensor, influence: Tensor) -> Tensor:
        """(B, K, M), from M contrasts times the fields of these names. The `reach` keeps their squares in range."""
        of, root, null = self._estimates, root / reach, null / reach
        variance = classical = vecdot(root, root)
        if of.meat.shape[-1]:
            variance = vecdot(root @ of.meat, root).clamp_(min=0)
            if influence.shape[-1]:
                variance += (influence / reach).square_().sum(-1)
            variance = variance.where(variance >= of.floor[..., None] * classical, math.nan)
        if of.blind.shape[-1]:
            variance.masked_fill_(vecdot(root @ of.blind, root) > BLIND_SHARE * classical, math.nan)
        if null.shape[-1]:
            variance = variance.where(vecdot(null, null) <= classical.clamp(max=MAX_LEAK**2), math.nan)
        return variance.sqrt() * reach[..., 0] * of.scale[..., None]

    @never_compiled
    def _pvalues(self, tvalues: Tensor) -> Tensor:
        # The lower tail keeps its digits where 1 - cdf would be 0.
        df_tests, size = self._estimates.df_tests.numpy(force=True), np.abs(tvalues.numpy(force=True))
        tails = 2 * _special().stdtr(df_tests[..., None], -size).mT
        return torch.as_tensor(tails if self._fit._many_targets else tails[..., 0], device=tvalues.device)

    def _columns(self, level: float) -> dict[str, Tensor]:
        """Each (B, K, P)."""
        columns = self.params, self.stderr, self.tvalues, self.pvalues, *self.conf_int(level).unbind(-1)
        return {
            name: column.mT if self._fit._many_targets else column.unsqueeze(-2)
            for name, column in zip(("estimate", "stderr", "t", "p", "lower", "upper"), columns, strict=True)
        }

    def _target_labels(self) -> Any:
        return self._fit.target_names or range(self._estimates.params.shape[-2])

    def _by_fit(self, by_target: Tensor) -> Tensor:
        return self._fit._like_y(by_target).to(self._dtype)

    def _by_parameter(self, by_target: Tensor) -> Tensor:
        return self._by_fit(by_target.mT)


torch.serialization.add_safe_globals([Summary])


def _special() -> Any:
    """`scipy.special`, which runs on the host."""
    return require("scipy.special", "stats", "a p-value or an interval")
