"""The arguments that only a summary has, checked."""

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..derivatives import refuse
from ..glm.offsets import to_offset
from ..inputs.arguments import broadcast_batches, check_choice, check_ridge, to_problem, with_batch_dims
from ..inputs.axes import Axes
from ..inputs.containers import ArrayLike, to_tensor
from ..inputs.labels import encode_all
from ..inputs.screening import check_values
from ..problem import Problem
from ..problem.rank_rule import has_real_weights
from ..runtime.transforms import needs_derivative
from .records import Kind

KINDS = "classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"
FAMILIES = "gaussian", "logistic", "poisson"
# The kinds of standard error that the other families have.
LIKELIHOOD_KINDS = "classical", "HC0", "HC1", "cluster"
# The fields of `Options` that have a number for each row.
BY_ROW = "codes", "frequencies", "offset"


class Options(NamedTuple):
    """Each tensor is (B, N, 1), with size 1 where the problems share it."""

    cov: str
    family: str
    has_weights: bool  # whether the caller's may differ from 0 and 1
    lags: int = 0
    clusters: int = 0  # a bound above the codes
    codes: Tensor | None = None  # each row's cluster as a number from 0, or -1 for a missing label
    frequencies: Tensor | None = None  # float64. The problem's weights have been multiplied by them.
    offset: Tensor | None = None

    @property
    def by_row(self) -> dict[str, Tensor]:
        return {name: values for name in BY_ROW if (values := getattr(self, name)) is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Options":
        return self._replace(**{name: function(values) for name, values in self.by_row.items()})  # type: ignore[arg-type]

    def target_by_target(self) -> "Options":
        """For `Problem.target_by_target`."""
        return self.map(lambda values: values.unsqueeze(-3))

    def with_codes(self, codes: Tensor, size: int) -> "Options":
        """If the clusters outnumber the rows, the problems have labels of their own, and each is numbered apart."""
        if size > codes.shape[-2] > 0 and codes.numel():
            ordered, order = codes[..., 0].long().sort(-1)
            ranks = (ordered.diff(prepend=torch.full_like(ordered[..., :1], -1)) != 0).cumsum(-1) - 1
            codes, size = torch.empty_like(ranks).scatter_(-1, order, ranks)[..., None], int(ranks.max()) + 1
        return self._replace(codes=codes, clusters=max(size, 1))

    def kind(self, problem: Problem) -> Kind:
        if problem.penalty.has_ridge and self.cov != "classical":
            raise ValueError(f'ridge gives a posterior, which has no cov="{self.cov}"; leave out one of the two')
        return Kind(self.cov, problem.intercept, self.family, problem.penalty.has_ridge)


def to_options(
    problem: Problem, cov: str, clusters: ArrayLike, lags: int | None, frequencies: ArrayLike, family: str | None,
    offset: ArrayLike,
) -> tuple[Problem, Options]:  # fmt: skip
    """The frequencies and the offset may widen the problem's batch."""
    family = "gaussian" if family is None else family
    _check_combination(problem, cov, clusters, lags, frequencies, family, offset)
    options = Options(cov, family, has_real_weights(problem), int(lags or 0))
    if offset is not None:
        problem, offset = to_offset(offset, problem)
        options = options._replace(offset=_constant("offset", offset).expand(*offset.shape[:-2], problem.rows, 1))
    if frequencies is not None:
        problem, frequencies = _with_frequencies(problem, frequencies)
        options = options._replace(frequencies=frequencies)
    if clusters is not None:
        options = options.with_codes(*_to_codes(clusters, problem))
    return problem, options.map(lambda values: with_batch_dims(values, problem.batch))


def with_ridge(problem: Problem, ridge: ArrayLike, many_targets: bool, axes: Axes) -> Problem:
    """As `to_problem` reads it, for the batch that the problem has by now."""
    if type(ridge) is float and ridge == 0:
        return problem
    X, y = (data.new_empty(*problem.batch, 0, data.shape[-1]) for data in (problem.X, problem.y))
    found = to_problem(X, y if many_targets else y[..., 0], ridge=ridge, axes=axes)[0]
    refuse(found, "a summary")
    return replace(problem, penalty=found.penalty, batch=found.batch)


def check_data(problem: Problem, nan_policy: str) -> None:
    """What a fit of the rows would have raised for."""
    check_values(problem, nan_policy)
    if problem.on_gpu and isinstance(problem.penalty.ridge, Tensor):
        check_ridge(problem.penalty.ridge)


def _check_combination(
    problem: Problem, cov: str, clusters: ArrayLike, lags: int | None, frequencies: ArrayLike, family: str,
    offset: ArrayLike,
) -> None:  # fmt: skip
    check_choice("cov", cov, KINDS)
    check_choice("family", family, FAMILIES)
    if family != "gaussian" and cov not in LIKELIHOOD_KINDS:
        raise ValueError(f'family="{family}" has no cov="{cov}"; pass one of {", ".join(map(repr, LIKELIHOOD_KINDS))}')
    if family == "gaussian" and offset is not None:
        raise ValueError('offset needs family="poisson" or "logistic"; for least squares, subtract it from y')
    if cov == "HAC" and frequencies is not None:
        raise ValueError('frequencies give the rows no order, which cov="HAC" needs; repeat the rows themselves')
    for name, value, owner, what in (
        ("clusters", clusters, "cluster", "a label for each row"),
        ("lags", lags, "HAC", "the number of rows over which errors may be correlated"),
    ):
        if value is None and cov == owner:
            raise ValueError(f'cov="{owner}" needs {name}; pass {what}')
        if value is not None and cov != owner:
            raise ValueError(f'{name} has no meaning with cov="{cov}"; pass cov="{owner}", or leave {name} out')
    if lags is not None:
        if not isinstance(lags, numbers.Integral) or isinstance(lags, bool):
            raise TypeError(f"lags must be an integer, got {lags!r}")
        if not 0 <= lags < max(problem.rows, 1):
            raise ValueError(f"lags must be at least 0 and less than the {problem.rows} rows, got {lags}")


def _constant(name: str, values: Tensor) -> Tensor:
    if needs_derivative(values):
        raise ValueError(f"{name} requires grad, but a summary cannot be differentiated; pass {name}.detach()")
    return values


def _with_frequencies(problem: Problem, value: ArrayLike) -> tuple[Problem, Tensor]:
    """The problem with its weights multiplied by them, and the frequencies themselves."""
    home = problem.X.device
    counts = _constant("frequencies", to_tensor("frequencies", value, home))
    if counts.shape[-1:] != (problem.rows,):
        raise ValueError(
            f"frequencies has shape {tuple(counts.shape)}, but X has {problem.rows} rows; "
            f"pass one for each row, as (..., {problem.rows})"
        )
    if counts.device != home:
        raise ValueError(f'frequencies is on {counts.device}, but the data on {home}; pass frequencies.to("{home}")')
    counts = counts.double().unsqueeze(-1)
    if not (valid := (counts >= 0) & (counts < math.inf) & (counts == counts.floor())).all():
        raise ValueError(
            f"frequencies holds {counts[~valid][0].item():g}; pass whole numbers from 0 on, and precisions as weights"
        )
    batch = broadcast_batches(data=torch.empty(*problem.batch, 0, 0), frequencies=counts)
    weights = counts if problem.weights is None else problem.weights.double()
    if problem.weights is not None:  # a bad weight stays as it is, for the fit to name
        weights = (weights * counts).where(weights > 0, weights)
    X, y, weights = (with_batch_dims(data, batch) for data in (problem.X, problem.y, weights))
    return replace(problem, X=X, y=y, weights=weights, batch=batch), counts


def _to_codes(clusters: ArrayLike, problem: Problem) -> tuple[Tensor, int]:
    """(N, 1) or (B, N, 1), and the number of distinct labels."""
    distinct, codes = encode_all("clusters", clusters, problem.X.device)
    shape, size = tuple(codes.shape), len(distinct)
    if shape[-1:] != (problem.rows,):
        raise ValueError(
            f"clusters has shape {shape}, but X has {problem.rows} rows; "
            f"pass one label for each row, as (..., {problem.rows}) or a Series"
        )
    if len(shape) > 1:
        data, labels = (torch.empty(*batch, 0, 0) for batch in (problem.batch, shape[:-1]))
        if broadcast_batches(data=data, clusters=labels) != problem.batch:
            raise ValueError(
                f"clusters has the batch dimensions {shape[:-1]}, but the data has {problem.batch}; expand y to them"
            )
    return codes.unsqueeze(-1), size
