"""Logistic regression by full Newton steps, one in each of the `rounds`.

A short step proves that the minimum is near, however the plane got there, so no step needs a
safeguard. What does not get that far is NaN, and left to `classification.newton`. A plane that
did, but without a certificate, has the rank UNSETTLED: it is a start for that method.
"""

import ctypes
import math
from typing import Annotated, Any

from ...problem.solution import UNSETTLED
from .evaluate.exponential import exp
from .lanes.cholesky import back_substitute, factor, load_ridges, write_results
from .lanes.products import add_gram
from .lanes.rows import project_rows
from .lanes.tile import shift_tile
from .rounds import RoundsRecord, copy, round_number
from .simd.job import RANK, RIDGE, UNSETTLED_COUNT, USABLE, integer_fields, record_type
from .simd.stage import stage
from .simd.vector import Vectors, any_lane, fetch_add, integers, magnitude, splat, where

# Most problems take 5 to 8 steps, and each factor of e in the odds of a sure row takes one more.
MAX_ROUNDS = 30
# This share is added to the curvature along each column, so that collinear ones can be factored.
DAMPING = 1e-13
# Margins count up to here, which keeps the odds in range.
MAX_MARGIN = 600.0
# With a variance this far above that of even odds, a direction may rest on sure rows alone.
DOUBT = 1e9
# Without a certificate, steps below this root mean square end when they shrink no more.
NEAR = 0.1

# What is kept: the first certificate; 1 once the plane has arrived, 2 if with certificates, and -1 if it never
# will; the sum of the weights; the last step's mean square; how far each column's rows lie from the shift.
FULL_RANK, STATUS, WEIGHT, LAST_STEP, REACH = range(5)
# The first peaks are 1 where such a label occurs. The columns' reach follows.
ONE, ZERO, MINUS_ONE, OTHER, LABELS = range(5)


class LogisticRecord(ctypes.Structure):
    """The two flags are set if such a label occurs."""

    _fields_ = [("rounds", RoundsRecord), *integer_fields("zeros minus_ones")]


Logistic = Annotated[Any, record_type(LogisticRecord)]


@stage
def survey_tile(record: Logistic, work: Vectors, rows: int) -> None:
    at, peaks = record.rounds.job.at, work + record.rounds.peaks
    tile, reach = work + at.tile, peaks + LABELS
    for n in range(rows):
        label, used = tile[at.terms * at.tile_step + n], tile[n] != 0.0
        kind = where(label == 1.0, float(ONE), where(label == 0.0, float(ZERO), float(OTHER)))
        kind = where(label == -1.0, float(MINUS_ONE), kind)
        for which in range(LABELS):
            peaks[which] = where(used & (kind == float(which)), 1.0, peaks[which])
    for c in range(1, at.terms):
        column, shift, furthest = tile + c * at.tile_step, work[at.shift + c], reach[c]
        for n in range(rows):
            distance = where(tile[n] != 0.0, magnitude(column[n] - shift), 0.0)
            furthest = where(distance > furthest, distance, furthest)
        reach[c] = furthest


@stage
def add_tile(record: Logistic, work: Vectors, row: int, rows: int, weighted: bool) -> None:
    """Newton's step is the fit to s / p under the weights p q, as in `classification.newton`."""
    rounds = record.rounds
    job, at = rounds.job, rounds.job.at
    roots, labels = work + at.tile, work + (at.tile + at.terms * at.tile_step)
    scores = work + rounds.spare
    if round_number(rounds, work) == 0:
        survey_tile(record, work, rows)
        for n in range(rows):
            roots[n], labels[n] = 0.5 * roots[n], where(labels[n] > 0.0, 2.0, -2.0)
    else:
        project_rows(job, work, rows, work + at.coef, scores)
        for n in range(rows):
            size = magnitude(scores[n])
            root_odds = exp(-0.5 * where(size < MAX_MARGIN, size, MAX_MARGIN))
            odds, sign = root_odds * root_odds, where(labels[n] > 0.0, 1.0, -1.0)
            roots[n] *= root_odds / (1.0 + odds)
            labels[n] = (1.0 + odds) / where(scores[n] * sign > 0.0, sign, sign * odds)
    work[at.shift + at.terms] = splat(0.0)
    shift_tile(job, work, rows, True)
    add_gram(job, work, rows, 0, at.columns, work + rounds.sums)


