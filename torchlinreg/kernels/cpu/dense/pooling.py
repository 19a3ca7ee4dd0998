"""The step after `moments.write_moments` that adds a chunk's moments to a stream's. See `solvers.pooling`."""

import math

from ..simd.stage import stage
from ..simd.vector import Vectors, doubles
from .record import Dense


@stage
def pool(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """`out_centre` is the old pool, `out_level` the new, and `out_counts` the pair weights, if there are weights.

    `out_intercept` has room for two lines a problem. `unsettled` is set if a column is not finite, or
    if centring cancels more than `accuracy` of its squares. The means are joined as in `householder`.
    """
    job, features, width = dense.job, dense.features, dense.features + dense.targets
    terms, drift, totals = features + 1, (features + 1) * width, (features + 2) * width
    products = doubles(job.out_coef) + problem * ((1 + width) * (terms + 1) + dense.targets)
    old, new = doubles(job.out_centre) + problem * (totals + 3), doubles(job.out_level) + problem * (totals + 3)
    gaps = doubles(job.out_intercept) + 2 * problem * width
    shift, weight, means = products + (1 + width) * terms, products[0], gaps + width
    total, swap = old[totals] + weight, weight > old[totals]
    share = min(weight, old[totals]) / total if total else 0.0
    between = share * max(weight, old[totals])
    for c in range(width):
        line = products + (1 + c) * terms
        squares = line[1 + c] if c < features else shift[1 + c + dense.targets]
        means[c] = line[0] / weight if weight and job.intercept else 0.0
        if not 0 <= squares - line[0] * means[c] / job.accuracy < math.inf:
            job.unsettled = 1
        gaps[c] = (shift[c] - old[c]) + (means[c] - old[drift + c])
        base, rest = (shift[c], means[c] - gaps[c] * share) if swap else (old[c], old[drift + c] + gaps[c] * share)
        new[c] = base + rest
        new[drift + c] = (base - new[c]) + rest
    for j in range(features):
        before, after, gap = old + (1 + j) * width, new + (1 + j) * width, gaps[j] * between
        for c in range(j):
            after[c] = 0.0
        for c in range(j, width):
            line = products + (1 + c) * terms
            after[c] = before[c] + ((line[1 + j] - line[0] * means[j]) + gap * gaps[c])
    pairs = doubles(job.out_counts)[problem] if job.out_counts else max(weight - 1, 0.0)
    heavy, light = (pairs, old[totals + 2]) if swap else (old[totals + 2], pairs)
    new[totals], new[totals + 1] = total, old[totals + 1] + shift[width]
    new[totals + 2] = heavy * (1 - share) + light * share + 2 * between
