"""P-values and quantiles, from SciPy on the host. Where `df` is None, t becomes normal and F a χ² over its own df."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.extras import require


def two_sided(tvalues: Tensor, df: Tensor | None) -> Tensor:
    # The lower tail keeps its digits where 1 - cdf would be 0.
    lower = -np.abs(tvalues.numpy(force=True))
    tails = _special().ndtr(lower) if df is None else _special().stdtr(df.numpy(force=True), lower)
    return torch.as_tensor(2 * tails, device=tvalues.device)


def upper_tail(fvalues: Tensor, numerator: Tensor, df: Tensor | None) -> Tensor:
    values, count = fvalues.numpy(force=True), numerator.numpy(force=True)
    if df is None:
        return torch.as_tensor(_special().chdtrc(count, count * values), device=fvalues.device)
    return torch.as_tensor(_special().fdtrc(count, df.numpy(force=True), values), device=fvalues.device)


def interval(centre: Tensor, stderr: Tensor, df: Tensor | None, level: float) -> Tensor:
    """With a new last axis for the lower and the upper end."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95; got {level!r}")
    if df is None:
        quantiles = np.asarray(_special().ndtri((1 - level) / 2))
    else:
        distinct, which = np.unique(df.numpy(force=True), return_inverse=True)
        quantiles = _special().stdtrit(distinct, (1 - level) / 2)[which].reshape(df.shape)
    both = torch.as_tensor(quantiles[..., None] * (1, -1), device=centre.device)
    return centre[..., None].addcmul(stderr[..., None], both)


def _special() -> Any:
    return require("scipy.special", "stats", "a p-value or an interval")
