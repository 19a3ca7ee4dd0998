"""Solve the normal equations of LANES problems at once, with a certificate for each.

`factor` takes the products in `gram`, `solve` turns its target rows into a step for `coef`, and
`store` writes the answers out. The constant is term 0, so eliminating it centres the others.
`unrolled` traces all of that, so it must not branch on the data.
"""

import math

from ....problem import tolerances
from ....problem.solution import UNSETTLED
from ..simd.certificates import judge_design, judge_residual, judge_step
from ..simd.job import COMPENSATING, CONTRACTION, INTEGER, RANK, RIDGE, ROWS, UNSETTLED_COUNT, USABLE, Job
from ..simd.stage import ask_at, stage
from ..simd.vector import BLOCK, LANES, Vectors, any_lane, doubles, fetch_add, integers, splat, sqrt, to_single, where
from .output import write
from .products import add_products


@stage
def substitute(factor: Vectors, step: int, lines: Vectors, height: int, first: int, stop: int) -> None:
    """Solve L z = line in place, for `height` lines that are zero before `first`, up to `stop`.

    L's diagonal holds reciprocals. Entries from `stop` to the end of its block are overwritten.
    """
    for j in range(first, stop, BLOCK):
        corner = factor + (j * step + j)
        if j > first:
            add_products(
                lines + first, step, height, corner + (first - j), step, False, j - first, lines + j, step, -1.0
            )
        for i in range(height):
            line = lines + (i * step + j)
            for c in range(BLOCK):  # a constant bound, so that both loops unroll
                if j + c < stop:
                    value = line[c]
                    for k in range(c):
                        value -= line[k] * corner[c * step + k]
                    line[c] = value * corner[c * step + c]


@stage
def decompose(gram: Vectors, step: int, terms: int, columns: int) -> None:
    """Cholesky in place, BLOCK lines at a time. The lines past `terms` are substituted."""
    for i in range(0, columns, BLOCK):
        height, lines = min(BLOCK, columns - i), gram + i * step
        if i:
            substitute(gram, step, lines, height, 0, min(i, terms))
        corner = lines + i
        if 0 < i < terms:
            add_products(lines, step, height, lines, step, True, i, corner, step, -1.0)
        for c in range(min(height, terms - i)):
            reciprocal = 1.0 / sqrt(corner[c * step + c])
            corner[c * step + c] = reciprocal
            for r in range(c + 1, height):
                line = corner + r * step
                line[c] *= reciprocal
                for k in range(c + 1, r + 1):
                    line[k] -= line[c] * corner[k * step + c]


@stage
def back_substitute(factor: Vectors, step: int, line: Vectors, terms: int) -> None:
    """Solve L^T x = line in place."""
    for j in range(terms - 1, -1, -1):
        row = factor + j * step
        line[j] = value = line[j] * row[j]
        for i in range(j):
            line[i] -= value * row[i]


