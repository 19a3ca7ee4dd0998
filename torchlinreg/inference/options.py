"""`cov`, `clusters` and `lags`, checked and turned into an estimator of `sandwich`."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..inputs.arguments import broadcast_batches, check_choice, with_batch_dims
from ..inputs.containers import ArrayLike
from ..inputs.labels import encode_all
from ..problem import Problem
from .sandwich import Autocorrelated, Clustered, Leveraged, Rescaled, Sandwich

_PLAIN: dict[str, Callable[[Tensor], Sandwich] | None] = {
    "classical": None,
    "HC0": Sandwich,
    "HC1": Rescaled,
    "HC2": partial(Leveraged, power=0.5),
    "HC3": partial(Leveraged, power=1.0),
}


class Covariance(NamedTuple):
    name: str
    codes: Tensor | None  # (B, N, 1), of the clusters
    span: int  # the lags, or how many codes there are

    def apart(self) -> "Covariance":
        """For `Problem.target_by_target`."""
        return self if self.codes is None else self._replace(codes=self.codes.unsqueeze(-3))

    def estimator(self) -> Callable[[Tensor], Sandwich] | None:
        if self.codes is not None:
            return partial(Clustered, codes=self.codes, size=self.span)
        return partial(Autocorrelated, lags=self.span) if self.name == "HAC" else _PLAIN[self.name]


def to_covariance(problem: Problem, cov: str, clusters: ArrayLike, lags: int | None) -> Covariance:
    check_choice("cov", cov, (*_PLAIN, "cluster", "HAC"))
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
    return Covariance(cov, None, int(lags or 0)) if clusters is None else Covariance(cov, *_to_codes(clusters, problem))


def _to_codes(clusters: ArrayLike, problem: Problem) -> tuple[Tensor, int]:
    """The labels as numbers from 0, with -1 for a missing one, and a bound above those numbers."""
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
    if size > problem.rows:  # the problems have labels of their own, so each is numbered apart
        ordered, order = codes.sort(-1)
        ranks = (ordered.diff(prepend=torch.full_like(ordered[..., :1], -1)) != 0).cumsum(-1) - 1
        codes, size = torch.empty_like(ranks).scatter_(-1, order, ranks), int(ranks.max()) + 1
    return with_batch_dims(codes.unsqueeze(-1), problem.batch), max(size, 1)
