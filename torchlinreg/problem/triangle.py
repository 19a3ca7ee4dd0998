"""The QR factor that stands in for a problem's rows, and how several of them merge."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.batched_qr import block_rows, reflected
from . import Problem
from .solution import UNSETTLED, Solution
from .statistics import column_norms

# A kernel stores this many totals beside a triangle's lines: the weight, the rows, the pair weight and the log weight.
TOTALS = 4
# A triangle may come from the moments only if centring leaves at least this share of each column's squares.
MIN_CENTRED_SHARE = 0.01


class Triangle(NamedTuple):
    """Rows that give the same least-squares problem as the weighted, centred [X y], in float64.

    They are the top D rows [R z] of its QR factor, or for a wide problem the rows themselves. For any `coef`, a
    target's weighted sum of squared errors is |z - R coef|² + residual². At full rank the fit makes the first term 0.
    """

    factor: Tensor  # (b, at most D, D + K)
    origin: Tensor  # (b, D + K), the mean, rounded; zero without an intercept
    drift: Tensor  # (b, D + K), the mean less the origin
    weight: Tensor  # (b,), W = sum(w)
    pair_weight: Tensor  # (b,), W - sum(w²) / W, which one dominant weight does not swamp
    rows: Tensor  # (b,), how many have a weight
    residual: Tensor  # (b, K), the norm of the part of y that the factor leaves out; NaN if it is unknown
    log_weight: Tensor  # (b,), sum(log w) over the rows that have a weight; NaN if it is unknown


def unpack(lines: Tensor, totals: Tensor) -> Triangle:
    """From a kernel's lines (b, D + 3, D + K), which are the origin, the factor, the drift and the residuals."""
    weight, rows, pair_weight, log_weight = totals.unbind(1)
    origin, factor, drift = lines[:, 0], lines[:, 1:-2], lines[:, -2]
    return Triangle(
        factor, origin, drift, weight, pair_weight, rows.long(), lines[:, -1, factor.shape[1] :], log_weight
    )


def through_mean(rows: Triangle, problem: Problem, coef: Tensor, rank: Tensor) -> Solution:
    """The fits with the slopes `coef` (b, K, D) and the `rank` (b, K). One that is not finite is UNSETTLED."""
    x_drift, y_drift = rows.drift.tensor_split([problem.features], 1)
    offset = y_drift - (coef * x_drift[:, None]).sum(-1)
    return Solution.through(problem, coef, rows.origin, offset, rank.where(offset.isfinite(), UNSETTLED), rows.rows)


def factorise(data: Tensor, features: int) -> tuple[Tensor, Tensor]:
    """The top rows of the QR factor of (b, n, D + K), and the norms (b, K) of the targets in its other rows.

    A non-finite column comes out as NaN.
    """
    # LAPACK's blocked updates would carry a NaN from one target into the others.
    poison = data.sum(1, keepdim=True) * 0
    data, block = data.nan_to_num(0.0, 0.0, 0.0), block_rows(features, data.device)
    left_out = [poison[..., features:] + poison[..., :features].sum(2, keepdim=True)]
    while features and data.shape[1] > block:
        count = -(-data.shape[1] // block)
        padded = torch.nn.functional.pad(data, (0, 0, 0, -data.shape[1] % count))
        blocks = reflected(padded.unflatten(1, (count, -1)), features)
        data = blocks[:, :, :features].flatten(1, 2)
        left_out.append(blocks[:, :, features:, features:].flatten(1, 2))
    data = reflected(data, features)
    return data[:, :features] + poison, column_norms(torch.cat([*left_out, data[:, features:, features:]], 1))


def triangulate(data: Tensor, features: int) -> Tensor:
    """`factorise` without the norms."""
    return factorise(data, features)[0]


def reduced(
    rows: Triangle, features: int, factorise: Callable[[Tensor, int], tuple[Tensor, Tensor]] = factorise
) -> Triangle:
    """The same problems, with a factor of any number of rows brought down to its triangle."""
    factor, residual = factorise(rows.factor, features)
    return rows._replace(factor=factor, residual=rows.residual.hypot(residual))


def stacked(parts: Sequence[Triangle], count: int) -> Triangle:
    """Join the triangles of runs of rows, without any QR. Each part lists its runs problem by problem.

    The factor is the runs' factors one below the other, and then a row for each run's distance from the common mean.
    """
    factors = [part.factor.unflatten(0, (count, -1)).flatten(1, 2) for part in parts]
    origin, drift, weight, pair_weight, rows, residual, log_weight = (
        torch.cat([field.unflatten(0, (count, -1)) for field in fields], 1)
        for fields in list(zip(*parts, strict=True))[1:]
    )
    total = weight.sum(1)
    share = (weight / total[:, None]).where(weight != 0, 0.0)
    base = origin.take_along_dim(weight.argmax(1)[:, None, None], 1)
    means = (origin - base + drift).where(weight[..., None] != 0, 0.0)
    mean = share[:, None] @ means
    factor = torch.cat([*factors, (means - mean) * weight.sqrt()[..., None]], 1)
    pairs = (pair_weight * share).sum(1) + 2 * (weight[:, 1:] * share.cumsum(1)[:, :-1]).sum(1)
    centre = base + mean
    totals = total, pairs, rows.sum(1), column_norms(residual), log_weight.sum(1)
    return Triangle(factor, centre[:, 0], (base - centre + mean)[:, 0], *totals)


def merge(parts: Sequence[Triangle], count: int, features: int) -> Triangle:
    """The triangles of all the parts' rows."""
    return reduced(stacked(parts, count), features)
