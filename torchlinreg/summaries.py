"""The summaries that stand in for the rows of a problem, between the solvers and the back ends."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .batched_qr import block_rows, top_rows


class Moments(NamedTuple):
    """Weighted products of the columns [1, X - shift, y - shift], in float64."""

    products: Tensor  # (b, 1 + D + K, 1 + D); the part above the diagonal is undefined
    squares: Tensor  # (b, K), of the targets
    shift: Tensor  # (b, D + K), zero without an intercept
    rows: Tensor  # (b,)
    noise: float  # the relative rounding of the sums


class Triangle(NamedTuple):
    """Rows that give the same least-squares problem as the weighted, centred [X y], in float64.

    They are the top D rows of its QR factor, or for a wide problem the rows themselves.
    """

    factor: Tensor  # (b, at most D, D + K)
    origin: Tensor  # (b, D + K), the mean, rounded; zero without an intercept
    drift: Tensor  # (b, D + K), the mean less the origin
    weight: Tensor  # (b,), W = sum(w)
    pair_weight: Tensor  # (b,), W - sum(w²) / W, which one dominant weight does not swamp
    rows: Tensor  # (b,)


class Elimination(NamedTuple):
    """Small problems of any rank, for a back end's `least_norm`."""

    factor: Tensor  # (b, m, D + K)
    floors: Tensor  # (b, D); a column was rounded against hypot(its norm, its floor)
    cutoffs: Tensor  # (b,), of the rank rule
    slacks: Tensor  # (b,), see `tolerances.fit_slack`
    max_ranks: Tensor  # (b,)


class Projector(NamedTuple):
    """A solved design: the results for a target are `matrix @ (y - y[anchor])`."""

    matrix: Tensor  # (b, D + 1, N): lines for the slopes, then for the value at `centre`
    weights: Tensor  # (b, N); where they are 0, y is not looked at
    anchor: Tensor  # (b,), a row; nothing is subtracted without an intercept
    centre: Tensor  # (b, 1, D), in the results' dtype
    rank: Tensor  # (b,)
    rows: Tensor  # (b,)


class Adjoint(NamedTuple):
    """What turns rows into their gradients. With a = [1, x - origin] and w the row's weight:

        r[k] = (y[k] - origin) - a @ fit[k] for the K targets, and 0 for any further line
        v[j] = a @ response[j]; where r[j] or v[j] is not finite, both are 0
        dX = sum((w r[j]) response[j, 1:] - (w v[j]) fit[j, 1:]),  dy[k] = w v[k],  dw = sum(r[j] v[j])

    A dw that overflows its dtype is 0. `derivatives.rule` derives this.
    """

    origin: Tensor  # (b, D + K), float64 like the others
    fit: Tensor  # (b, J, 1 + D); J is K, or 2K where the rank is low
    response: Tensor  # (b, J, 1 + D)


def triangulate(data: Tensor, features: int) -> Tensor:
    """The top rows of the QR factor of (b, n, D + K). A non-finite column comes out as NaN."""
    # LAPACK's blocked updates would carry a NaN from one target into the others.
    poison = data.sum(1, keepdim=True) * 0
    data, block = data.nan_to_num(0.0, 0.0, 0.0), block_rows(features, data.device)
    while features and data.shape[1] > block:
        count = -(-data.shape[1] // block)
        padded = torch.nn.functional.pad(data, (0, 0, 0, -data.shape[1] % count))
        data = top_rows(padded.unflatten(1, (count, -1)), features).flatten(1, 2)
    return top_rows(data, features) + poison


def merge(
    parts: Sequence[Triangle], count: int, features: int, triangulate: Callable[[Tensor, int], Tensor] = triangulate
) -> Triangle:
    """Join the triangles of runs of rows. Each part lists its runs problem by problem."""
    factor = torch.cat([part.factor.unflatten(0, (count, -1)).flatten(1, 2) for part in parts], 1)
    origin, drift, weight, pair_weight, rows = (
        torch.cat([field.unflatten(0, (count, -1)) for field in fields], 1)
        for fields in list(zip(*parts, strict=True))[1:]
    )
    total = weight.sum(1)
    share = (weight / total[:, None]).where(weight != 0, 0.0)
    base = origin.take_along_dim(weight.argmax(1)[:, None, None], 1)
    means = (origin - base + drift).where(weight[..., None] != 0, 0.0)
    mean = share[:, None] @ means
    between = (means - mean) * weight.sqrt()[..., None]
    pairs = (pair_weight * share).sum(1) + 2 * (weight[:, 1:] * share.cumsum(1)[:, :-1]).sum(1)
    centre = base + mean
    factor = triangulate(torch.cat([factor, between], 1), features)
    return Triangle(factor, centre[:, 0], (base - centre + mean)[:, 0], total, pairs, rows.sum(1))


def column_norms(matrix: Tensor) -> Tensor:
    """The norms (b, n) of the columns of (b, m, n), also where their squares would overflow."""
    largest = matrix.abs().amax(1).clamp(min=math.ulp(0.0))
    return (matrix / largest[:, None]).square_().sum(1).sqrt_() * largest


def dots(lines: Tensor, vector: Tensor) -> Tensor:
    """The products (b, K) of lines (b, K, n) with a vector (b, n), in one launch."""
    return lines.bmm(vector[..., None])[..., 0]


def plus_dots(start: Tensor, lines: Tensor, vector: Tensor, sign: int = 1) -> Tensor:
    """`start + sign * dots(lines, vector)`."""
    return start[..., None].baddbmm(lines, vector[..., None], alpha=sign)[..., 0]
