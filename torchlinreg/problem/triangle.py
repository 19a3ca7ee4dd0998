"""The QR factor that stands in for a problem's rows, and how two of them merge."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.batched_qr import block_rows, top_rows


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
