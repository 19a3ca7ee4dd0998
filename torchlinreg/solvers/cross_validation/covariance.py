"""The products of the centred columns over a set of rows, and over unions of such sets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem.statistics import Moments


class Covariance(NamedTuple):
    """Weighted sums over S sets of the rows of b problems, in float64. Nothing is divided by the weight."""

    products: Tensor  # (S, b, D + K, D), of the centred [X y] and X; undefined above the diagonal
    squares: Tensor  # (S, b, K), of the centred y
    shift: Tensor  # (S, b, D + K), a point near the mean; zero without an intercept
    drift: Tensor  # (S, b, D + K), the mean less the shift
    weight: Tensor  # (S, b, 1)
    cancelled: Tensor  # (S, b, D + K), what centring has subtracted from each column's sum of squares
    noise: float  # the relative rounding of the sums before that


def centred(sets: Sequence[Moments], intercept: bool) -> Covariance:
    products, squares, shift = (_stack(field) for field in zip(*(part[:3] for part in sets), strict=True))
    weight, sums, features = products[..., :1, 0], products[..., 1:, 0], products.shape[-1] - 1
    drift = (sums / weight).masked_fill_(weight == 0, 0.0) if intercept else torch.zeros_like(sums)
    products = products[..., 1:, 1:].addcmul(sums[..., None], drift[..., None, :features], value=-1)
    cancelled, noise = sums * drift, max(part.noise for part in sets)
    return Covariance(products, squares - cancelled[..., features:], shift, drift, weight.clone(), cancelled, noise)


def union(parts: Sequence[Covariance], without_each: int = 0) -> Covariance:
    """The union of all the sets. With `without_each`, so many unions, of which number i lacks set i.

    Its products are those within the sets, plus those of the sets' means about their common mean.
    """
    sets, features = sum(len(part.weight) for part in parts), parts[0].products.shape[-1]
    if sets == 1:
        return parts[0]
    squares, shift, drift, weight, cancelled = (
        torch.cat(field) for field in zip(*(p[1:6] for p in parts), strict=True)
    )
    members = 1 - torch.eye(without_each, sets, out=weight.new_empty(0)) if without_each else weight.new_ones(1, sets)
    # From here on the axes are (union, problem, set, column). A union takes the shift of its heaviest set.
    weights, shift, drift = members[:, None, :, None] * weight.movedim(0, 1), shift.movedim(0, 1), drift.movedim(0, 1)
    total, base = weights.sum(2, keepdim=True), shift[None].take_along_dim(weights.argmax(2, keepdim=True), 2)
    means = (shift - base + drift).masked_fill_(weights == 0, 0.0)
    mean = (weights / total).masked_fill_(weights == 0, 0.0).mT @ means
    between = means.sub_(mean).mul_(weights.sqrt())
    products = between.mT @ between[..., :features]
    for part, own in zip(parts, members.split([len(part.weight) for part in parts], 1), strict=True):
        products.flatten(1).addmm_(own, part.products.flatten(1))
    squares = torch.tensordot(members, squares, 1) + between[..., features:].square().sum(2)
    cancelled, noise = torch.tensordot(members, cancelled, 1), max(part.noise for part in parts)
    return Covariance(products, squares, base[:, :, 0], mean[:, :, 0], total[:, :, 0], cancelled, noise)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))
