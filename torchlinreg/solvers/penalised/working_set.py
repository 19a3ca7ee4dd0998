"""Few columns of a large or very wide design are ever free, so the active set is given only some of them."""

import math

import torch
from torch import Tensor

from ...kernels import Backend
from ...kernels.portable.active_set import NOISE
from ...problem.penalty import Minimisers, PenalisedFits
from ...problem.statistics import column_norms
from ...runtime.devices import is_gpu
from .. import triangles

# A design with more than WIDE_RATIO columns for each row, and more than MIN_WORKING_SET, is solved on a part of them.
WIDE_RATIO, MIN_WORKING_SET = 4, 128
# On the CPU so is a single lasso with this many columns, as its tableau would not stay in the cache.
MANY_FEATURES = 512
# The working set has so many columns for each free one. It also grows in each round, so that the search ends.
SPARE_RATIO, MIN_GROWTH = 2, 1.05


def is_very_wide(rows: int, features: int) -> bool:
    return features > max(WIDE_RATIO * rows, MIN_WORKING_SET)


def minimise(fits: PenalisedFits, backend: Backend) -> Minimisers:
    """`Backend.active_set`, but where that pays only on the columns that are free or have the most to gain.

    The others stay where they are, at 0 or a bound. The working set grows until none of them would gain.
    """
    (count, rows, features), (_, each, length) = fits.design.shape, fits.lassos.shape
    if not features:
        ranks = fits.lassos.new_zeros(count, each, length, dtype=torch.int64)
        return Minimisers(fits.lassos.new_empty(count, each, length, 0), ranks, ranks)
    # On a GPU, and along a path, each round repeats all the steps of the one before.
    is_quick = length == 1 and not is_gpu(fits.design.device)
    is_sparse = is_quick and each == 1 and features >= MANY_FEATURES and fits.lassos.any()
    if not (is_sparse or is_very_wide(rows, features)):
        return backend.active_set(fits)
    coef = fits.start.clamp(fits.lower, fits.upper)[:, :, None].expand(-1, -1, length, -1)
    norms, sizes = column_norms(fits.design)[:, None], column_norms(fits.targets.mT)[..., None]
    unit = sizes.where(sizes > 0, 1.0)  # the product of a column and a target may be out of range
    is_member, found = torch.zeros_like(fits.lower, dtype=torch.bool), None
    size, growth = (min(2 * rows, MIN_WORKING_SET), MIN_GROWTH) if is_quick else (2 * rows, SPARE_RATIO)
    while True:
        scores = (gains(fits, coef, unit) / norms).nan_to_num_(-math.inf)
        first = coef[:, :, 0]
        noise = NOISE * (sizes + column_norms((coef[:, :, -1] * norms).mT)[..., None]) / unit  # of the residuals
        if found and not ((scores > noise) & ~is_member).any():
            return Minimisers(coef, *(part.unflatten(0, (count, each))[:, :, 0] for part in found[1:]))
        is_inside = (fits.lower < first) & (first < fits.upper) & (first != 0)
        is_moving = is_inside | ((coef - first[:, :, None]).abs() > 0).any(2)
        size = min(max(size, SPARE_RATIO * int(is_moving.sum(2).amax())), features)
        members = scores.masked_fill_(is_moving, math.inf).topk(size, 2).indices
        is_member, size = torch.zeros_like(is_member).scatter_(2, members, True), math.ceil(growth * size)
        found = backend.active_set(_part(fits, members, first.masked_fill(is_member, 0.0), first))
        index = members[:, :, None].expand(-1, -1, length, -1)
        coef = coef.scatter(3, index, found.coef.view(index.shape))


def _part(fits: PenalisedFits, members: Tensor, others: Tensor, start: Tensor) -> PenalisedFits:
    """Each fit by itself, on its `members` (b, J, n). `others` has the coefficients of the rest, and 0 for those."""

    def own(lines: Tensor) -> Tensor:
        return lines.expand(-1, members.shape[1], -1).gather(2, members).flatten(0, 1)[:, None]

    columns = fits.design[:, None].expand(-1, members.shape[1], -1, -1)
    design = columns.gather(3, members[:, :, None].expand(*columns.shape[:3], -1)).flatten(0, 1)
    targets = (fits.targets - others @ fits.design.mT).flatten(0, 1)[..., None]  # NaN if any column is not finite
    rows, size = design.shape[1:]
    if rows >= size:  # the free columns come first, so the search finds their triangle ready
        design, targets = triangles.triangulate(torch.cat([design, targets], 2), size).tensor_split([size], 2)
    return PenalisedFits(
        design, own(fits.floors[:, None])[:, 0], targets.mT, fits.lassos.flatten(0, 1)[:, None],
        own(fits.weights), own(fits.lower), own(fits.upper), own(start.nan_to_num(0.0, 0.0, 0.0)),
        None if fits.ridges is None else own(fits.ridges), fits.cutoff,
    )  # fmt: skip


def gains(fits: PenalisedFits, coef: Tensor, unit: Tensor) -> Tensor:
    """(b, J, D): the steepest fall of the objective along each column at `coef` (b, J, A, D), over `unit` (b, J, 1)."""
    fitted = (coef.flatten(1, 2) @ fits.design.mT).unflatten(1, coef.shape[1:3])
    residuals = (fits.targets[:, :, None] - fitted).div_(unit[..., None])
    descent = (residuals.flatten(1, 2) @ fits.design).view(coef.shape)
    if fits.ridges is not None:
        descent -= (fits.ridges / unit)[:, :, None] * coef
    kinks = ((fits.lassos / unit)[..., None] * fits.weights[:, :, None]).nan_to_num_(0.0)
    rising = (descent - kinks.where(coef >= 0, -kinks)).where(coef < fits.upper[:, :, None], -math.inf)
    falling = (-descent - kinks.where(coef <= 0, -kinks)).where(coef > fits.lower[:, :, None], -math.inf)
    return rising.maximum(falling).amax(2)
