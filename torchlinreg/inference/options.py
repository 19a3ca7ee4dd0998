"""`cov`, `clusters` and `lags`, checked."""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from ..inputs.arguments import broadcast_batches, check_choice, with_batch_dims
from ..inputs.containers import ArrayLike
from ..inputs.labels import encode_all
from ..problem import Problem

KINDS = "classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"


class Covariance(NamedTuple):
    """The kind of standard error."""

    name: str
    lags: int = 0
    codes: Tensor | None = None  # (B, N, 1): each row's cluster as a number from 0, or -1 for a missing label
    clusters: int = 0  # a bound above those numbers

    def target_by_target(self) -> "Covariance":
        """For `Problem.target_by_target`."""
        return self if self.codes is None else self._replace(codes=self.codes.unsqueeze(-3))


def to_covariance(problem: Problem, cov: str, clusters: ArrayLike, lags: int | None) -> Covariance:
    check_choice("cov", cov, KINDS)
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
    return Covariance(cov, int(lags or 0)) if clusters is None else Covariance(cov, 0, *_to_codes(clusters, problem))


def _to_codes(clusters: ArrayLike, problem: Problem) -> tuple[Tensor, int]:
    """The last two fields of a `Covariance`."""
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
