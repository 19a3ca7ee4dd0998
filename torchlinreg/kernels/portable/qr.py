"""Centre and weigh the rows, and reduce them to their QR factor."""

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.triangle import Triangle, merge, reduced
from .. import routing


def triangle(problem: Problem) -> Triangle:
    """The triangle of any number of rows, from a tree of merges."""
    segment = max(routing.SEGMENT_ROWS, 8 * problem.features)
    if problem.rows <= segment:
        return _short_triangle(problem)
    segments = problem.rows // segment
    if segments > 1 and problem.rows * (problem.features + problem.targets) > problem.work_space:
        middle = segments // 2 * segment
        parts = [triangle(problem.row_range(half)) for half in (slice(middle), slice(middle, None))]
    else:
        parts = [_short_triangle(problem.segments(segment))]
        if problem.rows % segment:
            parts.append(_short_triangle(problem.row_range(slice(segments * segment, None))))
    return merge(parts, problem.count, problem.features)


def _short_triangle(problem: Problem) -> Triangle:
    return reduced(centred_rows(problem)[0], problem.features)


def centred_rows(problem: Problem, mean: Tensor | None = None) -> tuple[Triangle, Tensor]:
    """A `Triangle` whose factor is all the weighted, centred rows, and the weights (b, N).

    With the rounded `mean` (b, 1, D + K) at hand, the factor is the only large array, and lies column by column.
    """
    data, weights = problem.load(by_columns=mean is not None)
    weighted, rows = problem.is_weighted, problem.rows
    share = _shares(weights) if weighted else data.new_full((1, rows, 1), 1 / max(rows, 1)).expand_as(weights)
    if not problem.intercept:
        origin = drift = torch.zeros_like(data[:, :1])
    else:
        origin = weighted_mean(data, weights) if mean is None else mean
        drift = share.mT @ data.sub_(origin)
        data -= drift
    weights, share = weights[..., 0], share[..., 0]
    zeros = data.new_zeros(problem.count, problem.targets + 1)
    residual = zeros[:, 1:]
    if not weighted:
        total = data.new_full((problem.count,), rows)
        return Triangle(data, origin[:, 0], drift[:, 0], total, total - 1, total.long(), residual, zeros[:, 0]), weights
    data *= weights.sqrt()[..., None]
    # W - sum(w²) / W, from terms that do not cancel. A cumulative sum is not repeatable on a GPU.
    largest, heaviest = share.max(1, keepdim=True)
    pairs = (weights.scatter(1, heaviest, 0.0) * (1 - share + largest)).sum(1)
    used = weights != 0
    totals = weights.sum(1), pairs, used.sum(1), residual, torch.xlogy(used, weights).sum(1)
    return Triangle(data, origin[:, 0], drift[:, 0], *totals), weights


def weighted_mean(data: Tensor, weights: Tensor) -> Tensor:
    """(b, 1, C). Taken about the heaviest row, it is exact for a constant column."""
    heaviest = data.take_along_dim(weights.argmax(1, keepdim=True), 1)
    return heaviest.baddbmm(_shares(weights).mT, data - heaviest)


def _shares(weights: Tensor) -> Tensor:
    return (weights / weights.sum(1, keepdim=True)).where(weights != 0, 0.0)
