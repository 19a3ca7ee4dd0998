"""All of `summarize` for designs of full rank, in `rounds`: the fit, its refinements, and the scores.

A problem whose statistics the Cholesky factor L cannot certify is NaN, and left to `inference.estimate`.
"""

import math

from ...problem.tolerances import FULL_LEVERAGE, SINGULAR
from .fillings import CLASSICAL, CLUSTER, HC1, INFLATION, UNLABELLED, Summary, add_scores, empty_table
from .lanes.cholesky import decompose, factor, solve, substitute, write_results
from .lanes.output import write
from .lanes.products import add_gram, add_products
from .lanes.tile import shift_tile, subtract_fit
from .rounds import copy, join_lanes, round_number
from .simd.job import CONTRACTION, DOUBLE, RANK, ROWS, UNSETTLED_COUNT, Job
from .simd.places import clear
from .simd.stage import stage
from .simd.vector import BLOCK, LANES, Vectors, any_lane, fetch_add, integers, splat, sqrt, where

# What is kept: 1 in the round of the scores; 1 where all is certified; each target's whitened slopes, as terms.
SCORING, SOUND, EFFECTS = range(3)
# Dividing by 1 - leverage may cost this factor of the accuracy: it concerns few rows, and the bound is loose.
LEVERAGE_ALLOWANCE = 100.0
# The squared error is taken from the products, with no further pass, if that has this factor to spare.
SPARE_DIGITS = 100.0
# A variance is a ratio of sums of squares. With those in 1/MODERATE .. MODERATE, it stays in range.
MODERATE = 1e100


@stage
def add_tile(record: Summary, work: Vectors, row: int, rows: int, weighted: bool) -> None:
    rounds = record.rounds
    job, later = rounds.job, round_number(rounds, work) > 0
    shift_tile(job, work, rows, weighted)
    if later:
        subtract_fit(job, work, rows)
    if any_lane(work[rounds.kept + SCORING] != 0.0):
        add_scores(record, work, row, rows)
    else:
        add_gram(job, work, rows, job.at.terms if later else 0, job.at.columns, work + rounds.sums)


@stage
def judge_fit(record: Summary, work: Vectors) -> bool:
    """Find the effects, and the squared errors as far as the products tell. Returns whether a pass must follow."""
    rounds = record.rounds
    job, at = rounds.job, rounds.job.at
    gram, state, cancelled = work + at.gram, work + at.state, splat(0.0)
    sound = (state[CONTRACTION] < record.accuracy) & (state[ROWS] > float(at.features + job.intercept))
    for c in range(at.columns):
        sound = sound & (work[at.raw + c] < MODERATE) & (work[at.raw + c] > 1 / MODERATE)
    for k in range(at.targets):
        coef, effects = work + (at.coef + k * at.terms), work + (rounds.kept + EFFECTS + k * at.terms)
        errors, summed = work[at.centred + at.terms + k], work[at.raw + at.terms + k]
        effects[0] = splat(0.0)
        for j in range(1, at.terms):
            effect = coef[j] / gram[j * at.gram_step + j]
            for i in range(j + 1, at.terms):
                effect += gram[i * at.gram_step + j] * coef[i]
            effects[j], effects[0] = effect, effects[0] + effect * effect
            summed += work[at.raw + j] * coef[j] * coef[j]
        work[rounds.sums + k] = errors = errors - effects[0]
        sound = sound & (work[at.accepted + k] != 0.0)
        cancelled = where(summed * (job.noise * SPARE_DIGITS) < errors * record.accuracy, cancelled, 1.0)
    work[rounds.kept + SOUND] = where(sound, 1.0, 0.0)
    return bool(any_lane(sound & ((cancelled != 0.0) | (splat(float(record.kind)) != float(CLASSICAL)))))


@stage
def find_roots(job: Job, work: Vectors, start: int, height: int) -> None:
    """Put lines of `Estimates.root` into the scratch. The intercept is the level at the shift, less shift @ coef."""
    at = job.at
    roots = work + at.scratch
    clear(roots, height * at.gram_step)
    for i in range(height):
        roots[i * at.gram_step + start + i] = splat(1.0)
    for j in range(1, 1 if start else at.terms):
        roots[j] -= work[at.shift + j]
    substitute(work + at.gram, at.gram_step, roots, height, start, at.terms)


@stage
def write_lines(record: Summary, work: Vectors, first: int, lanes: int, start: int) -> None:
    """For BLOCK terms from `start` on: `root`, and the parameters with their standard errors."""
    rounds = record.rounds
    job, at = rounds.job, rounds.job.at
    skip, step, height = 1 - job.intercept, at.gram_step, min(BLOCK, at.terms - start)
    size, roots, out = at.terms - skip, work + at.scratch, work + at.raw
    find_roots(job, work, start, height)
    for p in range(max(start, skip), start + height):
        line = roots + ((p - start) * step + skip)
        write(record.out_root, DOUBLE, (first * size + p - skip) * size, size * size, lanes, line, size)
    for k in range(at.targets):
        coef, filling = work + (at.coef + k * at.terms), work + (rounds.sums + at.targets + k * record.filling)
        filled = work + rounds.spare if record.filling else roots
        clear(filled, height * step if record.filling else 0)
        for j in range(start, at.terms if record.filling else 0, BLOCK):
            lines = filling + (j * step + start)
            add_products(roots + start, step, height, lines, step, False, at.terms - start, filled + j, step, 1.0)
        for p in range(max(start, skip), start + height):
            out[0], variance = coef[p] if p else coef[0] + work[at.shift + at.terms + k], splat(0.0)
            for j in range(1, 1 if p else at.terms):
                out[0] -= work[at.shift + j] * coef[j]
            for j in range((p - start) * step + p, (p - start) * step + at.terms):
                variance += filled[j] * roots[j]
            out[1] = sqrt(where(variance < 0.0, 0.0, variance)) * work[rounds.sums + k]
            for field in range(2):
                place = ((field * job.count + first) * at.targets + k) * size + p - skip
                write(record.out_lines, DOUBLE, place, at.targets * size, lanes, out + field, 1)