@stage
def inverse_diagonal(factor: Vectors, step: int, terms: int, scratch: Vectors, out: Vectors) -> None:
    """The diagonal of inv(L L^T), from BLOCK columns of inv(L) at a time."""
    for first in range(0, terms, BLOCK):
        height = min(BLOCK, terms - first)
        for i in range(height):
            for j in range(first, (terms + BLOCK - 1) // BLOCK * BLOCK):
                scratch[i * step + j] = splat(1.0 if j == first + i else 0.0)
        substitute(factor, step, scratch, height, first, terms)
        for i in range(height):
            line, total = scratch + i * step, splat(0.0)
            for j in range(first + i, terms):
                total += line[j] * line[j]
            out[first + i] = total


@stage
def certify(job: Job, work: Vectors) -> None:
    at = job.at
    inverse, weight = work + at.inverse, work[at.raw]
    inverse_diagonal(work + at.gram, at.gram_step, at.terms, work + at.scratch, inverse)
    inflation, fragility, magnitude = splat(0.0), splat(0.0), 1.0 / weight
    for c in range(1, at.terms):
        centre = work[at.shift + c]
        inflation += inverse[c] * work[at.raw + c]
        fragility += sqrt(inverse[c] * (work[at.centred + c] + weight * centre * centre))
        magnitude += inverse[c]
    contraction, usable = judge_design(inflation, fragility, magnitude, float(at.features), job.noise, job.cutoff)
    work[at.state + CONTRACTION] = contraction
    work[at.state + USABLE] = where(usable, 1.0, 0.0)


@stage
def load_ridges(job: Job, work: Vectors) -> None:
    ridges, addresses = work + (job.at.state + RIDGE), integers(work + (job.at.bases + 3))
    ridges[0] = splat(job.ridge)
    for lane in range(LANES if job.ridges.address else 0):
        doubles(ridges)[lane] = doubles(addresses[lane])[0]


@stage
def factor(job: Job, work: Vectors) -> None:
    """Factor the products, move the shift to the rounded mean, and certify."""
    at = job.at
    gram, step, terms, columns = work + at.gram, at.gram_step, at.terms, at.columns
    shift, raw, centred, state = work + at.shift, work + at.raw, work + at.centred, work + at.state
    for c in range(1, columns):
        line, place = gram + c * step, min(c, at.gram_columns)
        if c < terms:
            line[place] += state[RIDGE]
        else:  # a target's sum is kept until `solve` as a witness that its squares did not underflow
            work[at.accepted + c - terms] = line[0]
        raw[c] = line[place]
        if not job.intercept:
            line[0] = splat(0.0)
    raw[0] = gram[0]
    decompose(gram, step, terms, columns)
    for c in range(1, columns):
        line = gram + c * step
        centred[c] = raw[c] - line[0] * line[0]
        mean = line[0] * gram[0]
        centre = to_single(shift[c] + mean) if job.single else shift[c] + mean
        # Only the constant's column of the factor depends on the shift.
        line[0] = (mean - (centre - shift[c])) * (raw[0] * gram[0])
        shift[c] = centre
    certify(job, work)


@stage
def solve(job: Job, work: Vectors, refinement: int) -> bool:
    """Update `coef` from the target lines, and judge it. Returns whether refining would help.

    For a refinement the lines hold the terms' products with the residuals.
    """
    at = job.at
    gram, step, terms, state = work + at.gram, at.gram_step, at.terms, work + at.state
    raw, centred, usable = work + at.raw, work + at.centred, state[USABLE] != 0.0
    accuracy = job.first_accuracy if refinement < tolerances.MAX_REFINEMENTS else job.accuracy
    hopeful, compensating = splat(0.0), state[COMPENSATING] if refinement else splat(0.0)
    for k in range(at.targets):
        line, coef = gram + (terms + k) * step, work + (at.coef + k * terms)
        if refinement:
            for j in range(1, terms):
                line[j] -= state[RIDGE] * coef[j]
            if not job.intercept:
                line[0] = splat(0.0)
            substitute(gram, step, line, 1, 0, terms)
        moved, size = splat(0.0) if refinement else raw[terms + k], splat(0.0)
        residual = centred[terms + k]
        for j in range(1, terms):
            residual -= line[j] * line[j]
        back_substitute(gram, step, line, terms)
        for j in range(terms):
            coef[j] = coef[j] + line[j] if refinement else line[j]
            if j:
                moved += raw[j] * line[j] * line[j]
                size += centred[j] * coef[j] * coef[j]
        size = where(size < centred[terms + k], centred[terms + k], size)
        # After a first solve `accepted` is 1 for a blank target, and 0 for one that underflowed.
        witness = work[at.accepted + k] - (1.0 if refinement else 0.0)
        blank = (raw[terms + k] == 0.0) & (witness == 0.0)
        accepted = where(usable & judge_step(state[CONTRACTION], moved, size, blank, accuracy), 1.0, 0.0)
        work[at.accepted + k] = accepted
        pending = usable & (accepted == 0.0) & (size < tolerances.RANGE)
        hopeful = where(pending, 1.0, hopeful)
        if not refinement:
            too_coarse = where(judge_residual(state[CONTRACTION], residual, size, accuracy), compensating, 1.0)
            compensating = where(pending, too_coarse, compensating)
    state[COMPENSATING] = compensating
    return refinement < tolerances.MAX_REFINEMENTS and any_lane(hopeful != 0.0)


@stage
def write_results(job: Job, work: Vectors, first: int, lanes: int) -> bool:
    """Write the results of problems `first` on. Returns whether any target is unsettled."""
    at = job.at
    features, targets, unsettled = at.features, at.targets, splat(0.0)
    shift, rows, out = work + at.shift, work[at.state + ROWS], work + at.scratch
    write(job.out_centre, job.single, first * features, features, lanes, shift + 1, features)
    for k in range(targets):
        coef, place = work + (at.coef + k * at.terms), first * targets + k
        accepted = work[at.accepted + k] != 0.0
        unsettled = where(accepted, unsettled, rows)
        intercept = shift[at.terms + k]
        for j in range(1, at.terms):
            out[4 + j] = where(accepted, coef[j], math.nan)
            intercept -= shift[j] * coef[j]
        out[0] = where(accepted, intercept + coef[0], math.nan)
        out[1], out[2] = shift[at.terms + k], where(accepted, coef[0], math.nan)
        out[3], out[4] = (where(accepted, work[at.state + RANK], where(rows == 0.0, 0.0, float(UNSETTLED))), rows)
        write(job.out_intercept, job.single, place, targets, lanes, out, 1)
        write(job.out_level, job.single, 2 * place, 2 * targets, lanes, out + 1, 2)
        write(job.out_counts, INTEGER, 2 * place, 2 * targets, lanes, out + 3, 2)
        write(job.out_coef, job.single, place * features, targets * features, lanes, out + 5, features)
    return any_lane(unsettled != 0.0)


@stage
def store(job: Job, work: Vectors, first: int) -> None:
    """Write the results of problems `first` on, and count the groups with an unsettled target."""
    lanes = min(LANES, job.count - first)
    unrolled = job.unrolled_write and lanes == LANES
    if ask_at(job.unrolled_write, (job, work, first)) if unrolled else write_results(job, work, first, lanes):
        fetch_add(integers(job) + UNSETTLED_COUNT, 1)