@stage
def note_labels(record: Logistic, work: Vectors) -> None:
    """Give up on a problem with a bad label, or with one class and an intercept."""
    rounds = record.rounds
    kept, peaks = work + rounds.kept, work + rounds.peaks
    if not record.zeros and any_lane(peaks[ZERO] != 0.0):
        record.zeros = 1
    if not record.minus_ones and any_lane(peaks[MINUS_ONE] != 0.0):
        record.minus_ones = 1
    classes = peaks[ONE] * (peaks[ZERO] + peaks[MINUS_ONE]) if rounds.job.intercept else splat(1.0)
    kept[STATUS], kept[LAST_STEP] = where((classes == 0.0) | (peaks[OTHER] != 0.0), -1.0, 0.0), splat(math.inf)
    kept[WEIGHT] = work[rounds.sums]
    copy(kept + REACH, peaks + LABELS, rounds.job.at.terms)


@stage
def find_step(record: Logistic, work: Vectors) -> None:
    """Factor the curvature, and move the plane's centre with the shift. The target's line becomes L^-1 gradient."""
    rounds = record.rounds
    job, at = rounds.job, rounds.job.at
    gram, coef, shift, before = work + at.gram, work + at.coef, work + at.shift, work + rounds.sums
    copy(gram, work + rounds.sums, at.gram_rows * at.gram_step)
    copy(before, shift, at.terms)
    for c in range(1, at.terms):
        gram[c * at.gram_step + c] *= 1.0 + DAMPING
        gram[at.terms * at.gram_step + c] -= work[at.state + RIDGE] * coef[c]
    shift[at.terms] = splat(0.0)
    factor(job, work)
    for c in range(1, at.terms):
        moved = shift[c] - before[c]
        coef[0] += moved * coef[c]
        work[rounds.kept + REACH + c] += magnitude(moved)


@stage
def conclude(record: Logistic, work: Vectors, first: int, lanes: int) -> bool:
    rounds = record.rounds
    job, at, number = rounds.job, rounds.job.at, round_number(rounds, work)
    kept, state, coef = work + rounds.kept, work + at.state, work + at.coef
    if number == 0:
        load_ridges(job, work)
        note_labels(record, work)
    find_step(record, work)
    if number == 0:
        kept[FULL_RANK] = state[USABLE]

    # `factor` has taken the mean out of the target. `move` bounds the change in any row's log-odds.
    step, mean = work + (at.gram + at.terms * at.gram_step), work[at.shift + at.terms]
    square, move, variance = mean * mean, splat(0.0), splat(0.0)
    for c in range(1, at.terms):
        square += step[c] * step[c] / work[at.raw]
    back_substitute(work + at.gram, at.gram_step, step, at.terms)
    step[0], kept[REACH] = step[0] + mean, splat(1.0)
    for c in range(at.terms):
        coef[c] += where(kept[STATUS] == 0.0, step[c], 0.0)
        move += magnitude(step[c]) * kept[REACH + c]
        variance += work[at.inverse + c] * kept[REACH + c] * kept[REACH + c]

    certified = (kept[FULL_RANK] != 0.0) & (state[USABLE] != 0.0)
    held = (state[RIDGE] > 0.0) | (variance * kept[WEIGHT] < DOUBT)
    stalled = (square < NEAR * NEAR) & ((square > 0.5 * kept[LAST_STEP]) | (square < job.accuracy))
    status = where(move * move <= job.accuracy, where(certified & held, 2.0, 1.0), where(move < math.inf, 0.0, -1.0))
    status = where((kept[FULL_RANK] == 0.0) & stalled, 1.0, status)
    kept[STATUS], kept[LAST_STEP] = where(kept[STATUS] == 0.0, status, kept[STATUS]), square
    if number + 1 < MAX_ROUNDS and any_lane(kept[STATUS] == 0.0):
        return True

    work[at.shift + at.terms], work[at.accepted] = splat(0.0), where(kept[STATUS] > 0.0, 1.0, 0.0)
    state[RANK] = where(kept[STATUS] == 2.0, float(at.features), float(UNSETTLED))
    write_results(job, work, first, lanes)
    if any_lane(kept[STATUS] != 2.0):
        fetch_add(integers(job) + UNSETTLED_COUNT, 1)
    return False
