"""Few columns of a very wide design are ever free, so the active set is given only some of them."""

import math

import torch
from torch import Tensor

from ...kernels import Backend
from ...problem.penalty import Minimisers, PenalisedFits
from ...problem.statistics import column_norms
from ...problem.tolerances import EPS64

# A design with more than WIDE_RATIO columns for each row, and more than MIN_WORKING_SET, is solved on a part of them.
WIDE_RATIO, MIN_WORKING_SET = 4, 128


def is_very_wide(rows: int, features: int) -> bool:
    return features > max(WIDE_RATIO * rows, MIN_WORKING_SET)


def minimise(fits: PenalisedFits, backend: Backend) -> Minimisers:
    """`Backend.active_set`, but for a very wide design only on the columns that have the most to gain.

    The others stay at their allowed values nearest 0. The working set doubles until none of them would gain.
    """
    (count, rows, features), (_, each, length) = fits.design.shape, fits.lassos.shape
    if not features:
        ranks = fits.lassos.new_zeros(count, each, length, dtype=torch.int64)
        return Minimisers(fits.lassos.new_empty(count, each, length, 0), ranks, ranks)
    if not is_very_wide(rows, features):
        return backend.active_set(fits)
    rest = torch.zeros_like(fits.lower).clamp(fits.lower, fits.upper)
    norms, coef = column_norms(fits.design)[:, None], rest[:, :, None].expand(-1, -1, length, -1)
    noise = EPS64 * column_norms(fits.targets.mT)[..., None]
    is_member, found, size = torch.zeros_like(rest, dtype=torch.bool), None, 2 * rows
    while True:
        scores = (gains(fits, coef) / norms).nan_to_num_(-math.inf).masked_fill_(is_member, -math.inf)
        if found and not (scores > noise).any():
            return Minimisers(coef, *(part.unflatten(0, (count, each))[:, :, 0] for part in found[1:]))
        members = scores.masked_fill_(is_member, math.inf).topk(min(size, features), 2).indices.sort(2).values
        is_member, size = is_member.scatter(2, members, True), 2 * size

        def own(lines: Tensor, members: Tensor = members) -> Tensor:
            return lines.expand(-1, each, -1).gather(2, members).flatten(0, 1)[:, None]

        targets = fits.targets - rest.masked_fill(is_member, 0.0) @ fits.design.mT  # NaN if any column is not finite
        part = PenalisedFits(
            design=fits.design[:, None].take_along_dim(members[:, :, None], 3).flatten(0, 1),
            floors=own(fits.floors[:, None])[:, 0],
            targets=targets.flatten(0, 1)[:, None],
            lassos=fits.lassos.flatten(0, 1)[:, None],
            weights=own(fits.weights),
            lower=own(fits.lower),
            upper=own(fits.upper),
            start=own(coef[:, :, 0].nan_to_num(0.0, 0.0, 0.0)),
            ridges=None if fits.ridges is None else own(fits.ridges),
            cutoff=fits.cutoff,
        )
        found = backend.active_set(part)
        coef = coef.scatter(3, members[:, :, None].expand(-1, -1, length, -1), found.coef.view(count, each, length, -1))


def gains(fits: PenalisedFits, coef: Tensor) -> Tensor:
    """(b, J, D): how steeply the objective falls along each column, at most, at `coef` (b, J, A, D)."""
    fitted = (coef.flatten(1, 2) @ fits.design.mT).unflatten(1, coef.shape[1:3])
    descent = ((fits.targets[:, :, None] - fitted).flatten(1, 2) @ fits.design).view(coef.shape)
    if fits.ridges is not None:
        descent -= fits.ridges[:, :, None] * coef
    kinks = fits.lassos[..., None] * fits.weights[:, :, None]
    rising = (descent - kinks.where(coef >= 0, -kinks)).where(coef < fits.upper[:, :, None], -math.inf)
    falling = (-descent - kinks.where(coef <= 0, -kinks)).where(coef > fits.lower[:, :, None], -math.inf)
    return rising.maximum(falling).amax(2)
