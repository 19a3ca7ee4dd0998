"""Solve a tall problem from its sums, as `portable.cholesky` does. The lanes of a panel are targets."""

from ....problem.tolerances import MAX_REFINEMENTS, RANGE
from ..simd.certificates import judge_design, judge_residual, judge_step
from ..simd.double_double import add, multiply, two_sum
from ..simd.matmul import WIDTH
from ..simd.places import clear, ridge_of
from ..simd.stage import stage
from ..simd.vector import (
    LANES,
    Doubles,
    Vectors,
    any_lane,
    doubles,
    integers,
    lane_numbers,
    splat,
    sqrt,
    sum_lanes,
    where,
)
from .gram import has_low_parts
from .record import COMPENSATING, PANEL, SPLITTING, Dense
from .results import REFINING, rank_targets, write_fits
from .rows import transpose
from .triangular import solve_factored

# The products that `split` rounds have a squared norm of at most this share of their target's, for each row.
SPLIT_SHARE = 2.0**-50


@stage
def centre_sums(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Find every column's mean and its squares about that, and set up the factorisation."""
    x_width, sums, ridge = dense.x_width, state + dense.sums, ridge_of(dense.job, work)
    weight = doubles(sums + (dense.x_totals + 2 * x_width))[0]
    for v in range(x_width + dense.y_width):
        totals = sums + (dense.x_totals + v if v < x_width else dense.y_totals + v - x_width)
        raw = totals[x_width] + ridge if v < x_width else totals[dense.y_width]
        mean, shift = totals[0] / weight if dense.job.intercept and weight else splat(0.0), state[dense.shift + v]
        state[dense.origin + v] = origin = shift + mean
        state[dense.drift + v] = shift - origin + mean
        state[dense.raw + v], state[dense.centred + v] = raw, raw - mean * totals[0]
        if v < x_width:
            state[dense.left + v], state[dense.right + v] = mean, totals[0]
        else:  # a sum witnesses that squares of 0 have not underflowed
            state[dense.stats + v - x_width] = where((raw == 0.0) & (totals[0] == 0.0), 1.0, 0.0)


@stage
def certify(dense: Dense, state: Vectors, weight: float, out: Vectors) -> None:
    """out[0] is the contraction, and out[1] is 1 if the factor can be used."""
    inflation, fragility, magnitude = splat(0.0), splat(0.0), splat(0.0)
    for v in range(dense.x_width):
        inverse = where(lane_numbers() < float(dense.features - v * LANES), state[dense.inverse + v], 0.0)
        origin = state[dense.origin + v]
        inflation, magnitude = inflation + inverse * state[dense.raw + v], magnitude + inverse
        fragility += sqrt(inverse * (state[dense.centred + v] + origin * weight * origin))
    totals = splat(sum_lanes(inflation)), splat(sum_lanes(fragility)), splat(sum_lanes(magnitude) + 1 / weight)
    out[0], usable = judge_design(*totals, float(dense.features), dense.job.noise, dense.job.cutoff)
    out[1] = where(usable, 1.0, 0.0)


@stage
def choose_arithmetic(
    dense: Dense, state: Vectors, first: int, count: int, contraction: Vectors, sizes: Doubles
) -> None:
    """Set SPLITTING or COMPENSATING if plain float64 cannot refine one of these targets enough."""
    sums = state + dense.sums
    for k in range(first, first + count):
        if doubles(state + dense.ranks)[k] == REFINING:
            explained, products = splat(0.0), sums + (dense.y_lines + k * dense.gram_step)
            for v in range(dense.x_width):
                centred = products[v] - state[dense.left + v] * doubles(sums + dense.y_totals)[k]
                explained += centred * state[dense.coef + k * dense.coef_step + v]
            residual = splat(doubles(state + dense.centred)[dense.y_at + k] - sum_lanes(explained))
            size, accuracy = splat(sizes[k - first]), dense.job.first_accuracy
            if not any_lane(judge_residual(contraction[0], residual, size, accuracy)):
                rests = splat(doubles(state + dense.raw)[dense.y_at + k] * dense.job.rows * SPLIT_SHARE)
                may_split = dense.split != 0 and any_lane(judge_residual(contraction[0], rests, size, accuracy))
                integers(state)[SPLITTING if may_split else COMPENSATING] = 1


@stage
def write_intercepts(
    dense: Dense, state: Vectors, problem: int, first: int, count: int, coef: Vectors, coef_lows: Vectors
) -> None:
    """A panel's intercepts again, in double-double arithmetic: their terms may all but cancel. It spoils `coef`."""
    zero, origin = splat(0.0), doubles(state + dense.origin)
    for v in range((count + LANES - 1) // LANES):
        own = first // LANES + v
        total = two_sum(state[dense.origin + dense.x_width + own], state[dense.offsets + own])
        for j in range(dense.features):
            total = add(total, multiply((coef[j * WIDTH + v], coef_lows[j * WIDTH + v]), (splat(-origin[j]), zero)))
        coef[v] = total[0] + total[1]
    for k in range(count):
        if doubles(state + dense.ranks)[first + k] >= 0:
            doubles(dense.job.out_intercept)[problem * dense.targets + first + k] = doubles(coef)[k]


@stage
def solve_targets(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a panel of targets: it updates their `coef`, judges it, and writes it out."""
    job, features, x_width, first = dense.job, dense.features, dense.x_width, step * PANEL
    count, sums, ridge = min(PANEL, dense.targets - first), state + dense.sums, ridge_of(job, work)
    width, totals = (count + LANES - 1) // LANES, doubles(sums + (dense.x_totals + 2 * x_width))
    z, lines = work + dense.at_scratch, state + (dense.coef + first * dense.coef_step)
    coef, verdict = z + features * WIDTH, z + 2 * features * WIDTH
    has_lows = refinement and has_low_parts(state)
    clear(z, 2 * features * WIDTH)
    for v in range(first * dense.gram_step, (first + count) * dense.gram_step if has_lows else 0):
        sums[dense.y_lines + v] += sums[dense.y_lows + v]
    products = sums + (dense.y_lines + first * dense.gram_step)
    transpose(doubles(products), dense.gram_step, doubles(z), WIDTH, features, count)
    if refinement:
        transpose(doubles(lines), dense.coef_step, doubles(coef), WIDTH, features, count)
    drift, raw, centred = doubles(state + dense.drift), doubles(state + dense.raw), doubles(state + dense.centred)
    means = drift if refinement else doubles(state + dense.left)
    for v in range(width):
        total = sums[dense.y_totals + step * WIDTH + v] if job.intercept else splat(0.0)
        for j in range(features):
            z[j * WIDTH + v] -= total * means[j] + coef[j * WIDTH + v] * ridge
    solve_factored(dense, state, z, width)
    certify(dense, state, totals[0], verdict)
    for v in range(width):
        own = step * WIDTH + v
        moved, size, offset = state[dense.raw + x_width + own], splat(0.0), state[dense.drift + x_width + own]
        if refinement:
            mean = sums[dense.y_totals + own] / totals[0] if job.intercept else splat(0.0)
            moved, offset = splat(0.0), state[dense.offsets + own] + mean
        for j in range(features):
            change = z[j * WIDTH + v]
            slope, z[j * WIDTH + v] = two_sum(coef[j * WIDTH + v], change)
            coef[j * WIDTH + v], offset = slope, offset - change * drift[j]
            moved, size = moved + change * raw[j] * change, size + slope * centred[j] * slope
        spread, usable = state[dense.centred + x_width + own], verdict[1] != 0.0
        state[dense.offsets + own], size = offset, where(size < spread, spread, size)
        accuracy = job.first_accuracy if refinement < MAX_REFINEMENTS else job.accuracy
        accepted = judge_step(verdict[0], moved, size, state[dense.stats + own] != 0.0, accuracy)
        verdict[2] = where(usable & accepted, 1.0, where(usable & (size < RANGE), 0.0, -1.0))
        verdict[3 + v] = size
        rank_targets(dense, state, own, verdict + 2, float(features), refinement)
    for k in range(count if features % LANES else 0):
        lines[k * dense.coef_step + x_width - 1] = splat(0.0)
    transpose(doubles(coef), WIDTH, doubles(lines), dense.coef_step, count, features)
    origin = state + dense.origin
    write_fits(dense, state, problem, first, first + count, origin, doubles(origin + x_width), totals[1])
    if job.compensated and not refinement:
        choose_arithmetic(dense, state, first, count, verdict, doubles(verdict + 3))
    elif has_lows:
        write_intercepts(dense, state, problem, first, count, coef, z)
