"""`cov`, `clusters` and `lags`, checked and turned into an estimator of `sandwich`."""

import numbers
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import broadcast_batches, check_choice, with_batch_dims
from ..inputs import ArrayLike, is_pandas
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
    lags: int

    def apart(self) -> "Covariance":
        """For `Problem.target_by_target`."""
        return self if self.codes is None else self._replace(codes=self.codes.unsqueeze(-3))

    def estimator(self) -> Callable[[Tensor], Sandwich] | None:
        if self.codes is not None:
            return partial(Clustered, codes=self.codes, size=int(self.codes.max()) + 1 if self.codes.numel() else 0)
        return partial(Autocorrelated, lags=self.lags) if self.name == "HAC" else _PLAIN[self.name]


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
    return Covariance(cov, None if clusters is None else _to_codes(clusters, problem), int(lags or 0))


def _to_codes(clusters: ArrayLike, problem: Problem) -> Tensor:
    """Each problem's labels numbered from 0, with -1 for a missing one."""
    labels, missing = (clusters, clusters.isnan()) if isinstance(clusters, Tensor) else _from_host(clusters)
    if labels.ndim == 0 or labels.shape[-1] != problem.rows or is_pandas(clusters, "DataFrame"):
        raise ValueError(
            f"clusters has shape {tuple(labels.shape)}, but X has {problem.rows} rows; "
            f"pass one label for each row, as (..., {problem.rows}) or a Series"
        )
    if broadcast_batches(data=torch.empty(*problem.batch, 0, 0), clusters=labels[..., None]) != problem.batch:
        raise ValueError(
            f"clusters has the batch dimensions {tuple(labels.shape[:-1])}, but the data has {problem.batch}; "
            "expand y to them"
        )
    ordered, order = labels.detach().masked_fill(missing, 0).sort(-1)
    ranks = (ordered != torch.cat([ordered[..., :1], ordered[..., :-1]], -1)).cumsum(-1)
    codes = torch.empty_like(ranks).scatter_(-1, order, ranks).masked_fill_(missing, -1)
    return with_batch_dims(codes.to(problem.X.device).unsqueeze(-1), problem.batch)


def _from_host(clusters: ArrayLike) -> tuple[Tensor, Tensor]:
    """Labels of any kind as integers, and where they are missing."""
    labels, pandas = np.asarray(clusters), sys.modules.get("pandas")
    missing = np.asarray(pandas.isna(labels) if pandas else (labels != labels) | (labels == np.array(None)))
    missing = missing | np.ma.getmask(clusters) if np.ma.isMaskedArray(clusters) else missing
    codes = np.zeros(labels.shape, np.int64)
    try:
        codes[~missing] = np.unique(labels[~missing], return_inverse=True)[1]
    except TypeError as error:
        raise TypeError(f"clusters holds labels that cannot be compared ({error}); give them one type") from error
    return torch.from_numpy(codes), torch.from_numpy(missing)