@stage
def find_wald(record: Summary, work: Vectors, target: int, out: Vectors) -> None:
    """The statistic of the test that all slopes are zero. This overwrites the filling."""
    rounds = record.rounds
    at = rounds.job.at
    step, trace, statistic = at.gram_step, splat(0.0), splat(0.0)
    slopes = work + (rounds.sums + at.targets + target * record.filling + step + 1)
    effects = slopes + at.features * step
    copy(effects, work + (rounds.kept + EFFECTS + target * at.terms + 1), at.features)
    for j in range(at.features):
        trace += slopes[j * step + j]
    decompose(slopes, step, at.features, at.terms)
    for j in range(at.features):
        regular = slopes[j * step + j] * slopes[j * step + j] * trace < 1 / SINGULAR
        statistic += where(regular, effects[j] * effects[j], math.nan)
    out[0] = statistic


@stage
def write_statistics(record: Summary, work: Vectors, first: int, lanes: int, clusters: float) -> None:
    """The squared errors move to the tile, and `Estimates.scale` takes their place in the sums."""
    rounds = record.rounds
    job, at = rounds.job, rounds.job.at
    skip, rows, robust = 1 - job.intercept, work[at.state + ROWS], record.kind != CLASSICAL
    size, step, out, errors = at.terms - skip, at.gram_step, work + at.scratch, work + at.tile
    df_resid = rows - float(size)
    df_tests = splat(clusters - 1.0) if record.kind == CLUSTER else df_resid
    correction = rows / df_resid if record.kind == HC1 else splat(1.0 / max(1, record.entries - 1))
    if record.kind == CLUSTER:
        correction = clusters / df_tests * (rows - 1.0) / df_resid
    for k in range(at.targets):
        filling, errors[k] = work + (rounds.sums + at.targets + k * record.filling), work[rounds.sums + k]
        work[rounds.sums + k] = where(df_tests > 0.0, 1.0, math.nan) if robust else sqrt(errors[k] / df_resid)
        for i in range(at.terms if robust else 0):
            for j in range(i + 1):
                filling[j * step + i] = filling[i * step + j] = filling[i * step + j] * correction
        for i in range(size if robust else 0):
            start, line = ((first * at.targets + k) * size + i) * size, filling + ((i + skip) * step + skip)
            write(record.out_filling, DOUBLE, start, at.targets * size * size, lanes, line, size)
    for start in range(0, at.terms, BLOCK):
        write_lines(record, work, first, lanes, start)
    for k in range(at.targets):
        explained, variance = work[rounds.kept + EFFECTS + k * at.terms], errors[k] / df_resid
        out[4], total = explained / variance, explained + errors[k]
        if robust:
            find_wald(record, work, k, out + 4)
        # As in `Estimates`, from `scale` to `df_tests`.
        out[0], out[1], out[2] = work[rounds.sums + k], sqrt(variance), explained / total
        out[3] = 1.0 - variance / total * (rows - float(job.intercept))
        out[4] = where(df_tests < float(at.features * (record.kind == CLUSTER)), math.nan, out[4] / float(at.features))
        out[5], out[6] = df_resid, df_tests
        for field in range(7):
            start = (field * job.count + first) * at.targets + k
            write(record.out_numbers, DOUBLE, start, at.targets, lanes, out + field, 1)


@stage
def conclude(record: Summary, work: Vectors, first: int, lanes: int) -> bool:
    rounds = record.rounds
    job, at, number = rounds.job, rounds.job.at, round_number(rounds, work)
    kept, peaks, clusters = work + rounds.kept, work + rounds.peaks, 0.0
    if not any_lane(kept[SCORING] != 0.0):
        start = at.terms * at.gram_step if number else 0
        copy(work + (at.gram + start), work + (rounds.sums + start), at.gram_rows * at.gram_step - start)
        if number == 0:
            factor(job, work)
        if solve(job, work, number):
            return True
        if judge_fit(record, work):
            kept[SCORING] = splat(1.0)
            if record.entries:
                rounds.in_order = 1
                clear(work + rounds.size, record.table)
            return True
    elif record.entries:
        for i in range(rounds.sums, rounds.peaks):
            work[i] *= 1 / LANES
        clusters = empty_table(record, work)
        join_lanes(rounds, work)

    exposed = work[at.state + CONTRACTION] * peaks[INFLATION] < LEVERAGE_ALLOWANCE * record.accuracy
    sound = (kept[SOUND] != 0.0) & exposed & (peaks[INFLATION] < 0.1 / FULL_LEVERAGE) & (peaks[UNLABELLED] == 0.0)
    for k in range(at.targets):
        work[at.accepted + k] = where(sound, 1.0, 0.0)
    work[at.state + RANK] = splat(float(at.features))
    write_results(job, work, first, lanes)
    if any_lane(sound):
        write_statistics(record, work, first, lanes, clusters)
    if any_lane(work[at.accepted] == 0.0):
        fetch_add(integers(job) + UNSETTLED_COUNT, 1)
    return False
